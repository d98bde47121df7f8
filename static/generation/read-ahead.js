// Has the server read the text into its cache before Write needs it. A base reads slowly.

import { Signal, debounce } from "../signal.js";
import { getMixOptions } from "./voices.js";

/** @typedef {{prompt: string} & Record<string, unknown>} PrefillRequest */

const TYPING_PAUSE = 500;
/** The first part is short, so that a long read soon shows its progress. */
const FIRST_PART_TOKENS = 32;
const PART_TOKENS = 128;
/** An edit within this many characters of the prompt's end leaves a running part useful. */
const EDITABLE_LENGTH = 200;

export class ReadAhead {
  changed = new Signal();
  /** The fraction that is read, or null unless a long read is running. @type {number | null} */
  progress = null;

  #connection;
  /** @type {PrefillRequest | null} */
  #request = null;
  #abortController = new AbortController();
  /** @type {Promise<void> | null} */
  #completion = null;

  /** @param {Pick<import("../api/connection.js").Connection, "fetchReply">} connection */
  constructor(connection) {
    this.#connection = connection;
  }

  /**
   * Read `request` in place of any earlier one. Resolve when the latest one is read or has failed.
   * @param {PrefillRequest} request
   */
  prefill(request) {
    const running = this.#request;
    const hasSameOptions = running && getOptionsKey(running) === getOptionsKey(request);
    if (!hasSameOptions || running.prompt !== request.prompt) {
      const isUseful =
        this.progress !== null &&
        running?.base === request.base &&
        request.prompt.startsWith(running?.prompt.slice(0, -EDITABLE_LENGTH) ?? "");
      if (!isUseful) this.#abortController.abort();
      this.#request = request;
    }
    return (this.#completion ??= this.#prefillParts());
  }

  cancel() {
    this.#request = null;
    this.#abortController.abort();
  }

  async #prefillParts() {
    let previous = { request: this.#request, prefilled: -1 };
    while (this.#request) {
      const request = this.#request;
      this.#abortController = new AbortController();
      const max_tokens = this.progress === null ? FIRST_PART_TOKENS : PART_TOKENS;
      // The generation that follows reports any error.
      const { prefilled, total } = await this.#connection
        .fetchReply("prefill", { ...request, max_tokens }, this.#abortController.signal)
        .catch(() => ({ prefilled: 0, total: 0 }));
      // A cache that is too small for the prompt stops growing.
      const isStuck = request === previous.request && prefilled <= previous.prefilled;
      const isFinished = prefilled >= total || isStuck;
      if (isFinished && request === this.#request) this.#request = null;
      previous = { request, prefilled };
      this.progress = isFinished || !this.#request ? null : prefilled / total;
      this.changed.emit();
    }
    this.#completion = null;
  }
}

/** @param {PrefillRequest} request */
function getOptionsKey({ prompt: _prompt, ...options }) {
  return JSON.stringify(Object.entries(options).sort());
}

/**
 * Return the part of a Write at the cursor that determines what the server reads.
 * @param {import("../main.js").Services} app
 */
export function createCursorPrefill({ context, direction, ensemble }) {
  return {
    ...context.getPromptFields(context.getCursorInsertionPoint()),
    ...getMixOptions(ensemble.mix),
    direction: direction.getOption(),
  };
}

/**
 * Read ahead at each pause in typing. Moving the cursor reads nothing, since in a book each click
 * would cost minutes of the server's time.
 * @param {import("../main.js").App} app
 */
export function bindReadAhead(app) {
  const { readAhead, store, ensemble, direction, controller, connection } = app;
  const prefillSoon = debounce(TYPING_PAUSE, () => {
    if (!ensemble.base || !store.tree.text) readAhead.cancel();
    else if (!controller.isRunning && !document.hidden) readAhead.prefill(createCursorPrefill(app));
  });
  for (const { changed } of [store, ensemble, direction, connection]) changed.listen(prefillSoon);
  prefillSoon();
}
