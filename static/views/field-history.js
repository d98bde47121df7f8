// Undo for the text fields that display part of the open document. The browser's undo stack
// survives a change of document, and would insert one document's text into another.

/**
 * @import {DocumentStore} from "../document/document-store.js"
 *
 * @typedef {HTMLInputElement | HTMLTextAreaElement} Field
 * @typedef {{value: string, start: number | null, end: number | null}} Snapshot
 */

/** Edits further apart than this, in ms, are undone separately. */
const GROUP_TIMEOUT = 1500;
const MAX_UNDO_COUNT = 200;

/** @type {Map<EventTarget, FieldHistory>} */
const historyByField = new Map();

/**
 * Replace the native undo of `field` with one that is cleared when another document opens.
 * @param {Field} field
 * @param {DocumentStore} store
 */
export function bindFieldHistory(field, store) {
  historyByField.set(field, new FieldHistory(field, store));
}

/**
 * Undo or redo in `field`. Return false if it uses the browser's undo stack.
 * @param {EventTarget} field
 * @param {"undo" | "redo"} direction
 */
export function traverseFieldHistory(field, direction) {
  historyByField.get(field)?.traverse(direction);
  return historyByField.has(field);
}

class FieldHistory {
  #field;
  #store;
  /** @type {Record<"undo" | "redo", Snapshot[]>} */
  #stacks = { undo: [], redo: [] };
  /** The document and the value that the stacks apply to. */
  #validFor = { tree: /** @type {object | null} */ (null), value: "" };
  #lastEdit = { inputType: "", time: 0 };

  /**
   * @param {Field} field
   * @param {DocumentStore} store
   */
  constructor(field, store) {
    this.#field = field;
    this.#store = store;
    field.addEventListener("beforeinput", (event) =>
      this.#handleBeforeInput(/** @type {InputEvent} */ (event)),
    );
    field.addEventListener(
      "input",
      () => (this.#validFor = { tree: store.tree, value: field.value }),
    );
  }

  /** @param {"undo" | "redo"} direction */
  traverse(direction) {
    this.#clearIfStale();
    const snapshot = this.#stacks[direction].pop();
    if (!snapshot) return;
    this.#stacks[direction === "undo" ? "redo" : "undo"].push(this.#getSnapshot());
    this.#lastEdit.inputType = "";
    this.#field.value = snapshot.value;
    this.#field.setSelectionRange(snapshot.start, snapshot.end);
    this.#field.dispatchEvent(new Event("input"));
  }

  /** @param {InputEvent} event */
  #handleBeforeInput(event) {
    const { inputType, isComposing } = event;
    if (inputType === "historyUndo" || inputType === "historyRedo") {
      event.preventDefault();
      // Another field's undo arrives here when that field's part of the native stack is empty.
      if (document.activeElement === this.#field)
        this.traverse(inputType === "historyUndo" ? "undo" : "redo");
      return;
    }
    this.#clearIfStale();
    const [snapshot, time] = [this.#getSnapshot(), performance.now()];
    const isRecent = isComposing || time - this.#lastEdit.time < GROUP_TIMEOUT;
    if (inputType !== this.#lastEdit.inputType || !isRecent || snapshot.start !== snapshot.end) {
      this.#stacks.undo = [...this.#stacks.undo.slice(1 - MAX_UNDO_COUNT), snapshot];
    }
    this.#stacks.redo = [];
    this.#lastEdit = { inputType, time };
  }

  /** Clear the stacks if another document opened, or another tab changed the value. */
  #clearIfStale() {
    const { tree, value } = this.#validFor;
    if (tree === this.#store.tree && value === this.#field.value) return;
    this.#stacks = { undo: [], redo: [] };
    this.#lastEdit.inputType = "";
  }

  /** @returns {Snapshot} */
  #getSnapshot() {
    const { value, selectionStart, selectionEnd } = this.#field;
    return { value, start: selectionStart, end: selectionEnd };
  }
}
