// One generation request, streamed into one step of the document tree.

import { appendToken } from "../document/tokens.js";
import { coalesceWithTimer } from "../signal.js";
import { convertQuotes } from "./quotes.js";
import { continuesWord, needsSpaceBefore } from "./text-boundaries.js";
import { getMixOptions } from "./voices.js";

/**
 * @import {Connection} from "../api/connection.js"
 * @import {WrittenStep} from "../document/contents.js"
 * @import {DocumentTree} from "../document/document-tree.js"
 * @import {Mix, TokenRecord} from "../document/tokens.js"
 * @import {QuoteStyle} from "./quotes.js"
 *
 * @typedef {{prompt: string, n: number, seed: number} & Record<string, any>} Request
 * @typedef {{code: string, message: string, option?: string}} RequestError
 * @typedef {Pick<Generation, "step" | "mix" | "finish" | "checkout">} Candidate
 *
 * @typedef {object} InsertionPoint
 * @property {WrittenStep} step The step to extend, which may already have text.
 * @property {string} following The document's text after the step.
 *
 * @typedef {object} BoundaryRules
 * @property {Promise<void> | null} prefilled The request is sent when this resolves.
 * @property {Promise<boolean>} finishesSentence
 * @property {number} maxExtraTokens How many tokens beyond `n` may finish the last word.
 * @property {QuoteStyle} quoteStyle
 */

/** At full speed hundreds of tokens arrive per frame, so they enter the tree in batches. */
const FLUSH_DELAY = 16;
/** If the server refuses one of these in mid-stream, the stream continues without it. */
const OPTIONAL_OPTIONS = ["allow", "bias", "ban", "direction"];

export class Generation {
  /** The step's index. It is added once it has text, so that a failure leaves no empty branch. */
  index = /** @type {number | null} */ (null);
  /** The finish reason; empty while running. */
  finish = "";
  /** @type {RequestError | null} */
  error = null;
  tokenCount = 0;
  /** Whether it was steered or resumed, so that `request` alone would not reproduce it. */
  hasDiverged = false;
  /** Whether it has no active request, and waits for `resume`. */
  isPaused = false;
  /** The direction that the text has carried out. @type {string | null} */
  completedDirection = null;

  #connection;
  #tree;
  #rules;
  /** `request` with all steering applied. @type {Request} */
  #steeredRequest;
  #requestId = /** @type {number | null} */ (null);
  #tokenCountAtSend = 0;
  #onChange;
  #isCheckedOut = false;
  /** Whether the last error's cause has been removed from the request. */
  #canRetry = false;
  #needsTrailingSpace;
  /** The step's text, without the space that separates it from the following word. */
  #generatedText;
  #lastToken = "";
  /** Tokens that are received but not yet in the tree. @type {[TokenRecord, Mix][]} */
  #buffer = [];
  #flushSoon = coalesceWithTimer(FLUSH_DELAY, () => this.#flush());

  /**
   * @param {Connection} connection
   * @param {DocumentTree} tree
   * @param {InsertionPoint} insertionPoint
   * @param {Request} request
   * @param {Mix} mix
   * @param {BoundaryRules} rules
   * @param {() => void} onChange
   */
  constructor(connection, tree, { step, following }, request, mix, rules, onChange) {
    /** @type {Request} */
    this.request = this.#steeredRequest = { ...request, ...getMixOptions(mix) };
    /** @type {WrittenStep} */
    this.step = { ...step, kept: step.text.length };
    /** The mix that generated the latest token. @type {Mix} */
    this.mix = mix;
    /** The mix for the next token. */
    this.steeredMix = mix;
    this.#connection = connection;
    this.#tree = tree;
    this.#rules = rules;
    this.#onChange = onChange;
    this.#needsTrailingSpace = needsSpaceBefore(following);
    this.#generatedText = step.text;
    this.#start();
  }

  /** Whether the server disconnected. A request with no output may be the cause, so is excluded. */
  get isInterrupted() {
    return this.error?.code === "disconnected" && this.tokenCount > this.#tokenCountAtSend;
  }

  /**
   * Change the sampling options and the mix for the remaining tokens.
   * @param {Record<string, unknown>} options
   * @param {Mix | null} mix
   * @param {boolean} needsRestart Whether the active request cannot apply the change.
   */
  steer(options, mix, needsRestart) {
    const mixOptions = mix ? getMixOptions(mix) : {};
    const changedKeys = Object.keys({ ...options, ...mixOptions });
    if (!changedKeys.length || (this.finish && !this.isInterrupted)) return;
    this.#steeredRequest = { ...this.#steeredRequest, ...options, ...mixOptions };
    this.steeredMix = mix ?? this.steeredMix;
    this.hasDiverged ||= changedKeys.some((key) => key !== "rate");
    if (this.finish) return;
    if (changedKeys.includes(this.error?.option ?? "models")) this.error = null;
    if (this.isPaused || this.#requestId === null) return;
    if (needsRestart) return this.resume();
    // Separate messages, so that a rejected option does not block the others.
    const optionChanges = Object.entries(options).map(([key, value]) => ({ [key]: value }));
    for (const change of [mixOptions, ...optionChanges]) {
      if (!Object.keys(change).length) continue;
      this.#connection.sendCommand("steer", { ...change, id: this.#requestId });
    }
  }

  /** @param {string | null} direction */
  steerDirection(direction) {
    if (direction !== this.#steeredRequest.direction) this.steer({ direction }, null, false);
  }

  /** Cancel the active request until `resume`. */
  pause() {
    if (this.finish || this.isPaused) return;
    this.#cancelRequest();
    this.isPaused = true;
  }

  /** Generate the remaining tokens with a new request. */
  resume() {
    this.stop();
    const { prompt, n, seed, heal, finish_sentence } = this.request;
    if (n && this.tokenCount >= n && !finish_sentence) return;
    const generatedText = this.#generatedText.slice(this.step.kept);
    const { direction, base } = this.#steeredRequest;
    [this.finish, this.hasDiverged] = ["", true];
    if (!OPTIONAL_OPTIONS.includes(this.error?.option ?? "")) this.error = null;
    this.#sendRequest({
      ...this.#steeredRequest,
      direction: base && direction !== this.completedDirection ? direction : null,
      prompt: prompt + generatedText,
      heal: heal || Boolean(generatedText),
      n: n && Math.max(n - this.tokenCount, 1),
      seed: seed + this.tokenCount,
    });
    this.#onChange();
  }

  /** Stop, and discard the tokens in transit, so that the text does not change again. */
  stop() {
    if (this.finish) return;
    this.#cancelRequest();
    this.#setFinished("cancelled");
  }

  /** Make the step the head of the tree, now or when it has text. */
  checkout() {
    this.#isCheckedOut = true;
    if (this.index !== null) this.#tree.checkout(this.index);
    this.#flush();
  }

  async #start() {
    // If the connection is lost, the request that follows reports it.
    if (await this.#rules.finishesSentence.catch(() => false)) {
      this.request.finish_sentence = this.#steeredRequest.finish_sentence = true;
    }
    await this.#rules.prefilled;
    if (this.finish || this.isPaused || this.#requestId !== null) return;
    this.#sendRequest(this.#steeredRequest);
  }

  #cancelRequest() {
    this.tokenCount -= this.#buffer.splice(0).filter(([{ logprob }]) => logprob !== null).length;
    this.#sendCancel();
  }

  #sendCancel() {
    if (this.#requestId === null) return;
    this.#connection.sendCommand("cancel", { id: this.#requestId });
    this.#connection.removeListener(this.#requestId);
  }

  /** @param {Request} request */
  #sendRequest(request) {
    const extraTokens = mustFinishWord(request) ? this.#rules.maxExtraTokens : 0;
    // The server reports each model's log-probability only if alternatives are requested.
    const fields = { ...request, n: request.n + extraTokens, alternatives: 1 };
    this.#tokenCountAtSend = this.tokenCount;
    this.#requestId = this.#connection.sendRequest("generate", fields, (reply) =>
      this.#handleReply(reply),
    );
  }

  /** @param {any} reply */
  #handleReply(reply) {
    if (reply.command === "end") {
      // A request that the page cancels has no listener, so the server cancelled this one.
      if (reply.finish === "cancelled") {
        this.error = { code: "disconnected", message: "The server stopped before the end." };
      }
      if (reply.finish === "error" && this.#canRetry) return this.resume();
      return this.#setFinished(reply.finish);
    }
    if (reply.command === "error") {
      this.error = reply;
      this.#dropRefusedOption(reply.option);
    } else if (this.#isBeyondLastWord(reply)) {
      this.#sendCancel();
      return this.#setFinished("length");
    } else {
      // A token that was in transit when a model was added has no log-probability from it.
      if (this.steeredMix.models.every(([, name]) => reply.members?.[name] !== undefined)) {
        this.mix = this.steeredMix;
      }
      if (reply.direction !== undefined) {
        this.completedDirection = reply.direction < 1 ? this.#steeredRequest.direction : null;
      }
      this.#canRetry = false;
      this.#buffer.push([reply, this.mix]);
      this.#lastToken = reply.token || this.#lastToken;
      if (reply.logprob !== null) this.tokenCount++;
    }
    this.#flushSoon();
  }

  /**
   * Remove `option` from later requests, so that a restart does not end the stream.
   * @param {string} option
   */
  #dropRefusedOption(option) {
    const isOptional = OPTIONAL_OPTIONS.includes(option) && this.#steeredRequest[option] !== null;
    this.#canRetry = isOptional && this.tokenCount > 0;
    if (this.#canRetry) this.#steeredRequest = { ...this.#steeredRequest, [option]: null };
  }

  /**
   * Return whether `n` tokens have arrived, and `record` does not continue their last word.
   * @param {TokenRecord} record
   */
  #isBeyondLastWord({ token, logprob }) {
    const isBeyondLength = mustFinishWord(this.request) && this.tokenCount >= this.request.n;
    if (!isBeyondLength || !token || logprob === null) return false;
    return !continuesWord(this.#lastToken, token);
  }

  /** @param {string} finish */
  #setFinished(finish) {
    if (this.#requestId !== null) this.#connection.removeListener(this.#requestId);
    [this.finish, this.isPaused] = [finish, false];
    this.#flush();
  }

  /** Empty the buffer, and return the step's text and tokens with its contents appended. */
  #drainBuffer() {
    const { prompt } = this.request;
    const passage = { text: this.#generatedText, tokens: this.step.tokens };
    const { ends } = passage.tokens;
    if (ends.length) ends[ends.length - 1] = passage.text.length;
    for (const [record, mix] of this.#buffer.splice(0)) {
      const followsSpace = passage.text.length === this.step.kept && prompt.endsWith(" ");
      let token = followsSpace ? record.token.replace(/^ +/, "") : record.token;
      if (/["'“”‘’]/.test(token)) {
        const before = prompt.slice(-1000) + passage.text.slice(this.step.kept).slice(-1000);
        token = convertQuotes(token, before, this.#rules.quoteStyle);
      }
      appendToken(passage, { ...record, token }, mix);
    }
    this.#generatedText = passage.text;
    if (this.#needsTrailingSpace && passage.text.slice(-1).trim()) {
      appendToken(passage, { token: " ", logprob: null }, this.mix);
    }
    return passage;
  }

  #flush() {
    // A step with children, which another tab has added, is immutable.
    const hasChildren = this.index !== null && this.#tree.children[this.index].length > 0;
    if (hasChildren && !this.finish) return this.stop();
    if (hasChildren) this.#buffer = [];
    const passage = this.#drainBuffer();
    if (this.index === null && passage.text) {
      this.index = this.#tree.addStep(Object.assign(this.step, passage));
      if (this.#isCheckedOut) this.#tree.checkout(this.index);
    } else if (this.index !== null && passage.text !== this.step.text) {
      this.#tree.extendStep(this.index, passage.text);
    }
    this.#onChange();
  }
}

/**
 * Return whether the page ends `request` after its last word. Otherwise the server finds its end.
 * @param {Request} request
 */
export function mustFinishWord({ n, finish_sentence, suffix }) {
  return n > 0 && !finish_sentence && !suffix;
}
