// The library of documents: which one is open, and listing, creating, opening and deleting them.

import { Signal } from "../signal.js";
import { deleteWorkingCopy, listHeaders } from "./database.js";
import { DocumentTree } from "./document-tree.js";
import { createRandomId } from "./random-id.js";
import { StoredDocument } from "./stored-document.js";
import { Synchronizer } from "./synchronizer.js";

/**
 * @import {DocumentsClient, RequestError} from "../api/documents-client.js"
 * @import {Contents} from "./contents.js"
 *
 * @typedef {object} Summary
 * @property {string} id
 * @property {string} name
 * @property {number} updated
 * @property {boolean} isOnDisk
 * @property {boolean} [isForeign] Whether it is a working copy of another server directory's.
 */

/** How long the UI waits for the server before it continues with the working copies. */
const SERVER_TIMEOUT_MS = 2000;

export class DocumentStore {
  /** The open tree changed, or another was opened. */
  changed = new Signal();
  /** The list of documents or the state of saving changed. */
  statusChanged = new Signal();
  /** Why a blank document is open instead of the requested one, until it is edited. */
  notice = "";

  /** The id in the URL when the page loaded, or "". */
  #requestedId = "";

  /** @param {DocumentsClient} client */
  constructor(client) {
    this.client = client;
    /** The open document. */
    this.current = this.#createStoredDocument();
    /** @type {Synchronizer} */
    this.synchronizer = new Synchronizer(client, () => this.current);
    let wasDeleted = false;
    this.synchronizer.changed.listen(() => {
      if (this.isDeleted && !wasDeleted) this.changed.emit();
      wasDeleted = this.isDeleted;
      this.statusChanged.emit();
    });
  }

  get tree() {
    return this.current.tree;
  }

  get isDeleted() {
    return this.current.isDeleted;
  }

  /** Open the document that the URL names, or else the latest, and start synchronizing. */
  async start() {
    await this.synchronizer.saveToBrowser();
    await this.#openFromUrl();
    this.synchronizer.startListening();
    addEventListener("hashchange", () => {
      if (location.hash !== this.#getHash()) this.#openFromUrl();
    });
    this.client.tokenChanged.listen(() => {
      this.statusChanged.emit();
      this.synchronizer.pollDisk(0);
    });
    // The first listing arrives late if the server is starting, or the token is given later.
    let hasListing = Boolean(this.synchronizer.listing);
    this.synchronizer.changed.listen(() => {
      if (hasListing || !this.synchronizer.listing) return;
      hasListing = true;
      if (this.tree.isBlank) this.#openById(this.#requestedId);
    });
  }

  /**
   * List the documents on disk, in the browser and in memory, latest first.
   * @returns {Promise<Summary[]>}
   */
  async listDocuments() {
    const { listing, pending } = this.synchronizer;
    const summaries = new Map(
      listing?.documents.map(({ id, name, updated }) => [
        id,
        { id, name, updated, isOnDisk: true },
      ]),
    );
    const trashIds = new Set(listing?.trash.map(({ id }) => id));
    // If IndexedDB is unavailable, the failed save has been reported.
    for (const { id, name, updated, syncedTo } of await listHeaders().catch(() => [])) {
      if (syncedTo && (summaries.has(id) || trashIds.has(id))) continue;
      const isForeign = Boolean(syncedTo && listing && syncedTo !== listing.directory);
      const summary = { id, name, updated, isOnDisk: false, isForeign };
      summaries.set(id, summary);
    }
    for (const { id, tree, updated, isOnDisk } of pending) {
      summaries.set(id, { id, name: tree.name, updated, isOnDisk });
    }
    return [...summaries.values()].sort((a, b) => b.updated - a.updated);
  }

  /** Fetch the server's listing, unless it is unresponsive. */
  async refreshListing() {
    await waitAtMost(SERVER_TIMEOUT_MS, this.synchronizer.refreshListing());
  }

  /** @param {Contents} [contents] */
  createDocument(contents) {
    this.#setCurrent(this.#createStoredDocument(contents));
    if (contents) this.#recordEdit(this.current);
  }

  /** @param {string} id */
  async openDocument(id) {
    this.#setCurrent(await this.#loadExisting(id));
  }

  /**
   * Load the merge of a document's replicas, or return null if it has none.
   * @param {string} id
   */
  async loadDocument(id) {
    const loaded = [this.current, ...this.synchronizer.pending].find((stored) => stored.id === id);
    if (loaded && !loaded.isDeleted) return loaded;
    const stored = new StoredDocument(id, this.client);
    const { hasToken } = this.client;
    const hasWorkingCopy = await stored.loadFromBrowser().catch((error) => {
      if (!hasToken) throw error;
      return false; // The disk's replica is used instead.
    });
    if (hasWorkingCopy) {
      await waitAtMost(SERVER_TIMEOUT_MS, this.synchronizer.syncDocument(stored));
      return stored.isDeleted ? null : stored;
    }
    if (!hasToken) return null;
    const isListed = this.synchronizer.listing?.documents.some((summary) => summary.id === id);
    if (!isListed && !(await this.client.hasDocument(id))) return null;
    return stored.loadFromDisk().then(() => stored, ignoreMissing);
  }

  /**
   * Move a document to the trash. Without the token, delete it from the browser.
   * @param {string} id
   */
  async deleteDocument(id) {
    const { synchronizer, client } = this;
    const isOnDisk = (await this.listDocuments()).find((summary) => summary.id === id)?.isOnDisk;
    if (client.hasToken) {
      // The trash must receive the changes that only this browser has.
      const unsynced = isOnDisk ? null : await this.loadDocument(id);
      await unsynced?.syncWithDisk();
      if (unsynced?.diskError) throw unsynced.diskError;
      await client.deleteDocument(id).catch(ignoreMissing);
    }
    for (const stored of [this.current, ...synchronizer.pending]) {
      if (stored.id !== id) continue;
      stored.isDeleted = true;
      synchronizer.releaseDocument(stored);
    }
    if (id === this.current.id) this.createDocument();
    await deleteWorkingCopy(id).catch((error) => client.hasToken || Promise.reject(error));
    synchronizer.notifyOtherTabs();
  }

  /** @param {Contents} [contents] */
  #createStoredDocument(contents) {
    const stored = new StoredDocument(createRandomId(), this.client);
    [stored.tree, stored.disk.isStale] = [new DocumentTree(contents), false];
    return stored;
  }

  #openFromUrl() {
    this.#requestedId = location.hash.slice(1);
    return this.#openById(this.#requestedId);
  }

  /**
   * Open document `id`, or the latest if `id` is "". On failure, open a blank one.
   * @param {string} id
   */
  async #openById(id) {
    const { tree } = this;
    const { editCount } = tree;
    await this.refreshListing();
    id ||= (await this.listDocuments()).find(({ isForeign }) => !isForeign)?.id ?? "";
    let [stored, notice] = [this.#createStoredDocument(), ""];
    try {
      if (id) stored = await this.#loadExisting(id);
    } catch (error) {
      notice = `That document could not be opened. ${/** @type {Error} */ (error).message}`;
    }
    // Switching while the user types would send their keystrokes to another document.
    if (tree === this.tree && tree.editCount === editCount) this.#setCurrent(stored, notice);
  }

  /** @param {string} id */
  async #loadExisting(id) {
    const stored = await this.loadDocument(id);
    if (!stored) throw new Error("It has been deleted, or is not stored here.");
    if (!stored.isInBrowser) this.synchronizer.scheduleSave(stored);
    return stored;
  }

  /** @param {StoredDocument} stored */
  #setCurrent(stored, notice = "") {
    const { tree } = stored;
    [this.current, this.notice] = [stored, notice];
    let { editCount } = tree;
    tree.changed = new Signal();
    tree.changed.listen(() => {
      if (tree.editCount > editCount) this.#recordEdit(stored);
      editCount = tree.editCount;
      if (tree === this.tree) this.changed.emit();
    });
    this.#updateUrl();
    this.changed.emit();
    this.statusChanged.emit();
  }

  /** @param {StoredDocument} stored */
  #recordEdit(stored) {
    const wasPending = this.synchronizer.pending.has(stored);
    [stored.updated, stored.isDeleted] = [Date.now(), false];
    this.synchronizer.scheduleSave(stored);
    if (wasPending || stored !== this.current) return;
    this.notice = "";
    this.#updateUrl();
    this.statusChanged.emit();
  }

  /** A document has a URL only once it has contents to store. */
  #getHash() {
    const { current } = this;
    return current.isStored || this.synchronizer.pending.has(current) ? `#${current.id}` : "";
  }

  #updateUrl() {
    if (location.hash === this.#getHash()) return;
    history.replaceState(null, "", location.pathname + location.search + this.#getHash());
  }
}

/**
 * Rethrow `error`, unless it reports that the server lacks the document.
 * @param {RequestError} error
 */
function ignoreMissing(error) {
  if (error.code === "not_found" || error.code === "deleted") return null;
  throw error;
}

/**
 * @param {number} timeoutMs
 * @param {Promise<unknown>} promise
 */
function waitAtMost(timeoutMs, promise) {
  return Promise.race([promise, new Promise((resolve) => setTimeout(resolve, timeoutMs))]);
}
