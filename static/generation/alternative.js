// The edit that replaces a token with one of its alternatives.

import { createForkStep } from "../document/fork.js";
import { appendToken, createPassage } from "../document/tokens.js";
import { convertQuotes, detectQuoteStyle } from "./quotes.js";

/**
 * @import {DocumentTree} from "../document/document-tree.js"
 * @import {Span} from "../document/text.js"
 * @import {Mix, TokenRecord} from "../document/tokens.js"
 */

/**
 * Return the end of the text that an alternative at `offset` replaces: the end of the paragraph,
 * or of the last paragraph of the generated passage that contains `offset`.
 * @param {DocumentTree} tree
 * @param {number} offset
 */
export function findReplacedEnd({ text, pieces }, offset) {
  let passageEnd = offset + 1;
  let passage = null;
  for (const { step, from, to, start } of pieces.iterateRange(offset, text.length)) {
    passage ??= step;
    if (step !== passage || !step.tokens) break;
    passageEnd = start + to - from;
  }
  const lineEnd = text.indexOf("\n", passageEnd - 1);
  return lineEnd < 0 ? text.length : lineEnd;
}

/**
 * Return an insertion point whose step replaces `span` with `record`.
 * @param {DocumentTree} tree
 * @param {Span} span
 * @param {TokenRecord} record
 * @param {Mix} mix The mix that proposed `record`.
 * @returns {import("./generation.js").InsertionPoint}
 */
export function createAlternativeInsertionPoint(tree, { from, to }, record, mix) {
  const { text, head } = tree;
  const step =
    to === text.length
      ? createForkStep(tree, from)
      : { parent: head, at: from, removed: to - from, ...createPassage() };
  const followsSpace = /[^\S\n]/.test(text.charAt(from - 1));
  const trimmed = (followsSpace && record.token.replace(/^ +/, "")) || record.token;
  const token = convertQuotes(trimmed, text.slice(0, from), detectQuoteStyle(text));
  appendToken(step, { ...record, token }, mix);
  return { step, following: text.slice(to) };
}
