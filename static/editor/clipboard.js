// Copy, cut, paste and drop, which keep italics and bold in both directions.

import { EditorView } from "@codemirror/view";
import { normalizeLineBreaks } from "../document/text.js";
import { convertMarkdownToHtml, convertPasteToMarkdown } from "./rich-text.js";

/** VS Code's HTML is syntax highlighting, whose italics and bold are not the text's. */
const VS_CODE_TYPE = "vscode-editor-data";

/**
 * @param {ClipboardEvent} event
 * @param {EditorView} view
 */
function handleCopy({ type, clipboardData }, view) {
  const { from, to } = view.state.selection.main;
  // Without a selection, CodeMirror would copy or cut the whole paragraph.
  if (from === to || !clipboardData) return true;
  const markdown = view.state.sliceDoc(from, to);
  clipboardData.setData("text/plain", markdown);
  clipboardData.setData("text/html", convertMarkdownToHtml(markdown));
  if (type === "cut")
    view.dispatch({ changes: { from, to }, scrollIntoView: true, userEvent: "delete.cut" });
  return true;
}

/**
 * @param {ClipboardEvent} event
 * @param {EditorView} view
 */
function handlePaste({ clipboardData }, view) {
  if (!clipboardData) return false;
  const text = readMarkdown(clipboardData);
  if (text)
    view.dispatch(view.state.replaceSelection(text), {
      scrollIntoView: true,
      userEvent: "input.paste",
    });
  return true;
}

/**
 * @param {DragEvent} event
 * @param {EditorView} view
 */
function handleDrop({ dataTransfer, x, y }, view) {
  // Files are imported by a listener further up. CodeMirror would insert their bytes as UTF-8.
  if (!dataTransfer || dataTransfer.types.includes("Files")) return true;
  // CodeMirror moves text that is dragged within the editor, which has no HTML.
  if (!dataTransfer.getData("text/html")) return false;
  const [from, insert] = [view.posAtCoords({ x, y }, false), readMarkdown(dataTransfer)];
  view.focus();
  view.dispatch({
    changes: { from, insert },
    selection: { anchor: from, head: from + insert.length },
    userEvent: "input.drop",
  });
  return true;
}

/**
 * Remove the HTML that the browser adds, so that the drop inserts the Markdown source.
 * @param {DragEvent} event
 */
function handleDragStart({ dataTransfer }) {
  dataTransfer?.clearData("text/html");
}

/** @param {DataTransfer} transfer */
function readMarkdown(transfer) {
  const text = normalizeLineBreaks(transfer.getData("text/plain"));
  if (transfer.types.includes(VS_CODE_TYPE)) return text;
  return convertPasteToMarkdown(text, transfer.getData("text/html"));
}

export const clipboard = [
  EditorView.clipboardInputFilter.of(normalizeLineBreaks),
  EditorView.domEventHandlers({
    copy: handleCopy,
    cut: handleCopy,
    paste: handlePaste,
    dragstart: handleDragStart,
    drop: handleDrop,
  }),
];
