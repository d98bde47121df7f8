// The texts that describe a base's cost and the progress of its installation.

/** @import {BaseStatus, Progress} from "./base-installer.js" */

const WORDS_PER_TOKEN = 0.75;

/** @param {number} byteCount */
export function formatBytes(byteCount) {
  if (byteCount >= 999.5e6) return `${(byteCount / 1e9).toFixed(1)} GB`;
  return `${Math.round(byteCount / 1e6)} MB`;
}

/** @param {Progress} progress */
export function isPartial({ received_bytes, total_bytes }) {
  return received_bytes > 0 && received_bytes < total_bytes;
}

/** @param {Progress & Partial<BaseStatus>} status */
export function formatCosts(status) {
  const { received_bytes, total_bytes, memory_bytes, tokens_per_second } = status;
  const wordRate = Number(((tokens_per_second ?? 0) * WORDS_PER_TOKEN).toPrecision(2));
  const remainingBytes = total_bytes - received_bytes;
  return [
    remainingBytes > 0 ? `${formatBytes(remainingBytes)} to download` : "On this machine",
    memory_bytes && `${formatBytes(memory_bytes)} of memory`,
    wordRate && `about ${wordRate < 2 ? wordRate.toFixed(1) : Math.round(wordRate)} words a second`,
  ]
    .filter(Boolean)
    .join(" · ");
}

/**
 * Return the progress bar's label, and its value, which is null while that is unknown.
 * @param {Progress} progress
 */
export function describeProgress({ state, received_bytes, total_bytes, packed_fraction }) {
  if (state === "loading") {
    const percent = packed_fraction === null ? "…" : `: ${Math.round(100 * packed_fraction)}%`;
    return { label: `Preparing it for this machine${percent}`, fraction: packed_fraction };
  }
  const amount = `${formatBytes(received_bytes)} of ${formatBytes(total_bytes)}`;
  const label = state === "downloading" ? `Downloading: ${amount}` : `Stopped at ${amount}`;
  return { label, fraction: received_bytes / (total_bytes || 1) };
}
