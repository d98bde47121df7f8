// Schedules saves to the browser and the disk, and merges changes from other tabs and the disk.

import { Signal, coalesceWithTimer } from "../signal.js";
import { listHeaders } from "./database.js";
import { DocumentTree } from "./document-tree.js";
import {
  isJournalKey,
  listJournalKeys,
  readJournalEntry,
  removeJournalEntry,
  writeJournalEntry,
} from "./journal.js";
import { StoredDocument } from "./stored-document.js";

/** @import {DocumentsClient, Listing} from "../api/documents-client.js" */

const BROWSER_SAVE_DELAY_MS = 300;
/** Longer, since the server rewrites both files whole. */
const DISK_SAVE_DELAY_MS = 500;
/** The interval of retries, and of checks for changes on disk. */
const POLL_INTERVAL_MS = 2000;
/** A working copy that was saved more recently is left to the tab that saved it to upload. */
const ABANDONED_AFTER_MS = 5000;

export class Synchronizer {
  /** A save, merge or listing has finished or failed. */
  changed = new Signal();
  /** Documents that a replica lacks changes of. They stay in memory, open or not. */
  pending = /** @type {Set<StoredDocument>} */ (new Set());
  /** The server's last listing. @type {Listing | null} */
  listing = null;

  #client;
  #getOpenDocument;
  /** @type {Promise<void> | null} */
  #runningPoll = null;
  #hasRequestedPersistence = false;
  #channel = new BroadcastChannel("playground-documents");
  #scheduleBrowserSave = coalesceWithTimer(BROWSER_SAVE_DELAY_MS, () => this.saveToBrowser());
  #scheduleDiskSave = coalesceWithTimer(DISK_SAVE_DELAY_MS, () => this.saveToDisk());

  /**
   * @param {DocumentsClient} client
   * @param {() => StoredDocument} getOpenDocument
   */
  constructor(client, getOpenDocument) {
    this.#client = client;
    this.#getOpenDocument = getOpenDocument;
  }

  startListening() {
    this.#channel.onmessage = () => this.#refreshOpenDocument();
    addEventListener("storage", ({ key, newValue }) => {
      if (newValue && isJournalKey(key)) this.saveAll();
    });
    // The user may be switching to another tab or an editor, which should have the latest text.
    addEventListener("blur", () => this.saveAll());
    addEventListener("focus", () => this.pollDisk());
    document.addEventListener("visibilitychange", async () => {
      await this.saveAll();
      await this.#refreshOpenDocument();
    });
    addEventListener("pagehide", () => this.#writeJournal());
    addEventListener("beforeunload", (event) => this.#writeJournal() || event.preventDefault());
    setInterval(() => {
      if ([...this.pending].some(({ browserError }) => browserError)) this.saveToBrowser();
      if (this.pending.size || !document.hidden) this.pollDisk();
    }, POLL_INTERVAL_MS);
    this.pollDisk(0);
  }

  /** @param {StoredDocument} stored */
  scheduleSave(stored) {
    this.pending.add(stored);
    this.#scheduleBrowserSave();
    this.#scheduleDiskSave();
  }

  async saveAll() {
    await Promise.all([this.saveToBrowser(), this.saveToDisk()]);
  }

  /** Save the pending documents, and those that closed tabs left in the journal. */
  async saveToBrowser() {
    this.#loadJournal();
    for (const stored of [...this.pending]) await this.#saveToBrowser(stored);
  }

  async saveToDisk() {
    for (const stored of [...this.pending]) {
      // A journal entry goes to the browser first, which detects that it has been deleted.
      const isWaiting = stored.journalKey && !stored.browserError;
      if (!stored.isOnDisk && !stored.isDeleted && !isWaiting) await this.syncDocument(stored);
    }
  }

  /**
   * Sync `stored` with the disk, and then its working copy with the result.
   * @param {StoredDocument} stored
   */
  async syncDocument(stored) {
    if (!this.#client.hasToken) return;
    await stored.syncWithDisk();
    this.changed.emit();
    if (!stored.isInBrowser) this.#saveToBrowser(stored);
    else await this.#releaseIfSaved(stored);
  }

  /** Fetch the listing. Return whether that succeeded. */
  async refreshListing() {
    const listing = await this.#client.listDocuments().catch(() => null);
    this.listing = this.#client.hasToken ? (listing ?? this.listing) : null;
    return listing !== null;
  }

  /**
   * Merge the disk's changes into the open document, and upload the working copies that the disk
   * lacks and that have not been saved for `minAgeMs`.
   */
  pollDisk(minAgeMs = ABANDONED_AFTER_MS) {
    if (!this.#client.hasToken) return Promise.resolve();
    this.#runningPoll ??= this.#runPoll(minAgeMs).finally(() => {
      this.#runningPoll = null;
      this.changed.emit();
    });
    return this.#runningPoll;
  }

  /**
   * Stop saving `stored`.
   * @param {StoredDocument} stored
   */
  releaseDocument(stored) {
    this.pending.delete(stored);
    removeJournalEntry(stored);
  }

  notifyOtherTabs() {
    this.#channel.postMessage(null);
  }

  /** @param {number} minAgeMs */
  async #runPoll(minAgeMs) {
    const open = this.#getOpenDocument();
    const etagBefore = open.disk.etag;
    if (!(await this.refreshListing()) || !this.listing) return this.saveToDisk();
    const { directory, documents } = this.listing;
    const etags = new Map(documents.map(({ id, etag }) => [id, etag]));
    // After a save that overlapped the listing, the next poll decides.
    if (open.disk.etag === etagBefore && (open.isDeleted ? etags.has(open.id) : open.isStored)) {
      open.disk.isStale ||= etags.get(open.id) !== etagBefore && etagBefore !== "";
      if (open.disk.isStale || !open.isOnDisk) await this.syncDocument(open);
    }
    const loadedIds = new Set([open, ...this.pending].map(({ id }) => id));
    for (const { id, revision, syncedTo } of await listHeaders().catch(() => [])) {
      const isUnsynced = syncedTo
        ? syncedTo === directory && !etags.has(id)
        : Math.abs(Date.now() - revision) >= minAgeMs;
      if (!isUnsynced || loadedIds.has(id)) continue;
      const stored = new StoredDocument(id, this.#client);
      if (!(await stored.loadFromBrowser().catch(() => false))) continue;
      this.pending.add(stored);
      if (stored.isOnDisk) await this.syncDocument(stored);
    }
    await this.saveToDisk();
  }

  /** @param {StoredDocument} stored */
  async #saveToBrowser(stored) {
    if (await stored.saveToBrowser(this.listing?.directory)) {
      this.notifyOtherTabs();
      // Unless asked not to, a browser may evict the working copies when its disk fills.
      if (!this.#hasRequestedPersistence) navigator.storage?.persist().catch(() => {});
      this.#hasRequestedPersistence = true;
      const open = this.#getOpenDocument();
      if (stored !== open && stored.id === open.id) this.#refreshOpenDocument();
    }
    await this.#releaseIfSaved(stored);
  }

  /** @param {StoredDocument} stored */
  async #releaseIfSaved(stored) {
    if (this.listing && (await stored.markSynced(this.listing.directory))) this.notifyOtherTabs();
    const isSaved = this.#client.hasToken
      ? stored.isOnDisk && (stored.isInBrowser || stored.browserError)
      : stored.isInBrowser;
    if (isSaved || stored.isDeleted) this.releaseDocument(stored);
    else if (stored.isInBrowser) removeJournalEntry(stored);
    this.changed.emit();
  }

  async #refreshOpenDocument() {
    if (document.hidden) return;
    const open = this.#getOpenDocument();
    await open.refreshFromBrowser();
    this.changed.emit();
    if (open.disk.isStale && open.disk.etag) await this.syncDocument(open);
  }

  #loadJournal() {
    const loadedKeys = new Set([...this.pending].map(({ journalKey }) => journalKey));
    for (const key of listJournalKeys()) {
      const entry = !loadedKeys.has(key) && readJournalEntry(key);
      if (!entry) continue;
      const stored = new StoredDocument(entry.id, this.#client);
      [stored.tree, stored.updated] = [new DocumentTree(entry.contents), Date.now()];
      [stored.browser.revision, stored.journalKey] = [entry.revision, key];
      this.scheduleSave(stored);
    }
  }

  /** Write every unsaved document to the journal, and return whether all of them fit. */
  #writeJournal() {
    const unsaved = [...this.pending].filter((stored) => !stored.isInBrowser && !stored.isOnDisk);
    return unsaved.map(writeJournalEntry).every(Boolean);
  }
}
