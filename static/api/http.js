// HTTP requests to the server's routes.

/** @typedef {Error & {code?: string}} RequestError `code` is the server's, or "disconnected". */

const ROOT_URL = new URL("../../", import.meta.url);
/** The statuses with which a proxy or a starting or stopping server reports an outage. */
const UNAVAILABLE_STATUSES = [502, 503, 504];

/**
 * Send a request with `credential` as its bearer token, and return the reply's JSON and headers.
 * @param {string} route
 * @param {string} credential
 * @param {RequestInit} init
 * @returns {Promise<{body: any, headers: Headers}>}
 */
export async function requestJson(route, credential, init) {
  const { response, blob } = await sendRequest(route, credential, init);
  const body = parseJsonOrNull(await blob.text());
  if (response.ok && body) return { body, headers: response.headers };
  throw createReplyError(response, body);
}

/**
 * Send a request as `requestJson` does, and return the file in its reply.
 * @param {string} route
 * @param {string} credential
 * @param {RequestInit} init
 */
export async function requestBlob(route, credential, init) {
  const { response, blob } = await sendRequest(route, credential, init);
  if (response.ok) return blob;
  throw createReplyError(response, parseJsonOrNull(await blob.text()));
}

/**
 * @param {string} route
 * @param {string} credential
 * @param {RequestInit} init
 */
async function sendRequest(route, credential, init) {
  const headers = new Headers(init.headers);
  // A header value holds one byte per character.
  const bytes = String.fromCharCode(...new TextEncoder().encode(credential));
  if (bytes) headers.set("Authorization", `Bearer ${bytes}`);
  try {
    const response = await fetch(new URL(route, ROOT_URL), { ...init, headers, cache: "no-store" });
    return { response, blob: await response.blob() };
  } catch (cause) {
    const error = new Error("The server cannot be reached.", { cause });
    throw Object.assign(error, { code: "disconnected" });
  }
}

/**
 * @param {Response} response
 * @param {any} body
 */
function createReplyError({ status }, body) {
  const message = body?.error?.message ?? `The server answered with status ${status}.`;
  const code = UNAVAILABLE_STATUSES.includes(status) ? "disconnected" : body?.error?.code;
  return Object.assign(new Error(message), { code, param: body?.error?.param });
}

/** @param {string} text A proxy's error page is not JSON. */
function parseJsonOrNull(text) {
  try {
    return JSON.parse(text);
  } catch {
    return null;
  }
}
