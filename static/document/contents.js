// The data of a document, without the operations on it.

/**
 * @typedef {object} Step A splice of its parent's text.
 * @property {number | null} parent An earlier step's index, or null for the root, step 0.
 * @property {number} at
 * @property {number} removed
 * @property {string} text
 * @property {import("./tokens.js").Tokens} [tokens] Present if models generated `text`.
 * @property {number} [kept] The length of the prefix of `text` that Again keeps.
 * @property {string} [id] Identical in every replica, unlike the index.
 * @property {number} [revision] Incremented whenever the step is modified.
 * @property {boolean} [external] Whether it records an edit of the Markdown file.
 *
 * @typedef {Record<string, number>} VectorClock The time of each writer's last edit of a field.
 *
 * @typedef {object} Contents
 * @property {string} title
 * @property {string} notes
 * @property {number} head
 * @property {Step[]} steps
 * @property {import("./undo-history.js").Stacks} [history]
 * @property {number} movedAt The time of the last edit or checkout, in ms since the epoch.
 * @property {VectorClock} titleClock
 * @property {VectorClock} notesClock
 *
 * @typedef {Step & import("./tokens.js").Passage} WrittenStep
 */

/**
 * Create the contents of a new document that holds `text`.
 * @returns {Contents}
 */
export function createContents(title = "", text = "") {
  /** @type {Step[]} */
  const steps = [{ parent: null, at: 0, removed: 0, text: "" }];
  if (text) steps.push({ parent: 0, at: 0, removed: 0, text });
  const head = steps.length - 1;
  return { title, notes: "", head, steps, movedAt: 0, titleClock: {}, notesClock: {} };
}

/**
 * Return the current time, or `previous` + 1 if the system clock is behind it.
 * @param {number} previous
 */
export function getNextTimestamp(previous) {
  return Math.max(Date.now(), previous + 1);
}
