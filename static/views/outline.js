// The outline of the document's headings, and the word count.

import { EditorView } from "@codemirror/view";
import { OutlineBuilder, countWords } from "../editor/outline.js";
import { coalesceWithTimer } from "../signal.js";
import { createElement, formatCount, getElement, setText } from "./dom.js";

/** @import {Section} from "../editor/outline.js" */

/** The minimum interval between updates, in ms. */
const UPDATE_INTERVAL = 200;

/**
 * @param {import("../main.js").App} app
 * @param {import("../editor/editor.js").Editor} editor
 */
export function bindOutline({ store }, editor) {
  const list = getElement("outline-list");
  const builder = new OutlineBuilder();
  let renderedText = /** @type {string | null} */ (null);
  /** @type {Section[]} */
  let sections = [];

  function render() {
    const { text, selected } = store.tree;
    if (text !== renderedText) {
      [renderedText, sections] = [text, builder.computeSections(text)];
      renderHeadings(sections.slice(1));
    }
    const total = formatCount(
      sections.reduce((sum, { wordCount }) => sum + wordCount, 0),
      "word",
    );
    const selectedCount = selected ? `${countWords(selected).toLocaleString("en")} of ` : "";
    setText(getElement("word-count"), text ? selectedCount + total : "");

    const { from, to } = editor.getVisibleSpan(0);
    const { cursor } = store.tree;
    const position = from <= cursor && cursor <= to ? cursor : (from + to) / 2;
    const currentIndex = sections.findLastIndex(({ offset }) => offset <= position) - 1;
    for (const [index, button] of [...list.children].entries()) {
      const isCurrent = index === currentIndex;
      if (isCurrent && button.ariaCurrent !== "true") button.scrollIntoView({ block: "nearest" });
      button.ariaCurrent = String(isCurrent);
    }
  }

  /** @param {Section[]} headings */
  function renderHeadings(headings) {
    getElement("outline-hint").hidden = headings.length > 0;
    while (list.children.length > headings.length) list.lastElementChild?.remove();
    while (list.children.length < headings.length) list.append(createEntry(list.children.length));
    for (const [index, { level, title }] of headings.entries()) {
      // A heading's count includes its subsections.
      let { wordCount } = headings[index];
      for (let next = index + 1; headings[next]?.level > level; next++)
        wordCount += headings[next].wordCount;
      const entry = list.children[index];
      entry.className = `level-${level}`;
      setText(entry.children[0], title || "Untitled");
      setText(entry.children[1], wordCount.toLocaleString("en"));
    }
  }

  /** @param {number} index */
  function createEntry(index) {
    const button = createElement(
      "button",
      {},
      createElement("span"),
      createElement("small", { title: "Words" }),
    );
    button.onclick = () => {
      render(); // The offsets may be out of date.
      const { offset } = sections[index + 1] ?? sections[0];
      const { to: lineEnd } = editor.view.state.doc.lineAt(offset);
      editor.view.dispatch({
        selection: { anchor: lineEnd },
        effects: EditorView.scrollIntoView(offset, { y: "start" }),
      });
      editor.focusUnlessTouch();
    };
    return button;
  }

  editor.moved.listen(coalesceWithTimer(UPDATE_INTERVAL, render));
  render();
}
