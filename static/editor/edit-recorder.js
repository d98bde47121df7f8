// Converts CodeMirror transactions to steps of the document tree, and groups them for undo.

/**
 * @import {Transaction} from "@codemirror/state"
 * @import {DocumentTree} from "../document/document-tree.js"
 * @import {Splice} from "../document/text.js"
 */

/** Edits further apart than this, in ms, are undone separately. */
const GROUP_TIMEOUT = 1500;

export class EditRecorder {
  #lastEdit = { type: "", time: 0, step: /** @type {object | null} */ (null) };

  /**
   * Apply the changes of `transaction` to `tree`.
   * @param {DocumentTree} tree
   * @param {Transaction} transaction
   */
  recordTransaction(tree, transaction) {
    /** @type {Splice[]} */
    const splices = [];
    transaction.changes.iterChanges((from, to, _newFrom, _newTo, inserted) => {
      splices.push({ at: from, removed: to - from, text: inserted.toString() });
    });
    const type = splices.length === 1 ? getEditType(transaction) : "";
    const time = performance.now();
    const last = this.#lastEdit;
    // An input method replaces its own draft, after any delay, until the composition ends.
    const isComposing =
      transaction.isUserEvent("input.type.compose") &&
      !transaction.isUserEvent("input.type.compose.start");
    // Text that is typed over or autocorrected must remain reachable by undo.
    const isReplacement = type === "insert" && splices[0].removed > 0;
    const isSameGroup =
      type !== "" &&
      type === last.type &&
      last.step === tree.steps[tree.head] &&
      (isComposing || (time - last.time < GROUP_TIMEOUT && !isReplacement));
    if (splices.length === 1) tree.applyEdit(splices[0], isSameGroup);
    else tree.applySplices(splices);
    this.#lastEdit = { type, time, step: tree.steps[tree.head] };
  }
}

/**
 * Return the type by which consecutive edits are grouped, or "" for an edit, such as a paste, that
 * is undone alone.
 * @param {Transaction} transaction
 */
function getEditType(transaction) {
  if (transaction.isUserEvent("input.type")) return "insert";
  const isDeletion = ["delete.backward", "delete.forward"].some((name) =>
    transaction.isUserEvent(name),
  );
  return isDeletion ? "delete" : "";
}
