// A closing page cannot wait for IndexedDB, so it writes unsaved documents to localStorage, which
// is synchronous. Another tab, or the next visit, saves each entry and then removes it.

import { createRandomId } from "./random-id.js";
import { parseDocument, serializeDocument } from "./serialization.js";

/** @import {StoredDocument} from "./stored-document.js" */

const KEY_PREFIX = "playground-rescue:";

/**
 * Write or replace the entry of `stored`. Return false if localStorage refuses it.
 * @param {StoredDocument} stored
 */
export function writeJournalEntry(stored) {
  if (stored.journalKey && !stored.tree.editCount) return true; // It is a closed tab's entry.
  const claim = { id: stored.id, revision: stored.browser.revision };
  try {
    const entry = JSON.stringify({ ...serializeDocument(stored.tree), claim });
    // Overwriting the old entry first frees its quota, and preserves it if this one is too large.
    if (stored.journalKey) localStorage.setItem(stored.journalKey, entry);
    removeJournalEntry(stored);
    // A new key, since another tab may be saving the old entry, and will then remove its key.
    const key = KEY_PREFIX + createRandomId();
    localStorage.setItem(key, entry);
    stored.journalKey = key;
    return true;
  } catch {
    return false;
  }
}

/** @param {string} key */
export function readJournalEntry(key) {
  try {
    const entry = JSON.parse(localStorage[key]);
    const { id, revision } = /** @type {{id: string, revision: number}} */ (entry.claim);
    return { id, revision, contents: parseDocument(entry) };
  } catch {
    return null; // The entry remains, for the release that wrote it.
  }
}

/** @param {StoredDocument} stored */
export function removeJournalEntry(stored) {
  if (stored.journalKey) localStorage.removeItem(stored.journalKey);
  stored.journalKey = undefined;
}

export function listJournalKeys() {
  try {
    return Object.keys(localStorage).filter(isJournalKey);
  } catch {
    return []; // The browser denies access to storage.
  }
}

/** @param {string | null} key */
export function isJournalKey(key) {
  return Boolean(key?.startsWith(KEY_PREFIX));
}
