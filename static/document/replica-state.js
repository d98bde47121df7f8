// Tracks what one replica (IndexedDB or the server's disk) holds of a tree, so that a save writes
// only the steps that changed. A replica's steps keep their indices, which may differ from the tree's.

import { isSameSplice } from "./merge.js";
import { serializeHeader } from "./serialization.js";
import { mapStacks } from "./undo-history.js";

/**
 * @import {Contents, Step} from "./contents.js"
 * @import {DocumentTree} from "./document-tree.js"
 */

export class ReplicaState {
  /** The replica's index of each step of the tree that it holds. @type {number[]} */
  #indices = [];
  /** The revision that it holds of each step, or -1 for an outdated one. @type {number[]} */
  #revisions = [];
  #stepCount = 0;
  #headerSignature = "";

  /**
   * Describe a replica whose `contents` have just been loaded or merged into `tree`.
   * @param {DocumentTree} tree
   * @param {Contents} contents
   * @param {number[]} indexMap The index in `tree` of each step of `contents`.
   */
  static fromContents(tree, contents, indexMap = [...contents.steps.keys()]) {
    const state = new ReplicaState();
    state.#indices = new Array(tree.steps.length);
    state.#revisions = new Array(tree.steps.length);
    for (const [replicaIndex, index] of indexMap.entries()) {
      const step = tree.steps[index];
      const isCurrent = isSameSplice(step, contents.steps[replicaIndex]);
      state.#indices[index] = replicaIndex;
      state.#revisions[index] = isCurrent ? (step.revision ?? 0) : -1;
    }
    state.#stepCount = indexMap.length;
    state.#headerSignature = computeSignature(contents);
    return state;
  }

  /**
   * Return the header and steps to write, in the replica's indices, and the state once they are
   * written. Return null if the replica is up to date.
   * @param {DocumentTree} tree
   */
  computePatch(tree) {
    const state = new ReplicaState();
    const indices = (state.#indices = this.#indices.slice());
    state.#revisions = tree.steps.map(({ revision = 0 }) => revision);
    state.#stepCount = this.#stepCount;
    /** @type {Map<number, Step>} */
    const steps = new Map();
    tree.steps.forEach((step, index) => {
      if (state.#revisions[index] === this.#revisions[index]) return;
      indices[index] ??= state.#stepCount++;
      const parent = step.parent === null ? null : indices[step.parent];
      steps.set(indices[index], { ...step, parent });
    });
    const references = { head: indices[tree.head], history: mapStacks(tree.history, indices) };
    const header = { ...serializeHeader(tree), ...references };
    state.#headerSignature = computeSignature(header);
    const isCurrent = !steps.size && state.#headerSignature === this.#headerSignature;
    return isCurrent ? null : { header, steps, state };
  }
}

/** @param {Omit<Contents, "steps">} header */
function computeSignature({ head, movedAt, title, notes, titleClock, notesClock }) {
  const clocks = [titleClock, notesClock].map((clock) => Object.entries(clock).sort());
  return JSON.stringify([head, movedAt, title, notes, clocks]);
}
