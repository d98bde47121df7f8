// One document's files on the server's disk. Every write is conditional on the ETag of the version
// that was last merged, so it cannot overwrite a step that this tab has not read.

import { DocumentTree } from "./document-tree.js";
import { ReplicaState } from "./replica-state.js";
import { parseDocument } from "./serialization.js";

/** @import {DocumentsClient} from "../api/documents-client.js" */

const MAX_ATTEMPTS = 5;

export class DiskReplica {
  /** The ETag that was last read or written, or "". */
  etag = "";
  /** Whether the disk may hold changes that have not been merged. */
  isStale = true;
  /** Whether a merge left one of two conflicting edits as a branch. */
  hasConflict = false;
  #state = new ReplicaState();
  #id;
  #client;

  /**
   * @param {string} id
   * @param {DocumentsClient} client
   */
  constructor(id, client) {
    this.#id = id;
    this.#client = client;
  }

  /** Download the tree, and return it with the time of its last edit. */
  async loadTree() {
    const { body, etag } = await this.#client.getDocument(this.#id);
    const contents = parseDocument(body);
    const tree = new DocumentTree(contents);
    [this.etag, this.isStale] = [etag, false];
    this.#state = ReplicaState.fromContents(tree, contents);
    return { tree, updated: Number(body.updated ?? 0) };
  }

  /**
   * Merge the disk's changes into `tree`, and upload the tree's. Return the `changeCount` that is
   * on disk, or null if the document has been deleted and `shouldRestore` returns false.
   * @param {DocumentTree} tree
   * @param {number} updated
   * @param {() => boolean} shouldRestore
   */
  async syncTree(tree, updated, shouldRestore) {
    // A working copy or journal entry with unsaved changes may never have reached the disk.
    if (this.isStale && !this.etag && shouldRestore()) {
      this.isStale = await this.#client.hasDocument(this.#id);
    }
    for (let attempt = 1; ; attempt++) {
      try {
        if (this.isStale) await this.#pullChanges(tree);
        const { changeCount } = tree;
        await this.#pushChanges(tree, updated);
        return changeCount;
      } catch (error) {
        const { code } = /** @type {{code?: string}} */ (error);
        const isMissing = code === "deleted" || code === "not_found";
        if (attempt === MAX_ATTEMPTS || !(isMissing || code === "precondition_failed")) throw error;
        if (isMissing) [this.etag, this.#state] = ["", new ReplicaState()];
        this.isStale = code !== "not_found";
        if (code === "deleted") {
          if (!shouldRestore()) return null;
          // If it has been purged from the trash, the next attempt creates it.
          this.isStale = await this.#client.restoreDocument(this.#id).then(Boolean, () => false);
        }
      }
    }
  }

  /** @param {DocumentTree} tree */
  async #pullChanges(tree) {
    const { body, etag } = await this.#client.getDocument(this.#id);
    const contents = parseDocument(body);
    const { indexMap, hasConflict } = tree.mergeContents(contents);
    this.#state = ReplicaState.fromContents(tree, contents, indexMap);
    [this.etag, this.isStale] = [etag, false];
    this.hasConflict ||= hasConflict;
  }

  /**
   * @param {DocumentTree} tree
   * @param {number} updated
   */
  async #pushChanges(tree, updated) {
    const patch = this.#state.computePatch(tree);
    if (!patch) return;
    const header = { ...patch.header, updated };
    const summary = await (this.etag
      ? this.#client.patchDocument(this.#id, this.etag, {
          ...header,
          steps: Object.fromEntries(patch.steps),
        })
      : this.#client.createDocument(this.#id, { ...header, steps: [...patch.steps.values()] }));
    [this.etag, this.#state] = [summary.etag, patch.state];
  }
}
