// The client of the server's /documents routes. See docs/http.md.

import { requestJson } from "./http.js";

/**
 * @typedef {import("./http.js").RequestError} RequestError
 * @typedef {{id: string, name: string, updated: number, etag: string, markdown: string | null}} DiskSummary
 *
 * @typedef {object} Listing
 * @property {string} directory
 * @property {DiskSummary[]} documents
 * @property {DiskSummary[]} trash
 * @property {{file: string, message: string}[]} unreadable
 */

const REQUEST_TIMEOUT_MS = 60_000;
/** A request with a body of up to 64 KiB may outlive its page. A code unit takes up to 3 bytes. */
const MAX_KEEPALIVE_LENGTH = 16_000;

export class DocumentsClient {
  #token;

  /** @param {import("./owner-token.js").OwnerToken} token */
  constructor(token) {
    this.#token = token;
    this.tokenChanged = token.changed;
  }

  get hasToken() {
    return this.#token.value !== "";
  }

  /**
   * Return null without the token. Discard a token that the server refuses.
   * @returns {Promise<Listing | null>}
   */
  async listDocuments() {
    const { value } = this.#token;
    if (!value) return null;
    const { body } = await this.#sendRequest("GET", "documents").catch((error) => {
      if (error.code === "unauthorized" || error.code === "forbidden")
        this.#token.rejectValue(value);
      throw error;
    });
    return body;
  }

  /**
   * Return whether the server lists document `id`, in the trash or not. A request for a missing
   * document would fail, and the browser would log that as an error.
   * @param {string} id
   */
  async hasDocument(id) {
    const { documents = [], trash = [] } = (await this.listDocuments()) ?? {};
    return [...documents, ...trash].some((summary) => summary.id === id);
  }

  /** @param {string} id */
  async getDocument(id) {
    const { body, headers } = await this.#sendRequest("GET", getRoute(id));
    // A proxy that compresses the reply marks the ETag as weak.
    return { body, etag: headers.get("ETag")?.replace(/^W\//, "") ?? "" };
  }

  /**
   * @param {string} id
   * @param {object} document
   * @returns {Promise<DiskSummary>}
   */
  async createDocument(id, document) {
    return (await this.#sendRequest("PUT", getRoute(id), { "If-None-Match": "*" }, document)).body;
  }

  /**
   * @param {string} id
   * @param {string} etag
   * @param {object} patch
   * @returns {Promise<DiskSummary>}
   */
  async patchDocument(id, etag, patch) {
    return (await this.#sendRequest("PATCH", getRoute(id), { "If-Match": etag }, patch)).body;
  }

  /** @param {string} id */
  deleteDocument(id) {
    return this.#sendRequest("DELETE", getRoute(id));
  }

  /** @param {string} id */
  restoreDocument(id) {
    return this.#sendRequest("POST", `${getRoute(id)}/restore`);
  }

  /** @param {string} id */
  purgeDocument(id) {
    return this.#sendRequest("POST", `${getRoute(id)}/purge`);
  }

  /**
   * @param {string} method
   * @param {string} route
   * @param {Record<string, string>} [headers]
   * @param {object} [value]
   */
  #sendRequest(method, route, headers, value) {
    const body = value && JSON.stringify(value);
    return requestJson(route, this.#token.value, {
      method,
      body,
      headers: { ...headers, ...(body && { "Content-Type": "application/json" }) },
      keepalive: body !== undefined && body.length <= MAX_KEEPALIVE_LENGTH,
      signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS),
    });
  }
}

/** @param {string} id */
function getRoute(id) {
  return `documents/${encodeURIComponent(id)}`;
}
