// The per-token records of generated text.

import { bisect } from "./text.js";

/**
 * @typedef {object} Mix
 * @property {[number, string][]} models
 * @property {"mixture" | "product"} blend
 * @property {string} [base] It is also the first of `models`, and the others are voices on it.
 *
 * @typedef {object} TokenRecord A token as the server reports it.
 * @property {string} token
 * @property {number | null} logprob
 * @property {number} [recalled] The share of its probability that recall added.
 * @property {number} [direction] The share of the direction that still applied.
 * @property {Record<string, number>} [members]
 * @property {TokenRecord[]} [alternatives]
 *
 * @typedef {object} Tokens Columnar, so that it is fast to serialize during a stream.
 * @property {number[]} ends Each token's end offset in its passage.
 * @property {number[]} logprobs
 * @property {number[]} mixOf Each token's index into `mixes`.
 * @property {number[]} leaders The index in that mix of the model that contributed most.
 * @property {number[]} [recalled] Absent from a passage in which nothing was recalled.
 * @property {Mix[]} mixes
 *
 * @typedef {{text: string, tokens: Tokens}} Passage
 *
 * @typedef {object} Token
 * @property {number} start
 * @property {number} end
 * @property {number} logprob
 * @property {number} recalled
 * @property {string} leader
 * @property {Mix} mix
 */

const TWO_LETTERS = /^\p{L}{2}$/u;
/** Bounds a word in scripts that have no spaces. */
const MAX_WORD_TOKENS = 8;
/** In nats. A token that no voice raised by this much is the base's. */
const MIN_VOICE_OFFSET = 0.1;

/**
 * Return whether recall added over half of the token's probability.
 * @param {Token} token
 */
export function isRecalled({ recalled }) {
  return recalled > 0.5;
}

/**
 * Assign each word's maximum `recalled` to all of its tokens, so that the word has one colour.
 * @template {Token} T
 * @param {Iterable<T>} tokens
 * @param {string} text
 * @returns {T[]}
 */
export function groupRecallByWord(tokens, text) {
  /** @type {T[][]} */
  const words = [];
  for (const token of tokens) {
    const word = words.at(-1);
    const isInWord = TWO_LETTERS.test(text.slice(token.start - 1, token.start + 1));
    if (isInWord && word?.at(-1)?.end === token.start && word.length < MAX_WORD_TOKENS)
      word.push(token);
    else words.push([token]);
  }
  return words.flatMap((word) => {
    const recalled = Math.max(...word.map((token) => token.recalled));
    return word.map((token) => ({ ...token, recalled }));
  });
}

/** @returns {Passage} */
export function createPassage() {
  return { text: "", tokens: { ends: [], logprobs: [], mixOf: [], leaders: [], mixes: [] } };
}

/**
 * Return each model's weight times its probability for `record`, normalized to sum to 1. This is
 * exact for a mixture. For a product, it ranks the models that have positive weights. On a base,
 * the voices share the part of the probability that they added.
 * @param {TokenRecord} record
 * @param {Mix} mix
 */
export function getModelShares(record, mix) {
  if (mix.base) {
    const offsets = getVoiceOffsets(record, mix);
    const total = offsets.reduce((sum, offset) => sum + offset, 0);
    const baseShare = Math.exp(-total);
    return [baseShare, ...offsets.map((offset) => ((1 - baseShare) * offset) / (total || 1))];
  }
  const contributions = mix.models.map(
    ([weight, name]) => Math.max(weight, 0) * Math.exp(record.members?.[name] ?? -Infinity),
  );
  const total = contributions.reduce((sum, contribution) => sum + contribution, 0) || 1;
  return contributions.map((contribution) => contribution / total);
}

/**
 * Return the nats by which each voice on a base raised `record`, or 0 if it did not.
 * @param {TokenRecord} record
 * @param {Mix} mix
 */
function getVoiceOffsets({ members = {} }, { models: [[, base], ...voices] }) {
  return voices.map(([weight, name]) => Math.max(weight * (members[name] - members[base]), 0) || 0);
}

/**
 * Return the index in `mix` of the model that contributed most to `record`.
 * @param {TokenRecord} record
 * @param {Mix} mix
 */
export function getLeaderIndex(record, mix) {
  const shares = mix.base
    ? [MIN_VOICE_OFFSET, ...getVoiceOffsets(record, mix)]
    : getModelShares(record, mix);
  return shares.indexOf(Math.max(...shares));
}

/**
 * @param {Passage} passage
 * @param {TokenRecord} record
 * @param {Mix} mix
 */
export function appendToken(passage, record, mix) {
  if (!record.token) return;
  const { ends, logprobs, mixOf, leaders, mixes } = passage.tokens;
  passage.text += record.token;
  if (record.logprob === null && ends.length) {
    // Text that the server had buffered belongs to the previous token.
    ends[ends.length - 1] = passage.text.length;
    return;
  }
  if (mixes.at(-1) !== mix) mixes.push(mix);
  if (record.recalled) passage.tokens.recalled ??= ends.map(() => 0);
  passage.tokens.recalled?.push(roundToHundredths(record.recalled));
  ends.push(passage.text.length);
  logprobs.push(roundToHundredths(record.logprob));
  mixOf.push(mixes.length - 1);
  leaders.push(getLeaderIndex(record, mix));
}

/** @param {number | null | undefined} value */
function roundToHundredths(value) {
  return Math.round((value ?? 0) * 100) / 100;
}

/**
 * Yield the tokens that overlap `from`..`to` of a passage, clipped to that range.
 * @param {Tokens} tokens
 * @param {number} from
 * @param {number} to
 * @returns {Generator<Token>}
 */
export function* iterateTokens({ ends, logprobs, mixOf, leaders, mixes, recalled }, from, to) {
  let start = from;
  for (let i = bisect(ends.length, (i) => ends[i] > from); i < ends.length && start < to; i++) {
    const mix = mixes[mixOf[i]];
    const end = Math.min(ends[i], to);
    const [, leader] = mix.models[leaders[i]];
    yield { start, end, logprob: logprobs[i], recalled: recalled?.[i] ?? 0, leader, mix };
    start = end;
  }
}

/**
 * Copy the first `length` code units of a passage, with their tokens.
 * @param {Passage} passage
 * @param {number} length
 * @returns {Passage}
 */
export function slicePassage({ text, tokens }, length) {
  const tokenCount = [...iterateTokens(tokens, 0, length)].length;
  const mixOf = tokens.mixOf.slice(0, tokenCount);
  const recalled = tokens.recalled?.slice(0, tokenCount);
  return {
    text: text.slice(0, length),
    tokens: {
      ends: tokens.ends.slice(0, tokenCount).map((end) => Math.min(end, length)),
      logprobs: tokens.logprobs.slice(0, tokenCount),
      mixOf,
      leaders: tokens.leaders.slice(0, tokenCount),
      ...(recalled?.some(Boolean) && { recalled }),
      mixes: tokens.mixes.slice(0, (mixOf.at(-1) ?? -1) + 1),
    },
  };
}
