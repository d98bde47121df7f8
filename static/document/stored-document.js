// A tree in memory with its two replicas: the working copy in the browser, and the files on disk.

import { BrowserReplica } from "./browser-replica.js";
import { deleteWorkingCopy } from "./database.js";
import { DiskReplica } from "./disk-replica.js";
import { DocumentTree } from "./document-tree.js";
import { createTaskQueue } from "./task-queue.js";

/** @import {DocumentsClient, RequestError} from "../api/documents-client.js" */

export class StoredDocument {
  tree = new DocumentTree();
  /** The time of the last edit, in ms since the epoch. */
  updated = 0;
  /** Whether it was deleted elsewhere. An edit stores it again. */
  isDeleted = false;
  /** The error of the last save to the browser, if that failed. @type {Error | null} */
  browserError = null;
  /** The error of the last sync with the disk, if that failed. @type {RequestError | null} */
  diskError = null;
  /** The key of its journal entry, until it is saved. @type {string | undefined} */
  journalKey;

  /** The tree's `changeCount` when each replica last held all of it, or -1. */
  #savedCounts = { browser: -1, disk: -1 };
  // A queue for each replica, so that an unresponsive server cannot delay a save to the browser.
  #enqueueBrowserTask = createTaskQueue();
  #enqueueDiskTask = createTaskQueue();
  #client;

  /**
   * @param {string} id
   * @param {DocumentsClient} client
   */
  constructor(id, client) {
    this.id = id;
    this.#client = client;
    this.browser = new BrowserReplica(id);
    this.disk = new DiskReplica(id, client);
  }

  get isInBrowser() {
    return this.#savedCounts.browser === this.tree.changeCount;
  }

  get isOnDisk() {
    return this.#savedCounts.disk === this.tree.changeCount;
  }

  /** Whether a replica has held it. */
  get isStored() {
    return this.browser.revision > 0 || this.disk.etag !== "";
  }

  /**
   * Whether the disk decides if it was deleted, since the browser may only have cleared its
   * storage. A journal entry proves that it has not.
   */
  get #isDiskAuthoritative() {
    return this.#client.hasToken && !this.journalKey;
  }

  /** Load the working copy, and return whether there is one. */
  async loadFromBrowser() {
    const stored = await this.browser.loadTree();
    if (!stored) return false;
    [this.tree, this.updated] = [stored.tree, stored.header.updated];
    this.#savedCounts = { browser: 0, disk: stored.header.syncedTo ? 0 : -1 };
    return true;
  }

  async loadFromDisk() {
    ({ tree: this.tree, updated: this.updated } = await this.disk.loadTree());
    this.#savedCounts.disk = 0;
  }

  /**
   * Save to the browser, or set `browserError`. Return whether the working copy changed.
   * @param {string} [directory] The server's documents directory, if it is known.
   */
  saveToBrowser(directory) {
    const getMetadata = () => ({
      updated: this.updated,
      syncedTo: this.isOnDisk ? directory : undefined,
    });
    return this.#enqueueBrowserTask(async () => {
      if (this.isDeleted) return false;
      try {
        if (this.#isDiskAuthoritative || (await this.#pullFromBrowser())) {
          const hasChanged = await this.browser.saveTree(this.tree, getMetadata);
          if (this.browser.isCurrent(this.tree)) this.#savedCounts.browser = this.tree.changeCount;
          this.browserError = null;
          return hasChanged;
        }
      } catch (error) {
        this.browserError = /** @type {Error} */ (error);
      }
      return false;
    });
  }

  /** Merge what other tabs have saved. */
  refreshFromBrowser() {
    // If the working copy is unreadable, the next save fails and reports it.
    return this.#enqueueBrowserTask(() => this.#pullFromBrowser().catch(() => false));
  }

  /** Merge the disk's changes and upload the tree's, or set `diskError`. */
  syncWithDisk() {
    return this.#enqueueDiskTask(async () => {
      const shouldRestore = () => !this.isOnDisk && !this.isDeleted;
      try {
        const changeCount = await this.disk.syncTree(this.tree, this.updated, shouldRestore);
        this.isDeleted = changeCount === null;
        this.#savedCounts.disk = changeCount ?? -1;
        this.diskError = null;
      } catch (error) {
        this.diskError = /** @type {RequestError} */ (error);
        // An outage leaves a file intact, unless it was already known to be missing.
        const isMissing = !this.disk.etag && !this.disk.isStale;
        if (isMissing || this.diskError.code !== "disconnected") this.#savedCounts.disk = -1;
      }
      if (this.isDeleted) await this.deleteFromBrowser().catch(() => {});
    });
  }

  /**
   * Record in the working copy that it is on disk, if so. Return whether that is new.
   * @param {string} directory
   */
  markSynced(directory) {
    return this.#enqueueBrowserTask(
      async () => this.isOnDisk && (await this.browser.markSynced(directory).catch(() => false)),
    );
  }

  deleteFromBrowser() {
    return this.#enqueueBrowserTask(() => deleteWorkingCopy(this.id));
  }

  /** Merge the working copy. Return false if another tab has deleted the only replica. */
  async #pullFromBrowser() {
    const wasStored = this.browser.revision > 0;
    const header = await this.browser.pullChanges(this.tree);
    if (!header) {
      if (!wasStored) return true;
      this.#savedCounts.browser = -1;
      if (this.#isDiskAuthoritative) this.disk.isStale = true;
      else this.isDeleted = true;
      return false;
    }
    [this.isDeleted, this.updated] = [false, Math.max(this.updated, header.updated)];
    if (this.browser.isCurrent(this.tree)) {
      this.#savedCounts.browser = this.tree.changeCount;
      if (header.syncedTo) this.#savedCounts.disk = this.tree.changeCount;
    }
    return true;
  }
}
