// The Rewrite button and its field next to a selection, and the highlight on the range being rewritten.

import { searchPanelOpen } from "@codemirror/search";
import { coalescePerFrame } from "../signal.js";
import { getElement, setText } from "./dom.js";

/**
 * @param {import("../main.js").App} app
 * @param {import("../editor/editor.js").Editor} editor
 */
export function bindRewriteButton({ store, controller, direction }, editor) {
  const popup = getElement("selection-popup");
  const errorElement = getElement("rewrite-fault");
  const field = getElement("rewrite-direction", HTMLInputElement);
  let isDragging = false;
  let renderedSelection = { anchor: 0, focus: 0 };

  function render() {
    const { selection, selected, cursor } = store.tree;
    const hasMoved =
      selection.anchor !== renderedSelection.anchor || selection.focus !== renderedSelection.focus;
    renderedSelection = selection;
    const error =
      controller.requestError?.code === "rewrite" ? controller.requestError.message : "";
    const isNewError = error !== "" && error !== errorElement.textContent;
    setText(errorElement, error);
    if (error && hasMoved) controller.dismiss();
    if (hasMoved) field.value = "";
    field.hidden = !direction.isSupported;

    const span = controller.rewrite?.target.span;
    getElement("sheet").classList.toggle("rewriting", Boolean(span));
    const highlights = span ? [{ ...span, className: "rewrite-target" }] : [];
    // The browser hides the selection while another field has the focus.
    if (!span && selected && document.activeElement === field) {
      highlights.push({ from: cursor - selected.length, to: cursor, className: "selected" });
    }
    editor.setHighlights("rewrite", highlights);

    // Find selects each match, which is no request to rewrite it.
    const isSearching = searchPanelOpen(editor.view.state) && !editor.view.hasFocus && !error;
    const isHidden = isDragging || isSearching || controller.candidateType || !selected.trim();
    const end = cursor - (selected.length - selected.trimEnd().length);
    const rect = isHidden ? null : editor.view.coordsAtPos(end, -1);
    popup.hidden = !rect;
    if (!rect) return;
    const origin = editor.root.getBoundingClientRect();
    const left = Math.min(rect.right, origin.right) - origin.left - popup.offsetWidth;
    popup.style.translate = `${Math.max(left, 0)}px ${rect.bottom - origin.top}px`;
    if (isNewError) popup.scrollIntoView({ block: "nearest" });
  }

  const renderSoon = coalescePerFrame(render);
  editor.moved.listen(renderSoon);
  field.onfocus = field.onblur = renderSoon;
  field.onkeydown = (event) => {
    if (event.key !== "Enter" || event.ctrlKey || event.metaKey || event.isComposing) return;
    event.preventDefault();
    getElement("rewrite").click();
    editor.focusUnlessTouch();
  };
  controller.changed.listen(() => {
    // An error refers to the current selection, even if no frame has rendered that yet.
    renderedSelection = store.tree.selection;
    renderSoon();
  });
  // During a drag, the button would be under the pointer.
  editor.root.addEventListener("pointerdown", () => (isDragging = true));
  for (const type of ["pointerup", "pointercancel", "contextmenu"]) {
    addEventListener(type, () => {
      isDragging = false;
      renderSoon();
    });
  }
}
