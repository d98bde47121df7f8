// Fits generated text to the text on either side of it.

import { findWordAt, findWordBreak, getCodePointOffsets } from "../document/text.js";

/** @import {Connection} from "../api/connection.js" */

const CHAPTER_HEADING = /^(?:#|(?:chapter|book|part|act|scene)\s+(?:\d|[IVXLC]+\b))/i;
const NUMBER = /^(?:\d|[IVXLC]+\.|[IVXLC]{2,}\b|[IVXLC]$)/;
const WORD_CHARACTER_PAIR = /^[\p{L}\p{N}\p{M}'’-]{2}/u;
/** The number of trailing characters that decide whether a text ends a sentence. */
const SENTENCE_CONTEXT_LENGTH = 100;
/** The server's limit on each text of a `sentences` request. */
const MAX_SENTENCES_TEXT_LENGTH = 2000;
const MAX_SUFFIX_LENGTH = 2000;
const GRAPHEMES = new Intl.Segmenter();

/**
 * Return the offset at which to generate: `cursor`, or the end of the word or emoji that it splits.
 * @param {string} text
 * @param {number} cursor
 */
export function getInsertionOffset(text, cursor) {
  const word = findWordAt(text, cursor);
  if (word && word.from < cursor) return word.to;
  return expandToGraphemes(text, { from: cursor, to: cursor }).to;
}

/**
 * Widen a span to whole grapheme clusters. One emoji can be several code points and tokens.
 * @param {string} text
 * @param {import("../document/text.js").Span} span
 */
export function expandToGraphemes(text, { from, to }) {
  const graphemes = GRAPHEMES.segment(text);
  const [first, last] = [graphemes.containing(from), graphemes.containing(to - 1)];
  return { from: first?.index ?? from, to: last ? last.index + last.segment.length : to };
}

/**
 * Return the prompt that continues `before`. The server treats a trailing space, but not a tab or
 * a no-break space, as the start of the next word.
 * @param {string} before
 */
export function createPrompt(before) {
  return /[^\S\n]/.test(before.slice(-1)) ? `${before.slice(0, -1)} ` : before;
}

/**
 * Return the text that a continuation leads into, or null if the chapter has none after it.
 * @param {string} following
 */
export function createSuffix(following) {
  const start = following.slice(0, findWordBreak(following, MAX_SUFFIX_LENGTH));
  const [suffix] = start.split(/\n#{1,6} /, 1);
  return /[\p{L}\p{N}]/u.test(suffix) ? suffix : null;
}

/**
 * Return whether generated text needs a space between it and `following`.
 * @param {string} following
 */
export function needsSpaceBefore(following) {
  const isClosing = /^(?:[\s.,;:!?…)\]}”’—–-]|["'*_]+(?![\p{L}\p{N}"'“‘*_]))/u.test(following);
  return following !== "" && !isClosing;
}

/**
 * Return whether `token` continues the word at the end of `previousToken`.
 * @param {string} previousToken
 * @param {string} token
 */
export function continuesWord(previousToken, token) {
  return WORD_CHARACTER_PAIR.test(previousToken.slice(-1) + token);
}

/**
 * Return the offsets at which sentences end in each of `texts`, by the server's rule.
 * @param {Connection} connection
 * @param {string[]} texts
 */
export async function fetchSentenceEnds(connection, texts) {
  const prefixes = texts.map((text) => text.slice(0, MAX_SENTENCES_TEXT_LENGTH));
  /** @type {{ends: number[][]}} */
  const { ends } = await connection.fetchReply("sentences", { texts: prefixes });
  return prefixes.map((text, index) => {
    const offsets = getCodePointOffsets(text);
    return ends[index].map((end) => offsets[end]);
  });
}

/**
 * Return whether `text` ends a sentence, ignoring trailing white space.
 * @param {Connection} connection
 * @param {string} text
 */
export async function isSentenceEnd(connection, text) {
  const tail = text.trimEnd().slice(-SENTENCE_CONTEXT_LENGTH);
  const [ends] = await fetchSentenceEnds(connection, [tail]);
  return ends.at(-1) === tail.length;
}

/**
 * Return whether text between `before` and `following` must finish its sentence: it ends a line,
 * or it lies between two sentences.
 * @param {Connection} connection
 * @param {string} before
 * @param {string} following
 */
export async function mustFinishSentence(connection, before, following) {
  if (/^[*_]*[^\S\n]*(?:\n|$)/.test(following)) return true;
  if (!/^[^\S\n]*[*_"'“‘(]*[\p{Lu}\p{Lo}]/u.test(following)) return false;
  const isAtLineStart = /(?:^|\n)\s*$/.test(before.slice(-SENTENCE_CONTEXT_LENGTH));
  return isAtLineStart || isSentenceEnd(connection, before);
}

/**
 * Return the prefix for rewriting `original`. After a line break the models tend to generate
 * another, or a heading, so the break is omitted where the text reads as well without it.
 * @param {Connection} connection
 * @param {string} before
 * @param {string} original
 */
export async function createRewritePrefix(connection, before, original) {
  const prompt = createPrompt(before);
  const trimmed = prompt.trimEnd();
  if (!trimmed) return "";
  if (!prompt.slice(trimmed.length).includes("\n")) return prompt;
  const omitsBreak = /^\p{Ll}/u.test(original) || (await isSentenceEnd(connection, trimmed));
  return trimmed + (omitsBreak ? " " : "\n\n");
}

/**
 * Return whether `text` starts with a chapter's title or number, or with a word in capitals, such
 * as a speaker's name in a play.
 * @param {string} text
 */
export function isHeading(text) {
  return CHAPTER_HEADING.test(text) || NUMBER.test(text) || /^\p{Lu}{2}/u.test(text);
}

/**
 * Count the defects that `text` would have as a replacement for `original`.
 * @param {string} text
 * @param {string} original
 */
export function countDefects(text, original) {
  const defects = [
    hasUnpairedQuote(text) !== hasUnpairedQuote(original),
    text.length > 2 * original.length + 20,
    /(?:^|[\s"“])[B-HJ-NP-Z]$/.test(text), // Truncated after the capital of a name.
  ];
  return defects.filter(Boolean).length;
}

/** @param {string} text */
function hasUnpairedQuote(text) {
  return (text.match(/["“”]/g) ?? []).length % 2 === 1;
}
