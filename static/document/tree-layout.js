// Computes the rows and lanes of the document tree, like a version-control log graph.

import { getExcerpt } from "./text.js";

/**
 * @import {Step} from "./contents.js"
 * @import {DocumentTree} from "./document-tree.js"
 *
 * @typedef {object} Row
 * @property {number[]} steps One step, or a run of typed ones with no branch among them.
 * @property {number} last The last of them.
 * @property {number} lane
 * @property {number} parent The parent's row; the root's is its own.
 */

/** Deleting more characters than this is a revision, not the correction of a typo. */
const MAX_TYPO_LENGTH = 3;

/**
 * Return the rows in display order. A step's largest subtree continues its lane, below the other
 * subtrees, which move one lane right. The lane count is therefore logarithmic in the step count.
 * @param {DocumentTree} tree
 * @returns {{rows: Row[], rowIndexByStep: number[]}}
 */
export function computeTreeLayout({ steps, children }) {
  const subtreeSizes = steps.map(() => 1);
  // The length that each step removes, including the deletions that directly continue it.
  const removedLengths = steps.map(({ removed }) => removed);
  for (let index = steps.length - 1; index > 0; index--) {
    const parent = steps[index].parent ?? 0;
    subtreeSizes[parent] += subtreeSizes[index];
    if (children[parent].length === 1 && continuesDeletion(steps[parent], steps[index])) {
      removedLengths[parent] += removedLengths[index];
      removedLengths[index] = 0;
    }
  }
  /** @type {Row[]} */
  const rows = [];
  const rowIndexByStep = steps.map(() => 0);
  const isTyped = (/** @type {number} */ index) => index > 0 && !steps[index].tokens;
  const joinsParentRow = (/** @type {number} */ index) =>
    isTyped(index) &&
    joinsRow(steps[steps[index].parent ?? 0], steps[index], removedLengths[index]);
  const stack = [{ index: 0, lane: 0, parent: 0 }];
  for (let next; (next = stack.pop());) {
    const run = [next.index];
    let last = next.index;
    while (isTyped(last) && children[last].length === 1 && joinsParentRow(children[last][0])) {
      last = children[last][0];
      run.push(last);
    }
    const parent = rows.push({ steps: run, last, lane: next.lane, parent: next.parent }) - 1;
    for (const index of run) rowIndexByStep[index] = parent;
    if (!children[last].length) continue;

    const largest = children[last].reduce((a, b) => (subtreeSizes[b] >= subtreeSizes[a] ? b : a));
    // While all children are leaves, none continues the parent's lane.
    const trunk = subtreeSizes[largest] > 1 || children[last].length === 1 ? largest : null;
    if (trunk !== null) stack.push({ index: trunk, lane: next.lane, parent });
    for (const index of children[last].toReversed()) {
      if (index !== trunk) stack.push({ index, lane: next.lane + 1, parent });
    }
  }
  return { rows, rowIndexByStep };
}

/**
 * @param {Step} parent
 * @param {Step} step
 */
function continuesDeletion(parent, { at, removed, text }) {
  return !parent.text && !text && at <= parent.at && parent.at <= at + removed;
}

/**
 * Return whether `step` shares the row of `parent`. A step that removes text starts a row, so that
 * the earlier version stays reachable, unless it corrects a typo or is part of a Replace all.
 * @param {Step} parent
 * @param {Step} step
 * @param {number} removedLength
 */
function joinsRow(parent, { at, removed, text }, removedLength) {
  if (!removedLength) return true;
  if (text === parent.text && removed === parent.removed && at < parent.at) return true;
  if (text || removedLength > MAX_TYPO_LENGTH) return false;
  const isAtParentEnd = at + removed === parent.at + parent.text.length;
  const tail = ` ${parent.text}`.slice(-removedLength - 1);
  const removesWordStart = /[^\p{L}\p{N}][\p{L}\p{N}]/u.test(tail);
  return isAtParentEnd && !removesWordStart;
}

/**
 * Return the first words that the steps of `run` inserted, with their own corrections applied.
 * @param {Step[]} run
 */
export function getRowLabel(run) {
  const [first] = run;
  if (first.parent === null) return "Blank page";
  let [start, text] = [first.at, first.text];
  for (const { at, removed, text: inserted } of run.slice(1)) {
    if (at >= start && at <= start + text.length) {
      text = text.slice(0, at - start) + inserted + text.slice(at - start + removed);
    } else if (!text) {
      [start, text] = [at, inserted];
    }
  }
  // Siblings that diverge in mid-passage share a prefix, so the label starts where they diverge.
  const divergenceOffset = text.lastIndexOf(" ", (first.kept ?? 0) - 1);
  if (divergenceOffset > 0) return `…${getExcerpt(text.slice(divergenceOffset), 60)}`;
  return getExcerpt(text, 60) || (text ? "White space" : "Deletion");
}
