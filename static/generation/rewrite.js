// Gets replacements for a span of the text. A base with a chat template keeps the span's meaning.
// Other models only fill the gap with words that fit the text before and after it.

import { findWordBreak } from "../document/text.js";
import { appendToken, createPassage } from "../document/tokens.js";
import { convertQuotes, detectQuoteStyle } from "./quotes.js";
import { scoreSpan } from "./score-span.js";
import {
  countDefects,
  createRewritePrefix,
  fetchSentenceEnds,
  isHeading,
  isSentenceEnd,
} from "./text-boundaries.js";
import { getMixOptions } from "./voices.js";

/**
 * @import {Connection} from "../api/connection.js"
 * @import {WrittenStep} from "../document/contents.js"
 * @import {DocumentTree} from "../document/document-tree.js"
 * @import {Span} from "../document/text.js"
 * @import {Mix} from "../document/tokens.js"
 * @import {Ensemble} from "./ensemble.js"
 * @import {Candidate} from "./generation.js"
 * @import {PromptContext} from "./prompt-context.js"
 *
 * @typedef {object} RewriteTarget
 * @property {Span} span The range to replace, in the current text.
 * @property {number} parent The index of the step that the rewrites branch from.
 * @property {string} original The text of the range at that step.
 */

const CHARACTERS_PER_TOKEN = 4;
const MAX_INFILL_LENGTH = 800;
/** The characters on each side that a `rewrite` request carries. */
const REWRITE_CONTEXT_LENGTH = 1000;
/** Many samples are drawn, so that the best few lead well into the following text. */
const SAMPLE_COUNT = 32;
/** Requests repeat, up to this many in all, while too few samples are free of defects. */
const MAX_ATTEMPTS = 3;
/** The seed increment between attempts. Again adds 1, and must not repeat an attempt. */
const SEED_STRIDE = 1000;
const SUFFIX_LENGTH = 200;
/** The fraction of the original's length after which a sample may end its sentence. */
const MIN_SENTENCE_FRACTION = 0.75;

export class Rewrite {
  /** The best replacements, once they are in the tree. @type {Candidate[]} */
  candidates = [];
  isRunning = true;

  #connection;
  #context;
  #ensemble;
  #tree;
  #text;
  #abortController = new AbortController();

  /**
   * @param {Connection} connection
   * @param {PromptContext} context
   * @param {Ensemble} ensemble
   * @param {DocumentTree} tree
   * @param {RewriteTarget} target
   */
  constructor(connection, context, ensemble, tree, target) {
    this.target = target;
    this.#connection = connection;
    this.#context = context;
    this.#ensemble = ensemble;
    this.#tree = tree;
    this.#text = tree.text;
  }

  /**
   * Find up to `candidateCount` candidates, or throw an error that says why there are none.
   * @param {Record<string, any>} sampling
   * @param {string} direction
   * @param {number} candidateCount
   */
  async run(sampling, direction, candidateCount) {
    const { mix, base, limits } = this.#ensemble;
    const options = { ...sampling, ...getMixOptions(mix) };
    const maxLength = base?.has_chat_template ? limits.rewrite : MAX_INFILL_LENGTH;
    try {
      if (this.target.original.length > maxLength) {
        throw new Error(
          `Select less to rewrite: up to ${maxLength.toLocaleString("en")} characters.`,
        );
      }
      const texts = base?.has_chat_template
        ? await this.#fetchRewrites(options, direction, candidateCount)
        : await this.#findBestTexts(options, candidateCount);
      if (!texts.length) {
        throw new Error("The models found no other words. Select more or less, or change the mix.");
      }
      const steps = await Promise.all(texts.map((text) => this.#createStep(text, mix)));
      if (this.isRunning) this.candidates = steps.map((step) => this.#addCandidate(step, mix));
    } catch (error) {
      if (this.isRunning) throw error;
    } finally {
      this.isRunning = false;
    }
  }

  stop() {
    this.isRunning = false;
    this.#abortController.abort();
  }

  /**
   * Return the server's rewrites that differ from the current text, best first.
   * @param {Record<string, any>} options
   * @param {string} direction
   * @param {number} candidateCount
   */
  async #fetchRewrites({ base, models, seed, ban, timeout }, direction, candidateCount) {
    const [{ span, original }, text] = [this.target, this.#text];
    const prefix = text.slice(findWordBreak(text, span.from - REWRITE_CONTEXT_LENGTH), span.from);
    const suffix = text.slice(span.to, findWordBreak(text, span.to + REWRITE_CONTEXT_LENGTH));
    // One more sample than is shown, since the server drops those that are broken or the same.
    const samples = candidateCount + 1;
    const request = { text: original, prefix, suffix, direction, base, models, samples, seed, ban };
    /** @type {{candidates: {text: string}[]}} */
    const { candidates } = await this.#connection.fetchReply(
      "rewrite",
      { ...request, timeout },
      this.#abortController.signal,
    );
    const quoteStyle = detectQuoteStyle(text);
    const texts = new Set(candidates.map((one) => convertQuotes(one.text, prefix, quoteStyle)));
    for (const excluded of [original, text.slice(span.from, span.to)]) texts.delete(excluded);
    return [...texts].slice(0, candidateCount);
  }

  /**
   * Return distinct replacements that differ from the current text, best first.
   * @param {Record<string, any>} options
   * @param {number} candidateCount
   */
  async #findBestTexts(options, candidateCount) {
    const { span, original } = this.target;
    const getDefectCount = (/** @type {string} */ text) => countDefects(text, original);
    const excluded = [original, this.#text.slice(span.from, span.to)];
    const request = await this.#createRequest(options);
    let texts = /** @type {string[]} */ ([]);
    for (let attempt = 0; attempt < (options.temp ? MAX_ATTEMPTS : 1); attempt++) {
      const samples = await this.#fetchSamples(request, options.seed + attempt * SEED_STRIDE);
      texts = [...new Set([...texts, ...samples])].filter((text) => !excluded.includes(text));
      if (texts.filter((text) => !getDefectCount(text)).length >= candidateCount) break;
    }
    return texts.sort((a, b) => getDefectCount(a) - getDefectCount(b)).slice(0, candidateCount);
  }

  /** @param {Record<string, any>} options */
  async #createRequest({ rate: _rate, stop = [], ...options }) {
    const { span, original } = this.target;
    const before = this.#context.truncatePrompt(this.#text.slice(0, span.from));
    const tokenCount = Math.max(Math.round(original.length / CHARACTERS_PER_TOKEN), 1);
    const isSentence = await isSentenceEnd(this.#connection, original);
    return {
      ...options,
      ...this.#context.promptOptions,
      // The server lets the first token cover the prefix's trailing space, and omits that space.
      prefix: await createRewritePrefix(this.#connection, before, original),
      suffix: this.#text.slice(span.to, span.to + SUFFIX_LENGTH),
      samples: SAMPLE_COUNT,
      n: isSentence ? Math.ceil(tokenCount * MIN_SENTENCE_FRACTION) : tokenCount,
      finish_sentence: isSentence,
      stop: original.includes("\n") ? stop : [...stop, "\n"],
    };
  }

  /**
   * Return the samples in the server's order, which is by their fit to the suffix.
   * @param {{prefix: string, suffix: string, finish_sentence: boolean}} request
   * @param {number} seed
   */
  async #fetchSamples(request, seed) {
    const { span, original } = this.target;
    const { prefix, suffix, finish_sentence } = request;
    const { signal } = this.#abortController;
    signal.throwIfAborted();
    /** @type {{candidates: {text: string}[]}} */
    const { candidates } = await this.#connection.fetchReply(
      "infill",
      { ...request, seed },
      signal,
    );
    let texts = candidates.map(({ text }) => (/\S$/.test(prefix) ? text : text.trimStart()));
    if (finish_sentence) {
      const getDistance = (/** @type {number} */ end) => Math.abs(end - original.length);
      const sentenceEnds = await fetchSentenceEnds(this.#connection, texts);
      texts = texts.map((text, index) => {
        const [nearestEnd = 0] = sentenceEnds[index].sort(
          (a, b) => getDistance(a) - getDistance(b),
        );
        return text.slice(0, nearestEnd);
      });
    }
    const [before, quoteStyle] = [this.#text.slice(0, span.from), detectQuoteStyle(this.#text)];
    return texts
      .map((text) => convertQuotes(/^\S/.test(suffix) ? text : text.trimEnd(), before, quoteStyle))
      .filter((text) => text.trim() && (isHeading(original) || !isHeading(text)));
  }

  /**
   * Return `text` as a step. It has no tokens yet, so it is scored. With a base that would take
   * as long as the rewrite, so each word is a token of the strongest voice, with a logprob of 0.
   * @param {string} text
   * @param {Mix} mix
   * @returns {Promise<WrittenStep>}
   */
  async #createStep(text, mix) {
    const { span, parent, original } = this.target;
    const { from } = span;
    const step = { parent, at: from, removed: original.length, ...createPassage() };
    if (mix.base) {
      const members = Object.fromEntries(
        mix.models.map(([, name]) => [name, name === mix.base ? -1 : 0]),
      );
      for (const token of text.split(/(?<=\S)(?=\s)/))
        appendToken(step, { token, logprob: 0, members }, mix);
      return step;
    }
    const fullText = this.#text.slice(0, from) + text;
    const options = { ...getMixOptions(mix), ...this.#context.options };
    const records = await scoreSpan(this.#connection, options, fullText, {
      from,
      to: fullText.length,
    });
    for (const record of records) {
      const token = fullText.slice(from + step.text.length, Math.max(record.end, from));
      appendToken(step, { ...record, token }, mix);
    }
    appendToken(step, { token: text.slice(step.text.length), logprob: null }, mix);
    return step;
  }

  /**
   * @param {WrittenStep} step
   * @param {Mix} mix
   * @returns {Candidate}
   */
  #addCandidate(step, mix) {
    const index = this.#tree.addStep(step);
    return { step, mix, finish: "length", checkout: () => this.#tree.checkout(index) };
  }
}

/**
 * Return the target of the head if it is a rewrite. An alternative also removes text, but has `kept`.
 * @param {DocumentTree} tree
 * @returns {RewriteTarget | null}
 */
export function getHeadRewriteTarget({ steps, head, replaced }) {
  const { parent, at, removed, text, tokens, kept } = steps[head];
  if (!tokens || !removed || kept) return null;
  return { span: { from: at, to: at + text.length }, parent: parent ?? 0, original: replaced };
}
