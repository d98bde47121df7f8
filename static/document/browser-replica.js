// One document's working copy in IndexedDB. Tabs need no lock: a save merges the stored revision
// and writes in one transaction, so it cannot overwrite a step that it has not read.

import { getNextTimestamp } from "./contents.js";
import { awaitRequest, awaitTransaction, beginTransaction, getStepRange } from "./database.js";
import { DocumentTree } from "./document-tree.js";
import { ReplicaState } from "./replica-state.js";
import { parseDocument } from "./serialization.js";

/** @import {Header, Stores} from "./database.js" */

/** A large save yields to the event loop after this many steps, so that it blocks no frame. */
const STEP_BATCH_SIZE = 100;

export class BrowserReplica {
  /** The revision that was last read or written, or 0. */
  revision = 0;
  /** Null until the stored steps have been read. @type {ReplicaState | null} */
  #state = null;
  #id;

  /** @param {string} id */
  constructor(id) {
    this.#id = id;
  }

  /** Return the stored tree and its header, or null if there is no working copy. */
  async loadTree() {
    const stores = await beginTransaction("readonly");
    const header = await this.#readHeader(stores);
    if (!header) return null;
    const contents = await this.#readContents(stores, header);
    const tree = new DocumentTree(contents);
    [this.revision, this.#state] = [header.revision, ReplicaState.fromContents(tree, contents)];
    return { tree, header };
  }

  /**
   * Merge other tabs' saves into `tree`. Return the header, or undefined if there is none.
   * @param {DocumentTree} tree
   */
  async pullChanges(tree) {
    return this.#mergeStored(await beginTransaction("readonly"), tree);
  }

  /**
   * Merge other tabs' saves into `tree`, and write its changes. Return whether there were any.
   * @param {DocumentTree} tree
   * @param {() => Pick<Header, "updated" | "syncedTo">} getMetadata Called after the merge.
   */
  async saveTree(tree, getMetadata) {
    const stores = await beginTransaction("readwrite");
    const stored = await this.#mergeStored(stores, tree);
    const patch = (this.#state ?? new ReplicaState()).computePatch(tree);
    if (!patch) return false;
    // A timestamp, so that a document that is deleted and stored again repeats no revision.
    const revision = getNextTimestamp(this.revision);
    const { updated, syncedTo } = getMetadata();
    const summary = { name: tree.name, updated: Math.max(updated, stored?.updated ?? 0), syncedTo };
    try {
      // Newest first: they share their token arrays with a stream, so must be cloned at once.
      for (const [count, [index, step]] of [...patch.steps].reverse().entries()) {
        const request = stores.steps.put(step, [this.#id, index]);
        if ((count + 1) % STEP_BATCH_SIZE === 0) await awaitRequest(request);
      }
      stores.headers.put({ ...patch.header, ...summary, id: this.#id, revision });
    } catch (error) {
      if (!stores.transaction.error) stores.transaction.abort();
      throw error;
    }
    await awaitTransaction(stores.transaction);
    [this.revision, this.#state] = [revision, patch.state];
    return true;
  }

  /**
   * Record that `revision` is on disk in `directory`, unless another tab has replaced it. Return
   * whether the header changed.
   * @param {string} directory
   */
  async markSynced(directory) {
    const stores = await beginTransaction("readwrite");
    const header = await this.#readHeader(stores);
    if (header?.revision !== this.revision || header.syncedTo === directory) return false;
    stores.headers.put({ ...header, syncedTo: directory });
    await awaitTransaction(stores.transaction);
    return true;
  }

  /**
   * Return whether the working copy holds all of `tree`.
   * @param {DocumentTree} tree
   */
  isCurrent(tree) {
    return this.#state?.computePatch(tree) === null;
  }

  /**
   * @param {Stores} stores
   * @param {DocumentTree} tree
   */
  async #mergeStored(stores, tree) {
    const header = await this.#readHeader(stores);
    if (!header) {
      [this.revision, this.#state] = [0, null];
    } else if (header.revision !== this.revision || !this.#state) {
      const contents = await this.#readContents(stores, header);
      // A journal entry that began from this revision supersedes it. Version 1 has no clocks to say so.
      const { title, titleClock, notes, notesClock } = tree;
      const overrides = header.revision === this.revision && {
        title,
        titleClock,
        notes,
        notesClock,
        movedAt: -1,
      };
      const { indexMap } = tree.mergeContents({ ...contents, ...overrides });
      this.#state = ReplicaState.fromContents(tree, contents, indexMap);
      this.revision = header.revision;
    }
    return header;
  }

  /**
   * @param {Stores} stores
   * @returns {Promise<Header | undefined>}
   */
  #readHeader(stores) {
    return awaitRequest(stores.headers.get(this.#id));
  }

  /**
   * @param {Stores} stores
   * @param {Header} header
   */
  async #readContents(stores, header) {
    const steps = await awaitRequest(stores.steps.getAll(getStepRange(this.#id)));
    // A version 1 header has only the time of the last save.
    return parseDocument({ movedAt: header.updated, renamedAt: header.updated, ...header, steps });
  }
}
