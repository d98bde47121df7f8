// CodeMirror's standard keys, without the behaviour that suits source code only.

import { deleteCharBackwardStrict, standardKeymap } from "@codemirror/commands";
import { EditorSelection } from "@codemirror/state";
import { EditorView, keymap } from "@codemirror/view";
import { insertLineBreak } from "./formatting.js";

/**
 * Return a command that moves the selection's head to the start of its visual line.
 * @param {boolean} keepsAnchor
 */
function createHomeCommand(keepsAnchor) {
  return (/** @type {EditorView} */ view) => {
    const { main } = view.state.selection;
    const cursor = view.moveToLineBoundary(main, false);
    const selection = EditorSelection.create([
      keepsAnchor ? EditorSelection.range(main.anchor, cursor.head) : cursor,
    ]);
    view.dispatch({ selection, scrollIntoView: true, userEvent: "select" });
    return true;
  };
}

/**
 * Apply typing over a selection directly. Left to the browser, it would join the lines with styled
 * markup, which the Content-Security-Policy blocks.
 * @param {InputEvent} event
 * @param {EditorView} view
 */
function handleTypingOverSelection({ inputType, data, isComposing }, view) {
  const { state } = view;
  if (inputType !== "insertText" || !data || isComposing || state.selection.main.empty)
    return false;
  view.dispatch(state.replaceSelection(data), { scrollIntoView: true, userEvent: "input.type" });
  return true;
}

export const proseKeymap = [
  keymap.of([
    // The standard Enter copies indentation, Backspace deletes a level of it, and Home skips it.
    { key: "Enter", run: insertLineBreak, shift: insertLineBreak },
    { key: "Backspace", run: deleteCharBackwardStrict, shift: deleteCharBackwardStrict },
    { key: "Home", run: createHomeCommand(false), shift: createHomeCommand(true) },
    ...standardKeymap,
  ]),
  EditorView.domEventHandlers({ beforeinput: handleTypingOverSelection }),
];
