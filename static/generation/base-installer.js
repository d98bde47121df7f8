// Starts, cancels and polls the server's installation of a base or of the larger voices.

import { Signal } from "../signal.js";

/**
 * @typedef {object} Progress
 * @property {"unavailable" | "missing" | "downloading" | "loading" | "ready" | "failed"} state
 * @property {number} received_bytes
 * @property {number} total_bytes
 * @property {number | null} packed_fraction
 * @property {string | null} error
 *
 * @typedef {object} BaseMetadata
 * @property {string} base Its id in requests.
 * @property {string} name
 * @property {string} description
 * @property {boolean} recommended
 * @property {boolean} has_chat_template
 * @property {number} memory_bytes
 * @property {boolean} fits_memory
 * @property {number | null} tokens_per_second
 *
 * @typedef {Progress & BaseMetadata} BaseStatus
 * @typedef {Progress & {base: string, voices: string[], bases: BaseStatus[]}} Status
 */

const POLL_INTERVAL = 500;
/** In tokens a second. A base below this needs no pace to be read and steered as it writes. */
const MAX_READING_RATE = 20;
/** @type {Status} */
const UNAVAILABLE = {
  state: "unavailable",
  base: "",
  voices: [],
  bases: [],
  received_bytes: 0,
  total_bytes: 0,
  packed_fraction: null,
  error: null,
};

export class BaseInstaller {
  changed = new Signal();
  /** The progress of the larger voices, and the bases. */
  status = UNAVAILABLE;
  /** Why the last start or cancellation failed. */
  requestError = "";

  #connection;
  #ensemble;
  #pollTimer = 0;
  /** Incremented per request, so that a stale reply does not replace a newer one. */
  #requestCount = 0;

  /**
   * @param {import("../api/connection.js").Connection} connection
   * @param {import("./ensemble.js").Ensemble} ensemble
   */
  constructor(connection, ensemble) {
    this.#connection = connection;
    this.#ensemble = ensemble;
    // Another tab may have begun the download, or the server may have restarted.
    ensemble.listed.listen(() => this.#refreshStatus());
  }

  /** The installation that is running. */
  get running() {
    return [...this.status.bases, this.status].find(isInstalling);
  }

  /**
   * Start or resume the installation of `base`, which then becomes the server's default.
   * @param {string} [base] By default, the larger voices alone.
   */
  startInstallation(base) {
    const query = new URLSearchParams(base ? { base } : {});
    return this.#sendCommand("POST", `larger-voices/download?${query}`);
  }

  cancelInstallation() {
    return this.#sendCommand("DELETE", "larger-voices/download");
  }

  /**
   * @param {string} method
   * @param {string} route
   */
  async #sendCommand(method, route) {
    this.requestError = await this.#connection.fetchJson(method, route).then(
      () => "",
      ({ message }) => message,
    );
    this.changed.emit();
    await this.#ensemble.refresh();
  }

  async #refreshStatus() {
    const requestNumber = ++this.#requestCount;
    clearTimeout(this.#pollTimer);
    // A lost connection has its own notice, and the models are listed again when it returns.
    const status = this.#ensemble.mayManage
      ? await this.#connection.fetchJson("GET", "larger-voices").catch(() => null)
      : UNAVAILABLE;
    if (!status || requestNumber !== this.#requestCount) return;
    this.status = status;
    if (this.running) this.#pollTimer = setTimeout(() => this.#ensemble.refresh(), POLL_INTERVAL);
    else if (this.#hasUnlistedModel()) this.#ensemble.refresh();
    const slowBases = this.status.bases.filter(
      ({ tokens_per_second }) => (tokens_per_second ?? Infinity) < MAX_READING_RATE,
    );
    this.#ensemble.setSlowBases(slowBases.map(({ name }) => name));
    this.changed.emit();
  }

  /** Return whether an installation ended after the last listing of the models. */
  #hasUnlistedModel() {
    const { state, voices, bases } = this.status;
    const readyNames = bases.filter((base) => base.state === "ready").map(({ name }) => name);
    return [...readyNames, ...(state === "ready" ? voices : [])].some(
      (name) => !this.#ensemble.models.some((model) => model.name === name),
    );
  }
}

/** @param {Progress} progress */
export function isInstalling({ state }) {
  return state === "downloading" || state === "loading";
}
