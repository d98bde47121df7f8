// Match my text: fits the mixture weights that give a text the highest likelihood.

import { findWordBreak } from "../document/text.js";

/** The maximum number of characters in a fit, which is ample for a few weights. */
export const MAX_FIT_LENGTH = 20_000;
/** The maximum number of models that the server accepts in one blend. */
const MAX_BLEND_SIZE = 16;

/**
 * Fit the end of `fullText`. Above `MAX_BLEND_SIZE` models, each round refits the best so far
 * with the next batch.
 * @param {import("../api/connection.js").Connection} connection
 * @param {string[]} names Models that share a vocabulary.
 * @param {string} fullText
 * @param {object} options The notes and recall.
 * @param {AbortSignal} signal
 */
export async function fitMixture(connection, names, fullText, options, signal) {
  const text = fullText.slice(findWordBreak(fullText, fullText.length - MAX_FIT_LENGTH));
  const remaining = [...names];
  /** @type {{models: [number, string][], bits_per_byte: number}} */
  let fitted = { models: [], bits_per_byte: 0 };
  while (remaining.length) {
    const ranked = fitted.models.toSorted(([a], [b]) => b - a).map(([, name]) => name);
    const best = ranked.slice(0, Math.max(MAX_BLEND_SIZE - remaining.length, MAX_BLEND_SIZE / 2));
    const models = [...best, ...remaining.splice(0, MAX_BLEND_SIZE - best.length)];
    fitted = await connection.fetchReply("fit", { ...options, models, text }, signal);
    signal.throwIfAborted();
  }
  return fitted;
}
