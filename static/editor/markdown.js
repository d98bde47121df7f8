// The subset of Markdown that a manuscript uses: headings, italics, bold and backslash escapes.
// Each line is parsed alone, so the cost of an edit does not grow with the document.

import { parser } from "@lezer/markdown";

/**
 * @import {Span} from "../document/text.js"
 *
 * @typedef {"italic" | "bold"} Style
 * @typedef {Span & {style: Style | "escape"}} Markup A range that includes its delimiters.
 * @typedef {{text: string, italic: boolean, bold: boolean}} StyledCharacter
 * @typedef {Span & {insert: string}} Change
 */

export const DELIMITERS = { italic: "*", bold: "**", escape: "\\" };
const HEADING_PREFIX = /^#{1,6} /;
const ESCAPABLE = /[*_\\]/;
const PUNCTUATION = /[\p{P}\p{S}]/u;
const ALPHANUMERIC = /[\p{L}\p{N}]/u;

/** @type {Record<string, Markup["style"] | undefined>} */
const STYLE_BY_NODE_NAME = { Emphasis: "italic", StrongEmphasis: "bold", Escape: "escape" };
const inlineParser = parser.configure({
  remove: [
    ...["LinkReference", "IndentedCode", "FencedCode", "Blockquote", "HorizontalRule"],
    ...["BulletList", "OrderedList", "ATXHeading", "SetextHeading", "HTMLBlock"],
    ...["Entity", "InlineCode", "HTMLTag", "HardBreak", "Link", "Image"],
  ],
});

/**
 * Return the heading level of `line`, or 0. Its prefix is one character longer than that.
 * @param {string} line
 */
export function getHeadingLevel(line) {
  return (line.match(HEADING_PREFIX)?.[0].length ?? 1) - 1;
}

/**
 * Return the inline markup of `line`, ordered by start offset.
 * @param {string} line
 * @returns {Markup[]}
 */
export function parseMarkup(line) {
  /** @type {Markup[]} */
  const markup = [];
  if (!ESCAPABLE.test(line)) return markup;
  inlineParser.parse(line).iterate({
    enter({ name, from, to }) {
      const style = STYLE_BY_NODE_NAME[name];
      if (style) markup.push({ style, from, to });
    },
  });
  return markup;
}

/**
 * Return the opening and closing delimiter of an emphasis, or the backslash of an escape.
 * @param {Markup} markup
 * @returns {Span[]}
 */
export function getDelimiterSpans({ style, from, to }) {
  const { length } = DELIMITERS[style];
  const opening = { from, to: from + length };
  return style === "escape" ? [opening] : [opening, { from: to - length, to }];
}

/**
 * Return the characters of `line` as they are displayed, each with its offset and styles.
 * @param {string} line
 */
export function parseCharacters(line) {
  const characters = line
    .split("")
    .map((text, offset) => ({ text, offset, italic: false, bold: false }));
  const level = getHeadingLevel(line);
  const delimiters = [{ from: 0, to: level && level + 1 }];
  for (const markup of parseMarkup(line)) {
    delimiters.push(...getDelimiterSpans(markup));
    if (markup.style === "escape") continue;
    for (const character of characters.slice(markup.from, markup.to))
      character[markup.style] = true;
  }
  for (const { from, to } of delimiters) {
    for (const character of characters.slice(from, to)) character.text = "";
  }
  return characters.filter(({ text }) => text);
}

/**
 * Return `line` without its markup.
 * @param {string} line
 */
export function stripMarkup(line) {
  return parseCharacters(line)
    .map(({ text }) => text)
    .join("");
}

/**
 * Return the delimiters that give `characters` their styles, keyed by the index that they precede.
 * @param {StyledCharacter[]} characters The characters of one line.
 */
function computeDelimiters(characters) {
  const text = characters.map((character) => character.text).join("");
  const delimiters = computeExactDelimiters(characters);
  if (!delimiters.size) return delimiters;
  // The letter prevents a leading "#" from being parsed as a heading.
  if (stripMarkup(`a ${insertDelimiters(text, delimiters)}`) === `a ${text}`) return delimiters;
  // Markdown cannot express every change of style inside a word, so whole words are styled.
  const widened = [...text.matchAll(/\S+|\s/g)].flatMap(({ index, 0: word }) => {
    const parts = characters.slice(index, index + word.length);
    const [italic, bold] = [parts.some((part) => part.italic), parts.some((part) => part.bold)];
    return parts.map(({ text }) => ({ text, italic, bold }));
  });
  return computeExactDelimiters(widened);
}

/**
 * Return `text` with `delimiters` inserted, and with its own Markdown characters escaped.
 * @param {string} text
 * @param {Map<number, string>} delimiters
 */
function insertDelimiters(text, delimiters) {
  const parts = text
    .split("")
    .map(
      (character, index) => (delimiters.get(index) ?? "") + character.replace(ESCAPABLE, "\\$&"),
    );
  return parts.join("") + (delimiters.get(text.length) ?? "");
}

/** @param {StyledCharacter[]} characters */
function computeExactDelimiters(characters) {
  const text = characters.map((character) => character.text).join("");
  /** @param {Style} style */
  const findRuns = (style) => {
    const flags = characters.map((character) => (character[style] ? "1" : "0")).join("");
    return [...flags.matchAll(/1+/g)].map(({ index, 0: run }) => ({
      from: index,
      to: index + run.length,
    }));
  };
  const boldSpans = findRuns("bold").flatMap((span) => shrinkToValidSpan(text, span));
  // Emphasis must nest, so an italic run is split where it crosses one end of a bold run.
  const italicSpans = findRuns("italic").flatMap(({ from, to }) => {
    const cuts = boldSpans
      .filter((bold) => bold.from < from || bold.to > to)
      .flatMap((bold) => [bold.from, bold.to])
      .filter((offset) => from < offset && offset < to);
    return [from, ...cuts].flatMap((start, index) =>
      shrinkToValidSpan(text, { from: start, to: cuts[index] ?? to }),
    );
  });
  /** @type {Map<number, string>} */
  const delimiters = new Map();
  for (const [spans, delimiter] of /** @type {const} */ ([
    [boldSpans, "**"],
    [italicSpans, "*"],
  ])) {
    for (const index of spans.flatMap(({ from, to }) => [from, to])) {
      delimiters.set(index, (delimiters.get(index) ?? "") + delimiter);
    }
  }
  return delimiters;
}

/**
 * Shrink `span` until Markdown accepts delimiters at its ends: not beside inner white space, nor
 * between inner punctuation and an outer letter. Return no span if nothing remains.
 * @param {string} text
 * @param {Span} span
 * @returns {Span[]}
 */
function shrinkToValidSpan(text, { from, to }) {
  const isInvalidEdge = (/** @type {string} */ inner, /** @type {string} */ outer) =>
    /\s/.test(inner) || (PUNCTUATION.test(inner) && ALPHANUMERIC.test(outer));
  while (from < to && isInvalidEdge(text[from], text.charAt(from - 1))) from++;
  while (from < to && isInvalidEdge(text[to - 1], text.charAt(to))) to--;
  return from < to ? [{ from, to }] : [];
}

/**
 * Return one line of Markdown that displays as `characters`.
 * @param {StyledCharacter[]} characters
 */
export function serializeCharacters(characters) {
  const text = characters.map((character) => character.text).join("");
  const delimiters = computeDelimiters(characters);
  return delimiters.size || parseMarkup(text).length ? insertDelimiters(text, delimiters) : text;
}

/**
 * Return the changes that turn `style` on or off for `span` of `line`. They touch delimiters only,
 * so that generated words keep their tokens.
 * @param {string} line
 * @param {Span} span
 * @param {Style} style
 * @param {boolean} isEnabled
 * @returns {Change[]}
 */
export function computeStyleChanges(line, span, style, isEnabled) {
  const characters = parseCharacters(line);
  if (!characters.length) return [];
  for (const character of characters) {
    if (span.from <= character.offset && character.offset < span.to) character[style] = isEnabled;
  }
  const delimiters = computeDelimiters(characters);
  const level = getHeadingLevel(line);
  /** @type {Change[]} */
  const changes = [];
  let from = level && level + 1;
  for (const [index, { text, offset }] of [
    ...characters,
    { text: "", offset: line.length },
  ].entries()) {
    const existing = line.slice(from, offset);
    const needsEscape = existing.endsWith("\\") || (ESCAPABLE.test(text) && delimiters.size > 0);
    const insert = (delimiters.get(index) ?? "") + (needsEscape ? "\\" : "");
    if (insert !== existing) changes.push({ from, to: offset, insert });
    from = offset + 1;
  }
  return changes;
}
