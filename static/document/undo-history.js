// The undo and redo stacks: the steps that were the head, in chronological order.

/** @typedef {{undo: number[], redo: number[]}} Stacks Step indices, with the top of a stack last. */

/** Steps that drop off the stack remain in the tree. */
const MAX_UNDO_DEPTH = 1000;

export class UndoHistory {
  /** @param {Stacks} stacks */
  constructor({ undo, redo }) {
    this.undo = undo.slice(-MAX_UNDO_DEPTH);
    this.redo = [...redo];
  }

  /**
   * Push the previous head onto the undo stack, and clear the redo stack.
   * @param {number} index
   */
  pushUndo(index) {
    if (this.undo.push(index) > MAX_UNDO_DEPTH) this.undo.shift();
    this.redo = [];
  }

  /** Combine the last two changes into one undo. */
  mergeLast() {
    this.undo.pop();
  }
}

/**
 * Translate the step indices in `stacks` through `indexMap`.
 * @param {Stacks | undefined} stacks
 * @param {number[]} indexMap
 * @returns {Stacks}
 */
export function mapStacks(stacks, indexMap) {
  const mapIndices = (/** @type {number[]} */ indices = []) => indices.map((i) => indexMap[i]);
  return { undo: mapIndices(stacks?.undo), redo: mapIndices(stacks?.redo) };
}
