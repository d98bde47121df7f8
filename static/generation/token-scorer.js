// Provides the tokens of the text: stored ones for generated text, and scored ones for typed text.

import { computeSplice } from "../document/text.js";
import { getLeaderIndex, iterateTokens } from "../document/tokens.js";
import { Signal, coalesceWithTimer } from "../signal.js";
import { scoreSpan } from "./score-span.js";
import { expandToGraphemes } from "./text-boundaries.js";
import { getMixOptions } from "./voices.js";

/**
 * @import {Connection} from "../api/connection.js"
 * @import {DocumentStore} from "../document/document-store.js"
 * @import {Span} from "../document/text.js"
 * @import {Token, TokenRecord} from "../document/tokens.js"
 * @import {Ensemble} from "./ensemble.js"
 * @import {PromptContext} from "./prompt-context.js"
 *
 * @typedef {Token & {isTyped: boolean}} DocumentToken A token with offsets into the whole text.
 */

/** Characters scored beyond each end of the viewport, so that a short scroll needs no request. */
const PREFETCH_LENGTH = 1000;
const SCORE_DELAY = 250;
const ALTERNATIVE_COUNT = 8;

export class TokenScorer {
  changed = new Signal();

  #connection;
  #store;
  #ensemble;
  #context;
  /** The tokens of the last scored range, with offsets into `#text`. @type {Token[]} */
  #scoredTokens = [];
  #text = "";
  /** The range and the options for which `#scoredTokens` is valid. */
  #validFor = { from: 0, to: 0, options: "" };
  /** @type {Span} */
  #scheduledSpan = { from: 0, to: 0 };
  #queue = Promise.resolve();
  #scoreSoon = coalesceWithTimer(SCORE_DELAY, () =>
    this.#enqueueScoring(() => this.#scheduledSpan),
  );

  /**
   * @param {Connection} connection
   * @param {DocumentStore} store
   * @param {Ensemble} ensemble
   * @param {PromptContext} context
   */
  constructor(connection, store, ensemble, context) {
    this.#connection = connection;
    this.#store = store;
    this.#ensemble = ensemble;
    this.#context = context;
  }

  /**
   * Yield the known tokens in `span`, in order.
   * @param {Span} span
   * @returns {Generator<DocumentToken>}
   */
  *iterateTokens(span) {
    this.#mapScoredTokens();
    for (const { step, from, to, start } of this.#getPieces(span)) {
      if (step.tokens) {
        const shift = start - from;
        for (const token of iterateTokens(step.tokens, from, to)) {
          yield { ...token, start: token.start + shift, end: token.end + shift, isTyped: false };
        }
        continue;
      }
      for (const token of this.#scoredTokens) {
        const clipped = {
          start: Math.max(token.start, start),
          end: Math.min(token.end, start + to - from),
        };
        if (clipped.start < clipped.end) yield { ...token, ...clipped, isTyped: true };
      }
    }
  }

  /**
   * Score the typed text in `span` after a delay, unless its scores are valid.
   * @param {Span} span
   */
  scheduleScoring(span) {
    this.#scheduledSpan = span;
    this.#scoreSoon();
  }

  /**
   * Return the token that contains `offset`, widened so that it splits no grapheme cluster.
   * @param {number} offset
   */
  async fetchTokenAt(offset) {
    const span = { from: Math.max(offset - 100, 0), to: offset + 100 };
    await this.#enqueueScoring(() => span);
    const token = this.iterateTokens(span).find(
      ({ start, end }) => start <= offset && offset < end,
    );
    if (!token) return null;
    const { from, to } = expandToGraphemes(this.#text, { from: token.start, to: token.end });
    return { ...token, start: from, end: to };
  }

  /**
   * Return the likeliest tokens at the position of `token`, their offset, and the mix that ranked
   * them. That is the token's mix if its models are still served.
   * @param {DocumentToken} token
   */
  async fetchAlternatives(token) {
    const mix = this.#ensemble.isServed(token.mix) ? token.mix : this.#ensemble.mix;
    if (this.#ensemble.isSeq2Seq(mix)) throw new Error("This model offers no alternatives.");
    // A token includes its leading space, so the prompt must not.
    const before = this.#store.tree.text.slice(0, token.start).replace(/(?<! ) +$/, "");
    const options = {
      ...getMixOptions(mix),
      ...this.#context.promptOptions,
      n: 1,
      alternatives: ALTERNATIVE_COUNT,
    };
    // In a byte-level blend the alternatives follow the sampled space, so sampling must be greedy.
    const request = { ...options, temp: 0, prompt: this.#context.truncatePrompt(before) };
    /** @type {{alternatives?: TokenRecord[]}} */
    const { alternatives = [] } = await this.#connection.fetchReply("generate", request);
    // Part of a character decodes to nothing or to U+FFFD.
    const records = alternatives.filter(({ token }) => token && !token.includes("\ufffd"));
    return { offset: before.length, mix, records };
  }

  /**
   * Return the pieces in `span`, with adjacent typed pieces merged.
   * @param {Span} span
   */
  #getPieces({ from, to }) {
    /** @type {(import("../document/piece-table.js").Piece & {start: number})[]} */
    const pieces = [];
    for (const piece of this.#store.tree.pieces.iterateRange(from, to)) {
      const last = pieces.at(-1);
      if (last && !last.step.tokens && !piece.step.tokens) last.to += piece.to - piece.from;
      else pieces.push(piece);
    }
    return pieces;
  }

  /** Map the scored tokens through the latest edit. Those after it stay until they are rescored. */
  #mapScoredTokens() {
    const { text, cursor } = this.#store.tree;
    if (text === this.#text) return;
    const { at, removed, text: inserted } = computeSplice(this.#text, text, cursor);
    const shift = inserted.length - removed;
    this.#text = text;
    // A token that the edit splits is dropped, so the valid range ends at its start.
    const splitToken = this.#scoredTokens.find(({ end }) => end > at);
    this.#validFor.to = Math.min(this.#validFor.to, at, splitToken?.start ?? at);
    this.#scoredTokens = this.#scoredTokens.flatMap((token) => {
      if (token.end <= at) return token;
      if (token.start < at + removed) return [];
      return { ...token, start: token.start + shift, end: token.end + shift };
    });
  }

  /**
   * Serialize the requests. `getSpan` is called when the preceding ones have finished.
   * @param {() => Span} getSpan
   */
  #enqueueScoring(getSpan) {
    // On failure the text stays uncoloured. The cause is a lost connection, which has a notice.
    this.#queue = this.#queue.then(() => this.#scoreTypedText(getSpan())).catch(() => {});
    return this.#queue;
  }

  /** @param {Span} span */
  async #scoreTypedText(span) {
    this.#mapScoredTokens();
    const [text, { mix }, validFor] = [this.#text, this.#ensemble, this.#validFor];
    const required = this.#findTypedSpan(span);
    if (!required || !this.#ensemble.hasActiveModel || this.#ensemble.isSeq2Seq()) return;
    const options = { ...getMixOptions(mix), ...this.#context.options };
    const isCovered = validFor.from <= required.from && required.to <= validFor.to;
    if (isCovered && validFor.options === JSON.stringify(options)) return;

    const margin = mix.base ? 0 : PREFETCH_LENGTH; // A base reads too slowly.
    const { from, to } =
      this.#findTypedSpan({ from: span.from - margin, to: span.to + margin }) ?? required;
    const records = await scoreSpan(this.#connection, options, text, { from, to });
    this.#text = text;
    this.#validFor = { from, to, options: JSON.stringify(options) };
    this.#scoredTokens = records.map((record) => {
      const { start, end, logprob, recalled = 0 } = record;
      const [, leader] = mix.models[getLeaderIndex(record, mix)];
      return { start, end, logprob, recalled, leader, mix };
    });
    this.changed.emit();
  }

  /**
   * Return the range from the first to the last typed character in `span`, if it has any.
   * @param {Span} span
   */
  #findTypedSpan(span) {
    const typedPieces = this.#getPieces(span).filter(({ step }) => !step.tokens);
    const last = typedPieces.at(-1);
    return last && { from: typedPieces[0].start, to: last.start + last.to - last.from };
  }
}
