// Binds a CodeMirror view to the open document. The document tree owns the text and the undo
// history: each user transaction is applied to the tree, and each change of the tree to the view.

import { Annotation, EditorState } from "@codemirror/state";
import { EditorView } from "@codemirror/view";
import { computeSplice } from "../document/text.js";
import { Signal, coalescePerFrame } from "../signal.js";
import { getElement } from "../views/dom.js";
import { clipboard } from "./clipboard.js";
import { findAndReplace } from "./find.js";
import { formatting } from "./formatting.js";
import { highlightLayers, setHighlights } from "./highlights.js";
import { proseKeymap } from "./keymap.js";
import { useAdoptedStyleSheet } from "./style-sheet.js";
import { createSuggestionExtension, renderSuggestion } from "./suggestion.js";
import { EditRecorder } from "./edit-recorder.js";

/**
 * @import {Transaction} from "@codemirror/state"
 * @import {Highlight} from "./highlights.js"
 * @import {App} from "../main.js"
 */

/** The minimum distance between a revealed offset and the edge of the view, in pixels. */
const SCROLL_MARGIN = 56;
/** Keys that edit text but have multi-character names. Input methods send the last three. */
const EDITING_KEYS = new Set(["Backspace", "Delete", "Dead", "Process", "Unidentified"]);
const CONTENT_ATTRIBUTES = {
  id: "text",
  "aria-label": "Text",
  tabindex: "0",
  spellcheck: "true",
  autocorrect: "on",
  autocapitalize: "sentences",
};

/** Marks a transaction that copies the tree's state to the view. */
const fromTree = Annotation.define();

export class Editor {
  /** Emits when the text, the selection or their position on screen changes. */
  moved = new Signal();
  scroller = getElement("scroller");

  #store;
  #controller;
  #suggester;
  #recorder = new EditRecorder();
  /** The state of the tree that the view displays. */
  #displayed;
  #isApplyingEdit = false;
  #lastScrollTop = 0;

  /** @param {App} app */
  constructor({ store, controller, suggester }) {
    this.#store = store;
    this.#controller = controller;
    this.#suggester = suggester;
    this.#displayed = this.#getTreeSnapshot();
    useAdoptedStyleSheet();
    this.view = new EditorView({
      parent: getElement("editor"),
      state: this.#createState(),
      dispatchTransactions: (transactions) => this.#applyTransactions(transactions),
    });
    /** The contenteditable element. It holds only the lines near the viewport. */
    this.root = this.view.contentDOM;
    this.scroller.addEventListener("scroll", () => {
      this.#lastScrollTop = this.scroller.scrollTop;
      this.moved.emit();
    });
    this.root.addEventListener("focus", () => {
      // CodeMirror does not update the DOM selection while unfocused, so a stream leaves it stale.
      if (!this.root.matches(":active")) this.focusUnlessTouch();
      this.#revealCursorAfterFocus();
    });
    new ResizeObserver(() => this.moved.emit()).observe(this.scroller);
    for (const { changed } of [store, controller]) changed.listen(() => this.#syncFromTree());
    suggester.changed.listen(coalescePerFrame(() => renderSuggestion(this.view, suggester)));
    this.moved.listen(coalescePerFrame(() => this.#renderInactiveCursor()));
    this.scrollIntoView();
  }

  focus() {
    this.view.focus();
  }

  /** Focus the text, except on a touch screen, where the keyboard would cover half the page. */
  focusUnlessTouch() {
    if (!matchMedia("(pointer: coarse)").matches) this.focus();
  }

  /**
   * Insert `markdown` at `offset`, or else in place of the selection, as one undoable edit.
   * @param {string} markdown
   * @param {number} [offset]
   */
  insertText(markdown, offset) {
    const { from, to } =
      offset === undefined ? this.view.state.selection.main : { from: offset, to: offset };
    this.view.dispatch({
      changes: { from, to, insert: markdown },
      selection: { anchor: from + markdown.length },
      scrollIntoView: true,
    });
  }

  /**
   * Return the text offset nearest to `point`, which is in viewport coordinates.
   * @param {{x: number, y: number}} point
   */
  getOffsetAt(point) {
    return this.view.posAtCoords(point, false);
  }

  /**
   * Return the screen rectangle of `offset`, or null if it is outside the visible area.
   * @param {number} offset
   * @param {-1 | 1} side At a line wrap, -1 selects the earlier row and 1 the later.
   */
  getVisibleRect(offset, side = 1) {
    const rect = this.view.coordsAtPos(offset, side);
    const { top, bottom } = this.scroller.getBoundingClientRect();
    return rect && rect.bottom > top && rect.top < bottom ? rect : null;
  }

  /**
   * Return the range of text in the visible area, extended by `margin` pixels at both ends.
   * @param {number} margin
   */
  getVisibleSpan(margin) {
    const { left, right, top, bottom } = this.scroller.getBoundingClientRect();
    const from = this.getOffsetAt({ x: left, y: top - margin });
    return { from, to: Math.max(from, this.getOffsetAt({ x: right, y: bottom + margin })) };
  }

  /**
   * Replace the highlights of `layer`.
   * @param {string} layer
   * @param {Highlight[]} highlights
   */
  setHighlights(layer, highlights) {
    setHighlights(this.view, layer, highlights);
  }

  /**
   * Focus the text if `event`, a key press elsewhere, would edit it, so that the browser sends the
   * input here. Return whether the focus moved.
   * @param {KeyboardEvent} event
   */
  redirectTyping(event) {
    const { key, ctrlKey, metaKey } = event;
    const isShortcut = (ctrlKey || metaKey) && !event.getModifierState("AltGraph");
    const isTyping = isShortcut
      ? /^[vx]$/i.test(key)
      : [...key].length === 1 || EDITING_KEYS.has(key);
    if (isTyping) this.focus();
    return isTyping;
  }

  /** Scroll by the minimum distance that makes `offset` visible. */
  scrollIntoView(offset = this.view.state.selection.main.head) {
    this.view.dispatch({ effects: EditorView.scrollIntoView(offset) });
    // This forces the scroll now. Deferred to the next frame, it would undo the user's scrolling.
    this.view.coordsAtPos(offset);
  }

  #createState() {
    const { text, selection } = this.#store.tree;
    return EditorState.create({
      doc: text,
      selection: { anchor: selection.anchor, head: selection.focus },
      extensions: [
        // By default "\r\n" would count as one character, and offsets would differ from the tree's.
        EditorState.lineSeparator.of("\n"),
        EditorView.lineWrapping,
        EditorView.perLineTextDirection.of(true),
        EditorView.contentAttributes.of(CONTENT_ATTRIBUTES),
        EditorView.scrollMargins.of(() => {
          const margin = Math.min(SCROLL_MARGIN, this.scroller.clientHeight / 4);
          return { top: margin, bottom: margin };
        }),
        EditorView.updateListener.of(
          ({ docChanged, selectionSet, geometryChanged, viewportChanged }) => {
            if (docChanged || selectionSet || geometryChanged || viewportChanged) this.moved.emit();
          },
        ),
        EditorView.domEventHandlers({
          beforeinput: (event) => this.#handleNativeUndo(event),
          compositionstart: () => this.#controller.dismiss(),
        }),
        createSuggestionExtension(this.#suggester),
        proseKeymap,
        clipboard,
        formatting,
        highlightLayers,
        findAndReplace,
      ],
    });
  }

  #getTreeSnapshot() {
    const { tree } = this.#store;
    return { tree, text: tree.text, head: tree.head, remoteChangeCount: tree.remoteChangeCount };
  }

  /** @param {readonly Transaction[]} transactions */
  #applyTransactions(transactions) {
    const { tree } = this.#store;
    const edits = transactions.filter((one) => one.docChanged && !one.annotation(fromTree));
    this.#isApplyingEdit = true;
    try {
      this.view.update(transactions);
      if (edits.length) this.#controller.dismiss();
      for (const edit of edits) this.#recorder.recordTransaction(tree, edit);
    } finally {
      this.#isApplyingEdit = false;
    }
    if (!transactions.some(({ docChanged, selection }) => docChanged || selection)) return;
    const { anchor, head } = this.view.state.selection.main;
    tree.selection = { anchor, focus: head };
    this.#displayed = this.#getTreeSnapshot();
    this.#suggester.handleChange(edits.length > 0 && this.view.hasFocus);
    this.moved.emit();
  }

  #syncFromTree() {
    if (this.#isApplyingEdit) return;
    const [previous, current] = [this.#displayed, this.#getTreeSnapshot()];
    const { tree, text } = current;
    this.#displayed = current;
    if (tree !== previous.tree) {
      this.#suggester.dismiss();
      this.view.setState(this.#createState());
      this.scrollIntoView();
      return this.moved.emit();
    }
    const { anchor, focus } = tree.selection;
    const { main } = this.view.state.selection;
    const hasMovedHead = current.head !== previous.head;
    const isSameSelection = main.anchor === anchor && main.head === focus;
    if (!hasMovedHead && text === previous.text && isSameSelection) return;

    const isRemote = current.remoteChangeCount !== previous.remoteChangeCount;
    const shouldScroll = !isRemote && (hasMovedHead || this.#isFollowingStream());
    const { at, removed, text: insert } = computeSplice(previous.text, text);
    this.view.dispatch({
      changes: { from: at, to: at + removed, insert },
      selection: { anchor, head: focus },
      annotations: fromTree.of(true),
    });
    if (shouldScroll) this.scrollIntoView();
  }

  /** Return whether the cursor is at the end of a stream and visible, before the view updates. */
  #isFollowingStream() {
    const { steps, head, cursor, selected } = this.#store.tree;
    const { tokens, at, text } = steps[head];
    if (!tokens || selected || cursor !== at + text.length) return false;
    return this.getVisibleRect(this.view.state.selection.main.head) !== null;
  }

  /**
   * Route the Undo and Redo of the browser's menus to the tree.
   * @param {InputEvent} event
   */
  #handleNativeUndo({ inputType }) {
    if (inputType !== "historyUndo" && inputType !== "historyRedo") return false;
    // The browser has one undo stack per page, so another field's undo can also arrive here.
    if (this.view.hasFocus) {
      this.#controller.traverseHistory(inputType === "historyUndo" ? "undo" : "redo");
    }
    return true;
  }

  /** Scroll back to the cursor if focusing the text with Tab made the browser scroll to its top. */
  #revealCursorAfterFocus() {
    const [scrollTop, { selection }] = [this.#lastScrollTop, this.view.state];
    const isCursorVisible = () => this.getVisibleRect(selection.main.head) !== null;
    requestAnimationFrame(() => {
      const hasJumped = scrollTop > 0 && this.scroller.scrollTop === 0;
      if (hasJumped && this.view.state.selection.eq(selection) && !isCursorVisible()) {
        this.scrollIntoView();
      }
    });
  }

  /** Position the marker that shows where Write inserts while the text is not focused. */
  #renderInactiveCursor() {
    const marker = getElement("inactive-cursor");
    const rect = this.view.coordsAtPos(this.view.state.selection.main.to);
    marker.hidden = !rect;
    if (!rect) return;
    const origin = this.root.getBoundingClientRect();
    marker.style.translate = `${rect.left - origin.left}px ${rect.top - origin.top}px`;
    marker.style.height = `${rect.bottom - rect.top}px`;
  }
}
