// Scores a range of the text that the models did not stream.

import { getCodePointOffsets, findWordBreak } from "../document/text.js";

/** @import {TokenRecord} from "../document/tokens.js" */

/** The number of characters of context before the scored range. */
const CONTEXT_LENGTH = 400;

/**
 * Return the tokens of `span` and its context, with offsets into `text`.
 * @param {import("../api/connection.js").Connection} connection
 * @param {object} options The mix's, with the notes and recall.
 * @param {string} text
 * @param {import("../document/text.js").Span} span
 */
export async function scoreSpan(connection, options, text, { from, to }) {
  // The first token of a sample gets no score, so a line break is put before it.
  const origin = findWordBreak(text, from - CONTEXT_LENGTH) - 1;
  const sample = `\n${text.slice(origin + 1, findWordBreak(text, to))}`;
  const request = { ...options, text: sample, alternatives: 1 };
  /** @type {{tokens: (TokenRecord & {logprob: number, start: number, end: number})[]}} */
  const { tokens } = await connection.fetchReply("score", request);
  const offsets = getCodePointOffsets(sample).map((offset) => origin + offset);
  return tokens
    .filter(({ logprob, start, end }) => logprob !== null && start < end)
    .map((record) => ({ ...record, start: offsets[record.start], end: offsets[record.end] }));
}
