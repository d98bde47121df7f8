// Exports every document to one file, and merges such a file into the library.

import { DocumentTree, TITLE_SEPARATOR } from "./document-tree.js";
import { advanceClock, combineVersions, isLaterClock } from "./merge.js";
import { createRandomId } from "./random-id.js";
import { serializeLibrary } from "./serialization.js";
import { StoredDocument } from "./stored-document.js";

/**
 * @import {Contents} from "./contents.js"
 * @import {DocumentStore} from "./document-store.js"
 * @import {LibraryEntry} from "./serialization.js"
 *
 * @typedef {object} ImportResult
 * @property {string} name
 * @property {"added" | "changed" | "unchanged" | "failed"} outcome
 * @property {string[]} details
 */

/**
 * Return the library file's JSON, its document count, and the names of unreadable documents.
 * @param {DocumentStore} store
 */
export async function exportLibrary(store) {
  /** @type {LibraryEntry[]} */
  const entries = [];
  const unreadableNames = [];
  await store.refreshListing();
  for (const { id, name, updated } of await store.listDocuments()) {
    const stored = await store.loadDocument(id).catch(() => null);
    if (stored) entries.push({ id, updated, contents: stored.tree });
    else unreadableNames.push(name);
  }
  const json = JSON.stringify(serializeLibrary(entries));
  return { json, documentCount: entries.length, unreadableNames };
}

/**
 * Add the documents that `store` lacks, and merge the others by id.
 * @param {DocumentStore} store
 * @param {LibraryEntry[]} entries
 */
export async function importLibrary(store, entries) {
  /** @type {ImportResult[]} */
  const results = [];
  for (const entry of entries) {
    const result = await importEntry(store, entry).catch((error) => {
      const { name } = new DocumentTree(entry.contents);
      return /** @type {ImportResult} */ ({ name, outcome: "failed", details: [error.message] });
    });
    results.push(result);
  }
  return results;
}

/**
 * Merge an imported version into `tree`. Return whether it changed, and a sentence for each
 * difference. The notes gain every imported line, so that a backup restores erased ones.
 * @param {DocumentTree} tree
 * @param {Contents} imported
 */
export function mergeImport(tree, imported) {
  const { title, titleClock, notes, notesClock, text } = tree;
  const stepCount = tree.steps.length;
  const mergedNotes = combineImported(
    { text: notes, clock: notesClock },
    { text: imported.notes, clock: imported.notesClock },
    "\n",
  );
  // An empty title is restored.
  const isTitleOrdered =
    title !== "" &&
    (isLaterClock(titleClock, imported.titleClock) ||
      isLaterClock(imported.titleClock, titleClock));
  const importedTitle = { text: imported.title, clock: imported.titleClock };
  const mergedTitle = isTitleOrdered
    ? importedTitle
    : combineImported({ text: title, clock: titleClock }, importedTitle, TITLE_SEPARATOR);
  tree.mergeContents({
    ...imported,
    ...{ title: mergedTitle.text, titleClock: mergedTitle.clock },
    ...{ notes: mergedNotes.text, notesClock: mergedNotes.clock },
  });

  const addedCount = tree.steps.length - stepCount;
  const details = [];
  if (addedCount) details.push(`Its tree gained ${addedCount} step${addedCount > 1 ? "s" : ""}.`);
  if (tree.text !== text) details.push("It now shows the file's later text.");
  if (tree.notes !== notes) details.push("Its notes gained the file's lines.");
  if (tree.title !== title)
    details.push(title ? `Its title was “${title}”.` : "It gained a title.");
  const hasChanged = details.length > 0;
  if (tree.notes === notes && notes !== imported.notes) details.push("Its fuller notes were kept.");
  if (!tree.title.includes(imported.title)) {
    details.push(`Its title was kept; the file's earlier one is “${imported.title}”.`);
  }
  return { hasChanged, details };
}

/**
 * Combine two versions as a new edit, which supersedes every replica of either.
 * @type {typeof combineVersions}
 */
function combineImported(ours, theirs, separator) {
  const { text, clock } = combineVersions(ours, theirs, separator);
  return { text, clock: ours.text === theirs.text ? clock : advanceClock(clock, createRandomId()) };
}

/**
 * @param {DocumentStore} store
 * @param {LibraryEntry} entry
 * @returns {Promise<ImportResult>}
 */
async function importEntry(store, { id, updated, contents }) {
  const existing = await store.loadDocument(id);
  const stored = existing ?? new StoredDocument(id, store.client);
  const merge = existing && mergeImport(existing.tree, contents);
  if (!existing) stored.tree = new DocumentTree(contents);
  stored.updated = Math.max(stored.updated, updated);
  store.synchronizer.scheduleSave(stored);
  await store.synchronizer.saveAll();
  const error = stored.isOnDisk || stored.isInBrowser ? null : stored.browserError;
  if (error) throw new Error(`It could not be saved. ${error.message}`);
  const outcome = !merge ? "added" : merge.hasChanged ? "changed" : "unchanged";
  return { name: stored.tree.name, outcome, details: merge?.details ?? [] };
}
