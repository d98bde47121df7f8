// Converts between Markdown and the HTML that word processors exchange through the clipboard.

import { Parser } from "htmlparser2";
import { getHeadingLevel, parseCharacters, parseMarkup, serializeCharacters } from "./markdown.js";

/** @typedef {{italic: boolean, bold: boolean, headingLevel: number, isHidden: boolean}} Format */

/** @type {Format} */
const PLAIN = { italic: false, bold: false, headingLevel: 0, isHidden: false };
/** After a mismatch, the HTML is searched this many characters ahead for the next few. */
const SEARCH_WINDOW = 500;
const SEARCH_LENGTH = 6;

/**
 * Return `plainText` as Markdown, with the italics, bold and headings that it has in `html`. The
 * plain text decides every character and line break, so unusual HTML cannot lose any.
 * @param {string} plainText
 * @param {string} html
 */
export function convertPasteToMarkdown(plainText, html) {
  const { text, formats } = extractFormats(html);
  if (!formats.some(({ italic, bold, headingLevel }) => italic || bold || headingLevel)) {
    return plainText;
  }
  if (isMarkdownSource(plainText, text)) return plainText;
  let htmlIndex = 0;
  /** Return the format of the first character of `upcoming`, and advance `htmlIndex` past it. */
  const matchFormat = (/** @type {string} */ upcoming) => {
    if (text[htmlIndex] !== upcoming[0]) {
      const window = text.slice(htmlIndex, htmlIndex + SEARCH_WINDOW);
      const distance = window.indexOf(upcoming.replace(/\s/g, "").slice(0, SEARCH_LENGTH));
      if (distance < 0) return PLAIN;
      htmlIndex += distance;
    }
    return formats[htmlIndex++];
  };

  return plainText
    .split("\n")
    .map((line) => {
      const lineFormats = line
        .split("")
        .map((text, index) =>
          text.trim() ? matchFormat(line.slice(index, index + 2 * SEARCH_LENGTH)) : null,
        );
      return serializeLine(line, lineFormats);
    })
    .join("\n");
}

/**
 * Return whether `plainText` has Markdown delimiters that `htmlText` lacks. This page and other
 * Markdown editors put the source on the clipboard next to its rendering.
 * @param {string} plainText
 * @param {string} htmlText
 */
function isMarkdownSource(plainText, htmlText) {
  const countDelimiters = (/** @type {string} */ text) => text.match(/[*_#]/g)?.length ?? 0;
  const hasMarkup = (/** @type {string} */ line) =>
    getHeadingLevel(line) || parseMarkup(line).length;
  return (
    countDelimiters(plainText) > countDelimiters(htmlText) && plainText.split("\n").some(hasMarkup)
  );
}

/**
 * @param {string} line
 * @param {(Format | null)[]} formats One per character; null for white space.
 */
function serializeLine(line, formats) {
  const level = formats.findLast(Boolean)?.headingLevel ?? 0;
  let previous = PLAIN;
  // White space continues the preceding format. Serialization moves it outside the delimiters.
  const characters = formats.map((format, index) => {
    previous = format ?? previous;
    return { text: line[index], italic: previous.italic, bold: previous.bold && !level };
  });
  return (level ? `${"#".repeat(level)} ` : "") + serializeCharacters(characters);
}

/**
 * Return the text of `html` without white space, and the format of each of its characters.
 * The browser's own parser would report every style attribute as a violation of the CSP.
 * @param {string} html
 */
function extractFormats(html) {
  const stack = [PLAIN];
  /** @type {Format[]} */
  const formats = [];
  /** The declarations of the style sheets, by selectors such as "span.s1". @type {Map<string, string>} */
  const rules = new Map();
  let [text, styleSheet, currentTag] = ["", "", ""];
  const parser = new Parser({
    onopentag(tag, { style = "", class: classNames = "" }) {
      const selectors = classNames.split(/\s+/).flatMap((name) => [`.${name}`, `${tag}.${name}`]);
      const declarations = [...selectors.map((selector) => rules.get(selector)), style].join(";");
      stack.push(computeFormat(stack.at(-1) ?? PLAIN, tag, declarations));
      currentTag = tag;
    },
    onclosetag() {
      stack.pop();
      for (const rule of styleSheet.split("}")) {
        const [selectors, declarations] = rule.split("{").slice(-2);
        for (const selector of selectors.split(",")) rules.set(selector.trim(), declarations);
      }
      [styleSheet, currentTag] = ["", ""];
    },
    ontext(data) {
      const format = stack.at(-1) ?? PLAIN;
      if (currentTag === "style") styleSheet += data;
      if (format.isHidden) return;
      text += data.replace(/\s/g, "");
      while (formats.length < text.length) formats.push(format);
    },
  });
  parser.end(html);
  return { text, formats };
}

/**
 * @param {Format} parent
 * @param {string} tag
 * @param {string} declarations CSS, which overrides `tag`: Google Docs wraps a paste in a <b> of normal weight.
 * @returns {Format}
 */
function computeFormat(parent, tag, declarations) {
  const getValue = (/** @type {string} */ property) =>
    [
      ...declarations
        .toLowerCase()
        .matchAll(RegExp(`(?:^|[;\\s])${property}\\s*:\\s*([^;]+)`, "g")),
    ].at(-1)?.[1];
  const [fontStyle, fontWeight] = [getValue("font-style"), getValue("font-weight")];
  return {
    italic: fontStyle
      ? /italic|oblique/.test(fontStyle)
      : parent.italic || /^(i|em|cite)$/.test(tag),
    bold: fontWeight ? /bold|[6-9]00/.test(fontWeight) : parent.bold || /^(b|strong)$/.test(tag),
    headingLevel: /^h[1-6]$/.test(tag) ? Number(tag[1]) : parent.headingLevel,
    isHidden: parent.isHidden || /^(style|script|title)$/.test(tag),
  };
}

/**
 * Return `markdown` as HTML, with one paragraph per line.
 * @param {string} markdown
 */
export function convertMarkdownToHtml(markdown) {
  const lines = markdown.split("\n").map((line) => {
    /** @type {{text: string, italic: boolean, bold: boolean}[]} */
    const runs = [];
    for (const { text, italic, bold } of parseCharacters(line)) {
      const last = runs.at(-1);
      if (last?.italic === italic && last.bold === bold) last.text += text;
      else runs.push({ text, italic, bold });
    }
    const content = runs.map(({ text, italic, bold }) => {
      const escaped = text.replace(/[&<>]/g, (character) => `&#${character.charCodeAt(0)};`);
      const inner = italic ? `<i>${escaped}</i>` : escaped;
      return bold ? `<b>${inner}</b>` : inner;
    });
    const level = getHeadingLevel(line);
    const tag = level ? `h${level}` : "p";
    return `<${tag} style="margin: 0; white-space: pre-wrap">${content.join("") || "<br>"}</${tag}>`;
  });
  return lines.join("");
}
