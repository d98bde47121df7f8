// Suggests the rest of a sentence when typing pauses. It enters the tree only if it is accepted.

import { appendToken, createPassage } from "../document/tokens.js";
import { Signal, debounce } from "../signal.js";
import { convertQuotes, detectQuoteStyle } from "./quotes.js";
import { createCursorPrefill } from "./read-ahead.js";
import { createRandomSeed, getSamplingOptions } from "./steering.js";

/**
 * @import {WrittenStep} from "../document/contents.js"
 * @import {TokenRecord} from "../document/tokens.js"
 * @import {GenerationController} from "./generation-controller.js"
 *
 * @typedef {import("../main.js").Services & {controller: GenerationController}} Dependencies
 */

const TYPING_PAUSE = 700;

export class Suggester {
  changed = new Signal();
  /** The offset in the document at which the suggestion begins. */
  offset = 0;

  #app;
  /** The document's text for which the suggestion is valid. */
  #documentText = "";
  /** The tokens that are neither accepted nor typed. @type {TokenRecord[]} */
  #records = [];
  #mix;
  /** The direction that the tokens follow. @type {string | null} */
  #direction = null;
  /** The step that holds the accepted words. @type {WrittenStep | null} */
  #step = null;
  #abortController = new AbortController();
  #isScheduled = false;
  #suggestSoon = debounce(TYPING_PAUSE, () => this.#isScheduled && this.#suggest());

  /** @param {Dependencies} app */
  constructor(app) {
    this.#app = app;
    const { controller, ensemble, direction, settings } = app;
    this.#mix = ensemble.mix;
    controller.changed.listen(() => controller.isRunning && this.dismiss());
    for (const { changed } of [ensemble, settings]) changed.listen(() => this.dismiss());
    direction.changed.listen(() => direction.text.trim() === this.#direction || this.dismiss());
  }

  get text() {
    return this.#records.map(({ token }) => token).join("");
  }

  /**
   * Follow a change of the text or the selection. Typing the suggestion's own letters keeps it.
   * @param {boolean} isEdit Whether the user typed the change.
   */
  handleChange(isEdit) {
    const { text, cursor, selected } = this.#app.store.tree;
    if (text === this.#documentText && cursor === this.offset && !selected) return;
    const typed = this.text.slice(0, Math.max(cursor - this.offset, 0));
    if (isEdit && typed && typed !== this.text && text === this.#insertAtOffset(typed)) {
      this.#takeRecords(typed.length);
      this.changed.emit();
    } else {
      this.dismiss();
      [this.#documentText, this.offset] = [text, cursor];
      if (isEdit) this.#schedule();
    }
  }

  /**
   * Insert the suggestion, or only its next word. Return whether there was one.
   * @param {boolean} isOneWord
   */
  accept(isOneWord) {
    const { store, controller, direction } = this.#app;
    const [{ tree }, at] = [store, this.offset];
    const { length } = (isOneWord && this.text.match(/^\s*\S+/)?.[0]) || this.text;
    if (!length) return false;
    controller.dismiss();
    const isHead = tree.steps[tree.head] === this.#step && !tree.children[tree.head].length;
    const step = (isHead && this.#step) || {
      parent: tree.head,
      at,
      removed: 0,
      ...createPassage(),
    };
    const passage = { text: step.text, tokens: step.tokens };
    const records = this.#takeRecords(length);
    for (const record of records) appendToken(passage, record, this.#mix);
    this.#step = step;
    if (isHead) tree.extendStep(tree.head, passage.text);
    else tree.checkout(tree.addStep(Object.assign(step, passage)));
    if (records.some((record) => (record.direction ?? 1) < 1)) {
      direction.markCompleted(tree.head, this.#direction);
    }
    if (!this.text && this.#abortController.signal.aborted) this.#schedule();
    this.changed.emit();
    return true;
  }

  dismiss() {
    this.#isScheduled = false;
    this.#abortController.abort();
    if (this.#records.splice(0).length) this.changed.emit();
  }

  #schedule() {
    this.#isScheduled = true;
    this.#suggestSoon();
  }

  /** @param {string} inserted */
  #insertAtOffset(inserted) {
    const [text, { offset }] = [this.#documentText, this];
    return text.slice(0, offset) + inserted + text.slice(offset);
  }

  /**
   * Remove and return the first `length` code units, which the document is about to have.
   * @param {number} length
   */
  #takeRecords(length) {
    this.#documentText = this.#insertAtOffset(this.text.slice(0, length));
    this.offset += length;
    /** @type {TokenRecord[]} */
    const taken = [];
    for (let remaining = length; remaining > 0;) {
      const record = this.#records[0];
      taken.push({ ...record, token: record.token.slice(0, remaining) });
      record.token = record.token.slice(remaining);
      remaining -= taken[taken.length - 1].token.length;
      if (!record.token) this.#records.shift();
    }
    return taken;
  }

  /** Return whether the cursor ends a paragraph that is neither blank nor a heading. */
  #isAtParagraphEnd() {
    const { text, cursor, selected } = this.#app.store.tree;
    const paragraph = text.slice(text.lastIndexOf("\n", cursor - 1) + 1, cursor);
    return !selected && (text[cursor] ?? "\n") === "\n" && /^\s*[^#\s]/.test(paragraph);
  }

  async #suggest() {
    const { connection, ensemble, settings, readAhead } = this.#app;
    if (!ensemble.base || !settings.values.suggests || !this.#isAtParagraphEnd()) return;
    const abortController = (this.#abortController = new AbortController());
    const fields = createCursorPrefill(this.#app);
    await readAhead.prefill(fields);
    if (abortController.signal.aborted) return;
    [this.#mix, this.#direction, this.#step] = [ensemble.mix, fields.direction, null];
    const quoteStyle = detectQuoteStyle(this.#documentText);
    const request = {
      ...getSamplingOptions(ensemble.values),
      ...fields,
      suffix: null,
      rate: null,
      n: 1,
      finish_sentence: true,
      stop: ["\n"],
      seed: createRandomSeed(),
      alternatives: 1,
    };
    let isStreaming = true;
    const id = connection.sendRequest("generate", request, (reply) => {
      if (reply.command === "append") {
        const before = this.#documentText.slice(0, this.offset).slice(-1000) + this.text;
        const token = before.endsWith(" ") ? reply.token.replace(/^ +/, "") : reply.token;
        if (token)
          this.#records.push({ ...reply, token: convertQuotes(token, before, quoteStyle) });
        this.changed.emit();
      } else {
        isStreaming = false;
        abortController.abort();
      }
    });
    abortController.signal.onabort = () => {
      connection.removeListener(id);
      if (isStreaming) connection.sendCommand("cancel", { id });
    };
  }
}
