// A worker that owns the websocket, and reconnects it. At full speed, thousands of messages arrive
// each second. They would starve rendering on the main thread, so they are posted in batches.
//
// It receives {credential}, to connect with, and strings to send. It posts "open", "lost", "locked"
// (the credential was refused, and it waits for another), or a JSON array of replies.

import { coalesceWithTimer } from "../signal.js";
import { requestJson } from "./http.js";

const SOCKET_URL = new URL("../../predictws", import.meta.url).href.replace(/^http/, "ws");
const BATCH_DELAY_MS = 8;
const MAX_BATCH_SIZE = 50;
const MIN_RETRY_DELAY_MS = 250;
const MAX_RETRY_DELAY_MS = 3000;
const PROBE_TIMEOUT_MS = 5000;

/** @type {string[]} */
const replies = [];
const schedulePost = coalesceWithTimer(BATCH_DELAY_MS, postReplies);
let retryDelay = MIN_RETRY_DELAY_MS;
/** @type {WebSocket | null} */
let currentSocket = null;

onmessage = ({ data }) => {
  if (typeof data !== "string") openSocket(data.credential);
  else if (currentSocket?.readyState === WebSocket.OPEN) currentSocket.send(data);
};

function postReplies() {
  if (replies.length) postMessage(`[${replies.splice(0).join()}]`);
}

/**
 * Replace the current socket with one that authenticates with `credential`.
 * @param {string} credential
 */
function openSocket(credential) {
  // A browser cannot set a websocket's headers, and a URL would be logged.
  const bytes = [...new TextEncoder().encode(credential)];
  const hex = bytes.map((byte) => byte.toString(16).padStart(2, "0")).join("");
  const socket = new WebSocket(SOCKET_URL, hex ? ["playground", `key.${hex}`] : []);
  // Closing a socket that is still connecting logs an error, so `onopen` closes that one.
  if (currentSocket?.readyState === WebSocket.OPEN) currentSocket.close();
  currentSocket = socket;
  let hasOpened = false;
  socket.onopen = () => {
    if (socket !== currentSocket) return socket.close();
    hasOpened = true;
    retryDelay = MIN_RETRY_DELAY_MS;
    postMessage("open");
  };
  socket.onmessage = ({ data }) => {
    // At a high rate the timer is queued behind every message, and would post them all at once.
    if (replies.push(data) >= MAX_BATCH_SIZE) postReplies();
    else schedulePost();
  };
  socket.onclose = async () => {
    postReplies();
    const isLocked = !hasOpened && (await isCredentialRefused(credential));
    if (socket !== currentSocket) return;
    postMessage(isLocked ? "locked" : "lost");
    if (isLocked) return;
    setTimeout(() => socket === currentSocket && openSocket(credential), retryDelay);
    retryDelay = Math.min(retryDelay * 2, MAX_RETRY_DELAY_MS);
  };
}

/**
 * Probe over HTTP, since a browser does not report the status of a failed handshake.
 * @param {string} credential
 */
function isCredentialRefused(credential) {
  return requestJson("models", credential, { signal: AbortSignal.timeout(PROBE_TIMEOUT_MS) }).then(
    () => false,
    (error) => error.code === "unauthorized",
  );
}
