// The document's part of a request: the prompt, the suffix, the notes and the recall strength.

import { findWordBreak } from "../document/text.js";
import { appendToken, createPassage } from "../document/tokens.js";
import { createPrompt, createSuffix, getInsertionOffset } from "./text-boundaries.js";

/** @import {InsertionPoint} from "./generation.js" */

/**
 * Recall uses the whole prompt, but the networks read only this many trailing tokens. Their
 * context is no longer, and a whole novel would take seconds.
 */
const PROMPT_WINDOW_TOKENS = 4096;
/** The fraction of the server's limit that a prompt may use. Resuming a stream extends it. */
const MAX_PROMPT_FRACTION = 0.9;

export class PromptContext {
  #store;
  #ensemble;

  /**
   * @param {import("../document/document-store.js").DocumentStore} store
   * @param {import("./ensemble.js").Ensemble} ensemble
   */
  constructor(store, ensemble) {
    this.#store = store;
    this.#ensemble = ensemble;
  }

  /** The options for every request that reads the text. */
  get options() {
    const notes = this.#store.tree.notes.trim() || null;
    return { recall: this.#ensemble.values.recall, notes };
  }

  /** The options for a request that has a prompt. */
  get promptOptions() {
    return { ...this.options, prompt_window: PROMPT_WINDOW_TOKENS };
  }

  /** @returns {InsertionPoint} */
  getCursorInsertionPoint() {
    const { head, text, cursor } = this.#store.tree;
    const at = getInsertionOffset(text, cursor);
    const step = { parent: head, at, removed: 0, ...createPassage() };
    // Without a line break, the answer would be joined to the question's last word.
    if (this.#ensemble.isSeq2Seq() && text.charAt(at - 1).trim()) {
      appendToken(step, { token: "\n", logprob: 0 }, this.#ensemble.mix);
    }
    return { step, following: text.slice(at) };
  }

  /**
   * Return the options that describe the text around a generation.
   * @param {InsertionPoint} insertionPoint
   */
  getPromptFields({ step, following }) {
    const before = this.#store.tree.text.slice(0, step.at) + step.text;
    const hasSuffix = !step.text && !this.#ensemble.isSeq2Seq();
    return {
      prompt: createPrompt(this.truncatePrompt(before)),
      // Token healing would remove the alternative that was just chosen.
      heal: !step.text,
      suffix: hasSuffix ? createSuffix(following) : null,
      ...this.promptOptions,
    };
  }

  /**
   * Return the longest suffix of `text` that the server accepts.
   * @param {string} text
   */
  truncatePrompt(text) {
    const maxLength = Math.floor(MAX_PROMPT_FRACTION * this.#ensemble.limits.prompt);
    return text.slice(findWordBreak(text, text.length - maxLength));
  }
}
