// Merges two replicas of one document: their steps, their concurrent edits, their title and notes.

import { getNextTimestamp } from "./contents.js";

/**
 * @import {Step, VectorClock} from "./contents.js"
 * @import {Splice} from "./text.js"
 *
 * @typedef {object} MergeTarget
 * @property {Step[]} steps
 * @property {number[][]} children
 * @property {(step: Step) => number} attachStep Appends a step, and returns its index.
 * @property {(index: number, step: Step) => void} replaceStep Replaces a leaf.
 *
 * @typedef {{text: string, clock: VectorClock}} VersionedText
 */

/**
 * Add the steps of `theirs` that `target` lacks, and return the index in `target` of each.
 *
 * A leaf is modified in place while it is typed or streamed, so replicas can hold different
 * revisions of one step. The later replaces the earlier, unless the earlier has children. Then
 * both remain as siblings, so that the text of every step is preserved.
 * @param {MergeTarget} target
 * @param {Step[]} theirs
 */
export function mergeSteps({ steps, children, attachStep, replaceStep }, theirs) {
  const theirParents = new Set(theirs.map(({ parent }) => parent));
  const indexMap = [0];
  const matched = new Set();

  /**
   * @param {Step & {parent: number}} step
   * @param {boolean} hasChildren
   */
  function matchStep(step, hasChildren) {
    const revisions = children[step.parent].filter(
      (index) => steps[index].id === step.id && !matched.has(index),
    );
    const identical = revisions.find((index) => isSameSplice(steps[index], step));
    if (identical !== undefined) return identical;
    for (const index of step.id ? revisions : []) {
      const revisionDelta = (steps[index].revision ?? 0) - (step.revision ?? 0);
      if (revisionDelta > 0 && !hasChildren) return index;
      if (revisionDelta < 0 && !children[index].length) {
        replaceStep(index, step);
        return index;
      }
    }
    return attachStep(step);
  }

  for (let index = 1; index < theirs.length; index++) {
    const step = { ...theirs[index], parent: indexMap[theirs[index].parent ?? 0] };
    indexMap[index] = matchStep(step, theirParents.has(index));
    matched.add(indexMap[index]);
  }
  return indexMap;
}

/**
 * @param {Splice} a
 * @param {Splice} b
 */
export function isSameSplice(a, b) {
  return a.at === b.at && a.removed === b.removed && a.text === b.text;
}

/**
 * Shift `splice` so that it applies after `steps`, which start from the same text. Return null if
 * it overlaps one of them.
 * @param {Splice} splice
 * @param {Step[]} steps
 * @returns {Splice | null}
 */
export function rebaseSplice({ at, removed, text }, steps) {
  for (const step of steps) {
    // Another tab's step may be this same insertion, at an equivalent offset nearby.
    const ambiguity = text.includes(step.text) ? step.text.length : 0;
    const minDistance = step.external ? 0 : ambiguity + 1;
    if (step.at - (at + removed) >= minDistance) continue;
    if (at - (step.at + step.removed) < minDistance) return null;
    at += step.text.length - step.removed;
  }
  return { at, removed, text };
}

/**
 * Merge two versions of the title or the notes. A version replaces one that it descends from.
 * Concurrent versions are combined, joined by `separator`.
 * @param {VersionedText} ours
 * @param {VersionedText} theirs
 * @param {string} separator
 * @returns {VersionedText}
 */
export function mergeVersions(ours, theirs, separator) {
  if (isLaterClock(theirs.clock, ours.clock)) return theirs;
  if (isLaterClock(ours.clock, theirs.clock)) return ours;
  // Every replica must combine them in the same order, or they would never converge.
  const [first, second] = ours.text < theirs.text ? [ours, theirs] : [theirs, ours];
  return combineVersions(first, second, separator);
}

/**
 * Return a version that has every line of both, and that descends from both.
 * @param {VersionedText} ours
 * @param {VersionedText} theirs
 * @param {string} separator
 * @returns {VersionedText}
 */
export function combineVersions(ours, theirs, separator) {
  const text = combineTexts(ours.text, theirs.text, separator);
  const clock = { ...ours.clock };
  for (const [writerId, time] of Object.entries(theirs.clock)) {
    clock[writerId] = Math.max(time, clock[writerId] ?? 0);
  }
  return { text, clock };
}

/**
 * Return whether `clock` includes every edit in `ancestor`, and at least one more.
 * @param {VectorClock} clock
 * @param {VectorClock} ancestor
 */
export function isLaterClock(clock, ancestor) {
  const includesAll = (/** @type {VectorClock} */ a, /** @type {VectorClock} */ b) =>
    Object.entries(b).every(([writerId, time]) => a[writerId] >= time);
  return includesAll(clock, ancestor) && !includesAll(ancestor, clock);
}

/**
 * @param {VectorClock} clock
 * @param {string} writerId
 */
export function advanceClock(clock, writerId) {
  return { ...clock, [writerId]: getNextTimestamp(clock[writerId] ?? 0) };
}

/**
 * Append the parts of `theirs` that `ours` lacks. A prefix of a part counts as present, since it
 * is an earlier state of the same typing.
 * @param {string} ours
 * @param {string} theirs
 * @param {string} separator
 */
function combineTexts(ours, theirs, separator) {
  const findMissingParts = (/** @type {string} */ source, /** @type {string} */ target) => {
    const targetParts = target.split(separator);
    return source
      .split(separator)
      .filter((part) => !targetParts.some((other) => other.startsWith(part.trimEnd())));
  };
  const missingParts = findMissingParts(theirs, ours);
  if (!missingParts.length) return ours;
  if (!findMissingParts(ours, theirs).length) return theirs;
  return [ours.trimEnd(), ...missingParts].join(separator);
}
