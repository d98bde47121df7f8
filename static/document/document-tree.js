// A document: an append-only tree of steps, each a splice of its parent's text. Undo, Again and
// branches only move the head, so none of them can lose text.

import { Signal } from "../signal.js";
import { createContents, getNextTimestamp } from "./contents.js";
import { advanceClock, mergeSteps, mergeVersions, rebaseSplice } from "./merge.js";
import { PieceTable, joinPieces } from "./piece-table.js";
import { createRandomId } from "./random-id.js";
import { applySplice, computeSplice, getExcerpt, mapSelection } from "./text.js";
import { UndoHistory, mapStacks } from "./undo-history.js";

/**
 * @import {Contents, Step} from "./contents.js"
 * @import {Piece} from "./piece-table.js"
 * @import {Splice} from "./text.js"
 */

export const TITLE_SEPARATOR = " / ";

export class DocumentTree {
  changed = new Signal();
  /** The text at `head`. */
  text = "";
  head = 0;
  selection = { anchor: 0, focus: 0 };
  /** @type {Step[]} */
  steps = [];
  /** @type {number[][]} */
  children = [];
  /** The number of changes made in this tab. */
  editCount = 0;
  /** The number of changes, merges included. */
  changeCount = 0;
  /** The number of merges that changed `head` or `text`. */
  remoteChangeCount = 0;
  pieces = new PieceTable();

  /** The steps from the root to the head, each with the pieces that it removed. */
  #headPath = /** @type {Map<number, Piece[]>} */ (new Map([[0, []]]));
  /** The most recently visited child of each step. @type {Map<number, number>} */
  #visitedChildren = new Map();
  /** Whether the head is a local edit that further typing may modify. */
  #isTyping = false;
  /** This instance's key in the vector clocks. */
  #writerId = createRandomId();

  /** @param {Contents} contents */
  constructor(contents = createContents()) {
    this.title = contents.title;
    this.titleClock = contents.titleClock;
    this.notes = contents.notes;
    this.notesClock = contents.notesClock;
    this.movedAt = contents.movedAt;
    for (const step of contents.steps) this.#attachStep(step);
    this.#moveHead(contents.head);
    const ancestors = [...this.#headPath.keys()].slice(0, -1);
    this.history = new UndoHistory(contents.history ?? { undo: ancestors, redo: [] });
  }

  /** The title, or else the first words of the text, or of the first step that has any. */
  get name() {
    const getFirstWords = (/** @type {string} */ text) =>
      getExcerpt(text.match(/^#{1,6} .+/)?.[0] ?? text, 28);
    const firstText = this.steps.find(({ text }) => getFirstWords(text))?.text ?? "";
    return this.title || getFirstWords(this.text) || getFirstWords(firstText) || "Untitled";
  }

  get isBlank() {
    return this.steps.length === 1 && !this.title && !this.notes;
  }

  get cursor() {
    return Math.max(this.selection.anchor, this.selection.focus);
  }

  get selected() {
    return this.text.substring(this.selection.anchor, this.selection.focus);
  }

  /** The text that the head removed from its parent's. */
  get replaced() {
    return joinPieces(this.#headPath.get(this.head) ?? []);
  }

  /** The head's most recently visited child, or else its newest, or null. */
  get child() {
    return this.#visitedChildren.get(this.head) ?? this.children[this.head].at(-1) ?? null;
  }

  /**
   * Return whether step `index` is the head or one of its ancestors.
   * @param {number} index
   */
  isOnHeadPath(index) {
    return this.#headPath.has(index);
  }

  /** @param {string} title */
  setTitle(title) {
    [this.title, this.titleClock] = [title, advanceClock(this.titleClock, this.#writerId)];
    this.#emitEdit();
  }

  /** @param {string} notes */
  setNotes(notes) {
    [this.notes, this.notesClock] = [notes, advanceClock(this.notesClock, this.#writerId)];
    this.#emitEdit();
  }

  /**
   * Add `step` without moving the head, and return its index.
   * @param {Step} step
   */
  addStep(step) {
    const index = this.#attachStep(Object.assign(step, { id: createRandomId(), revision: 0 }));
    this.#emitEdit();
    return index;
  }

  /**
   * Move the head to step `index`, as an undoable change.
   * @param {number} index
   */
  checkout(index) {
    if (index !== this.head) this.history.pushUndo(this.head);
    this.#moveHead(index);
    this.#emitMove();
  }

  /**
   * Move the head to the nearest step on the undo or redo stack that has a different text.
   * @param {"undo" | "redo"} direction
   */
  traverseHistory(direction) {
    const { undo, redo } = this.history;
    const [source, destination] = direction === "undo" ? [undo, redo] : [redo, undo];
    if (!source.length) return;
    destination.push(this.head);
    const { text } = this;
    while (source.length && this.text === text) this.#moveHead(source.pop() ?? 0);
    this.#emitMove();
  }

  /**
   * Apply a user's edit as a new step. With `coalesce`, modify the head instead if they touch.
   * @param {Splice} splice
   */
  applyEdit(splice, coalesce = false) {
    const { at, removed, text } = splice;
    const head = this.steps[this.head];
    const headEnd = head.at + head.text.length;
    const isMutable = this.#isTyping && !this.children[this.head].length;
    if (coalesce && isMutable && at <= headEnd && at + removed >= head.at) {
      const index = this.head;
      const [start, end] = [Math.min(at, head.at), Math.max(at + removed, headEnd)];
      this.#revertHead();
      head.removed += end - start - head.text.length;
      head.text = head.text.slice(0, at - start) + text + head.text.slice(at + removed - head.at);
      head.at = start;
      head.revision = (head.revision ?? 0) + 1;
      this.#applyChild(index);
    } else {
      this.history.pushUndo(this.head);
      this.#appendSplice(splice);
    }
    this.text = applySplice(this.text, splice);
    this.selection = { anchor: at + text.length, focus: at + text.length };
    this.#isTyping = true;
    this.#emitMove();
  }

  /**
   * Apply `splices` as one undoable edit. Each is a step, so the text between them keeps its tokens.
   * @param {Splice[]} splices Disjoint and in order, with offsets into the current text.
   */
  applySplices(splices) {
    this.history.pushUndo(this.head);
    for (const splice of splices.toReversed()) this.#appendSplice(splice);
    this.text = this.pieces.text;
    this.selection = { anchor: splices[0].at, focus: splices[0].at };
    this.#isTyping = false;
    this.#emitMove();
  }

  /**
   * Set the text of leaf `index` to the longer `text`, as its tokens arrive.
   * @param {number} index
   * @param {string} text
   */
  extendStep(index, text) {
    const step = this.steps[index];
    if (index === this.head) {
      const [end, growth] = [step.at + step.text.length, text.length - step.text.length];
      const mapOffset = (/** @type {number} */ offset) => offset + (offset >= end ? growth : 0);
      const { anchor, focus } = this.selection;
      this.selection = { anchor: mapOffset(anchor), focus: mapOffset(focus) };
    }
    this.#replaceStep(index, Object.assign(step, { revision: (step.revision ?? 0) + 1 }), text);
    this.#emitEdit();
  }

  /**
   * Merge another replica of this document. Return the index here of each of its steps, and
   * whether both had edits that conflict, in which case the earlier is left as a branch.
   * @param {Contents} theirs
   */
  mergeContents(theirs) {
    const { text, head, selection } = this;
    const knownStepCount = this.steps.length;
    const [attachStep, replaceStep] = [this.#attachStep.bind(this), this.#replaceStep.bind(this)];
    const target = { steps: this.steps, children: this.children, attachStep, replaceStep };
    const indexMap = mergeSteps(target, theirs.steps);
    this.#mergeFields(theirs);

    const theirHead = indexMap[theirs.head];
    const isOurHeadNew = !indexMap.includes(head);
    const isTheirHeadNew = theirHead >= knownStepCount;
    const isConcurrent = isOurHeadNew && isTheirHeadNew;
    const rebased = isConcurrent ? this.#rebaseHead(theirHead, knownStepCount) : null;
    // Every replica must break a tie the same way.
    const [theirKey, ourKey] = [theirHead, head].map((index) => {
      const { id, revision, at, text } = this.steps[index];
      return JSON.stringify([id, revision, at, text.length]);
    });
    const winsTie = theirs.movedAt === this.movedAt && theirKey > ourKey;
    const followsTheirs = Boolean(rebased) || winsTie || theirs.movedAt > this.movedAt;
    if (followsTheirs) {
      this.movedAt = Math.max(this.movedAt, theirs.movedAt);
      this.#moveHead(theirHead);
      this.history = new UndoHistory(mapStacks(theirs.history, indexMap));
      if (!theirs.history || isOurHeadNew) this.history.pushUndo(head);
    }
    if (rebased) {
      this.#appendSplice(rebased);
      this.text = applySplice(this.text, rebased);
      this.movedAt = getNextTimestamp(this.movedAt);
    }
    this.selection = mapSelection(text, this.text, selection);
    if (this.head !== head || this.text !== text) this.remoteChangeCount++;
    this.changeCount++;
    this.changed.emit();
    const isBranchLeft = followsTheirs ? isOurHeadNew && this.text !== text : isTheirHeadNew;
    return { indexMap, hasConflict: !rebased && isBranchLeft };
  }

  /** @param {Contents} theirs */
  #mergeFields({ title, titleClock, notes, notesClock }) {
    ({ text: this.title, clock: this.titleClock } = mergeVersions(
      { text: this.title, clock: this.titleClock },
      { text: title, clock: titleClock },
      TITLE_SEPARATOR,
    ));
    ({ text: this.notes, clock: this.notesClock } = mergeVersions(
      { text: this.notes, clock: this.notesClock },
      { text: notes, clock: notesClock },
      "\n",
    ));
  }

  /**
   * Express the local changes that `theirHead` lacks as a splice of its text. Return null if the
   * two sides changed the same range.
   * @param {number} theirHead
   * @param {number} knownStepCount The number of steps before the merge.
   */
  #rebaseHead(theirHead, knownStepCount) {
    const { text, head, cursor } = this;
    const isKnown = (/** @type {number} */ index) => {
      const { parent, id, revision = 0 } = this.steps[index];
      const isLaterRevision = (/** @type {number} */ sibling) =>
        this.steps[sibling].id === id && (this.steps[sibling].revision ?? 0) > revision;
      return index < knownStepCount || this.children[parent ?? 0].some(isLaterRevision);
    };
    const theirSteps = [];
    let base = theirHead;
    for (; !isKnown(base); base = this.steps[base].parent ?? 0) theirSteps.push(this.steps[base]);
    const isTyping = this.#isTyping;
    this.#moveHead(base);
    const splice = computeSplice(this.text, text, cursor);
    this.#moveHead(head);
    this.#isTyping = isTyping;
    return rebaseSplice(splice, theirSteps.reverse());
  }

  /** @param {Step} step */
  #attachStep(step) {
    const index = this.steps.push(step) - 1;
    this.children.push([]);
    if (step.parent !== null) this.children[step.parent].push(index);
    return index;
  }

  /**
   * Add `splice` as a child of the head, and move the head there. The caller updates `text`.
   * @param {Splice} splice
   */
  #appendSplice({ at, removed, text }) {
    const step = { parent: this.head, at, removed, text, id: createRandomId() };
    this.#applyChild(this.#attachStep(step));
  }

  /**
   * Replace leaf `index` with a later revision of it.
   * @param {number} index
   * @param {Step} step
   */
  #replaceStep(index, step, text = step.text) {
    const isHead = index === this.head;
    if (isHead) this.#revertHead();
    this.steps[index] = Object.assign(step, { text });
    if (!isHead) return;
    this.#applyChild(index);
    this.text = this.pieces.text;
  }

  /**
   * Move the head to step `index`, and the cursor to the end of the last change on the path.
   * @param {number} index
   */
  #moveHead(index) {
    const descendants = [];
    let ancestor = index;
    for (; !this.isOnHeadPath(ancestor); ancestor = this.steps[ancestor].parent ?? 0) {
      descendants.push(ancestor);
    }
    let cursor = this.cursor;
    while (this.head !== ancestor) cursor = this.#revertHead();
    for (const child of descendants.reverse()) cursor = this.#applyChild(child);
    this.text = this.pieces.text;
    this.selection = { anchor: cursor, focus: cursor };
    this.#isTyping = false;
  }

  /**
   * Move the head to its child `index`, and return the offset where the change ends.
   * @param {number} index
   */
  #applyChild(index) {
    const step = this.steps[index];
    const pieces = step.text ? [{ step, from: 0, to: step.text.length }] : [];
    this.#headPath.set(index, this.pieces.replaceRange(step.at, step.removed, pieces));
    this.#visitedChildren.set(this.head, index);
    this.head = index;
    return step.at + step.text.length;
  }

  /** Move the head to its parent, and return the offset where the change ends. */
  #revertHead() {
    const step = this.steps[this.head];
    this.pieces.replaceRange(step.at, step.text.length, this.#headPath.get(this.head) ?? []);
    this.#headPath.delete(this.head);
    this.head = step.parent ?? 0;
    return step.at + step.removed;
  }

  #emitMove() {
    this.movedAt = getNextTimestamp(this.movedAt);
    this.#emitEdit();
  }

  #emitEdit() {
    this.editCount++;
    this.changeCount++;
    this.changed.emit();
  }
}
