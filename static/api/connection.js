// The connection to the server: sends websocket requests, and routes each reply to its listener.

import { Signal } from "../signal.js";
import { loadApiKey, saveApiKey, watchApiKey } from "./api-key.js";
import { requestBlob, requestJson } from "./http.js";

/** @typedef {(reply: any) => void} Listener */

/** The interval of liveness checks while a reply is outstanding. */
const CHECK_INTERVAL_MS = 2000;
/** The server is pinged after one silent interval, and is stalled after this many. */
const MAX_SILENT_CHECKS = 3;

export class Connection {
  changed = new Signal();
  /** `isStalled` changed. */
  stalled = new Signal();
  /** @type {"connecting" | "open" | "lost" | "locked"} */
  state = "connecting";
  /** Whether the socket is open, but the server has stopped answering. */
  isStalled = false;

  /** @type {Map<number, Listener>} */
  #listeners = new Map();
  #lastId = 0;
  #silentCheckCount = 0;
  #apiKey = loadApiKey();
  #token;
  #worker = new Worker(new URL("socket-worker.js", import.meta.url), { type: "module" });

  /** @param {import("./owner-token.js").OwnerToken} token */
  constructor(token) {
    this.#token = token;
    this.#worker.onmessage = ({ data }) => this.#handleMessage(data);
    this.#reconnect();
    token.changed.listen(() => this.#reconnect());
    watchApiKey((apiKey) => this.setApiKey(apiKey));
    setInterval(() => this.#checkLiveness(), CHECK_INTERVAL_MS);
  }

  get hasApiKey() {
    return this.#apiKey !== "";
  }

  /** The server accepts the owner's token wherever it requires the API key. */
  get #credential() {
    return this.#token.value || this.#apiKey;
  }

  /**
   * Reconnect with `apiKey`, if the previous key was refused.
   * @param {string} apiKey
   */
  setApiKey(apiKey) {
    if (this.state !== "locked") return;
    this.#apiKey = apiKey;
    this.#reconnect();
  }

  /**
   * Send a request, and pass its replies to `listener` until `removeListener`. A lost connection
   * produces an `error` and an `end` reply, as a failure on the server does.
   * @param {string} command
   * @param {object} fields
   * @param {Listener} listener
   */
  sendRequest(command, fields, listener) {
    const id = ++this.#lastId;
    this.#listeners.set(id, listener);
    if (this.state === "open") this.sendCommand(command, { ...fields, id });
    else queueMicrotask(() => this.#failRequest(id));
    return id;
  }

  /**
   * Send a request, and resolve to its first reply.
   * @param {string} command
   * @param {object} fields
   * @param {AbortSignal} [signal] Cancels the request, which then rejects.
   * @returns {Promise<any>}
   */
  fetchReply(command, fields = {}, signal) {
    return new Promise((resolve, reject) => {
      const id = this.sendRequest(command, fields, (reply) => {
        this.removeListener(id);
        if (reply.command === "error") reject(Object.assign(new Error(reply.message), reply));
        else resolve(reply);
      });
      const cancelRequest = () => this.#listeners.has(id) && this.sendCommand("cancel", { id });
      signal?.addEventListener("abort", cancelRequest);
    });
  }

  /**
   * Call an HTTP route that the websocket has no command for, and resolve to its reply.
   * @param {string} method
   * @param {string} route
   * @param {FormData} [body]
   * @returns {Promise<any>}
   */
  async fetchJson(method, route, body) {
    const reply = await requestJson(route, this.#credential, { method, body }).catch((cause) => {
      throw new Error(translateError({ message: cause.message, param: cause.param }).message, {
        cause,
      });
    });
    return reply.body;
  }

  /**
   * Post the JSON text `body` to `route`, and resolve to the file in the reply.
   * @param {string} route
   * @param {string} body
   */
  fetchBlob(route, body) {
    return requestBlob(route, this.#credential, { method: "POST", body });
  }

  /** @param {number} id */
  removeListener(id) {
    this.#listeners.delete(id);
  }

  /**
   * @param {string} command
   * @param {object} fields
   */
  sendCommand(command, fields) {
    // The server refuses lone surrogates, which pasted text can contain.
    const message = JSON.stringify({ command, ...fields }, (_, value) =>
      typeof value === "string" ? value.toWellFormed() : value,
    );
    this.#worker.postMessage(message);
  }

  #checkLiveness() {
    if (this.state !== "open" || !this.#listeners.size) return;
    // The first check may run just after a reply, so silent intervals count from the second.
    const intervalCount = this.#silentCheckCount++;
    // A long job sends nothing either, but a responsive server answers `models` during it.
    if (intervalCount === 1) this.fetchReply("models").catch(() => {});
    if (intervalCount === MAX_SILENT_CHECKS) this.#setStalled(true);
  }

  /** @param {boolean} isStalled */
  #setStalled(isStalled) {
    if (this.isStalled === isStalled) return;
    this.isStalled = isStalled;
    this.stalled.emit();
  }

  #reconnect() {
    this.#worker.postMessage({ credential: this.#credential });
    this.#setState("connecting");
  }

  /** @param {string} message */
  #handleMessage(message) {
    this.#silentCheckCount = 0;
    this.#setStalled(false);
    if (message === "locked" && this.#token.value) {
      this.#token.rejectValue(this.#token.value);
    } else if (message === "open" || message === "lost" || message === "locked") {
      this.#setState(message);
    } else {
      for (const reply of JSON.parse(message)) {
        this.#listeners.get(reply.id)?.(reply.command === "error" ? translateError(reply) : reply);
      }
    }
  }

  /** @param {Connection["state"]} state */
  #setState(state) {
    this.state = state;
    this.#token.isShareable = state === "open";
    if (state !== "open") for (const id of [...this.#listeners.keys()]) this.#failRequest(id);
    else if (this.hasApiKey && !this.#token.value) saveApiKey(this.#apiKey);
    this.changed.emit();
  }

  /** @param {number} id */
  #failRequest(id) {
    const message = "The connection to the server dropped before this was finished.";
    this.#listeners.get(id)?.({ command: "error", code: "disconnected", message });
    this.#listeners.get(id)?.({ command: "end", finish: "error" });
    this.removeListener(id);
  }
}

/**
 * Reword `error` in the page's terms (token for piece, _ for ▁), and add the invalid `option`.
 * @param {{message: string, param?: string | null}} error
 */
function translateError(error) {
  const option = error.param ?? undefined;
  const problem = error.message.replace(`Bad option ${option}: `, "");
  // Quoted text is the user's input, so its words are not replaced.
  const reworded = problem.replace(/'[^']*'|\bpiece/g, (match) =>
    match === "piece" ? "token" : match.replaceAll("▁", "_"),
  );
  const message = problem !== error.message ? `Check the ${option} option: ${reworded}` : reworded;
  return {
    ...error,
    option,
    message: message.replace(/^Check the (text|name) option: it/, "The $1"),
  };
}
