// Splits a document into sections at its headings, and counts their words.

import { getHeadingLevel, stripMarkup } from "./markdown.js";

/** @typedef {{offset: number, level: number, title: string, wordCount: number}} Section */

/** Chinese and Japanese have no spaces, so each character counts, as in word processors. */
const UNSPACED = String.raw`\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}`;
const WORD = RegExp(String.raw`[${UNSPACED}]|[\p{L}\p{N}][^\s—…${UNSPACED}]*`, "gu");

/** @param {string} text */
export function countWords(text) {
  let count = 0;
  while (WORD.test(text)) count++;
  return count;
}

/** Computes outlines of successive texts, and counts again only the lines that changed. */
export class OutlineBuilder {
  /** @type {Map<string, number>} */
  #wordCountByLine = new Map();

  /**
   * Return the sections of `text`. The first has level 0, and holds the text before any heading.
   * @param {string} text
   */
  computeSections(text) {
    const previousCounts = this.#wordCountByLine;
    this.#wordCountByLine = new Map();
    /** @type {Section[]} */
    const sections = [{ offset: 0, level: 0, title: "", wordCount: 0 }];
    let offset = 0;
    for (const line of text.split("\n")) {
      const level = getHeadingLevel(line);
      if (level) sections.push({ offset, level, title: stripMarkup(line).trim(), wordCount: 0 });
      const wordCount = previousCounts.get(line) ?? countWords(line);
      this.#wordCountByLine.set(line, wordCount);
      sections[sections.length - 1].wordCount += wordCount;
      offset += line.length + 1;
    }
    return sections;
  }
}
