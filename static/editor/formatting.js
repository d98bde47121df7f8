// Displays Markdown as formatting, and provides the commands that change it. Delimiters are hidden
// unless the selection's anchor touches their range.

import { Decoration, ViewPlugin } from "@codemirror/view";
import { findWordAt } from "../document/text.js";
import {
  DELIMITERS,
  computeStyleChanges,
  getDelimiterSpans,
  getHeadingLevel,
  parseCharacters,
  parseMarkup,
} from "./markdown.js";

/**
 * @import {EditorState, Line, Range} from "@codemirror/state"
 * @import {EditorView, ViewUpdate} from "@codemirror/view"
 * @import {Markup, Style} from "./markdown.js"
 */

/** How far beyond the viewport a very long line is parsed, in characters. */
const PARSE_MARGIN = 5000;
const STYLE_MARKS = {
  italic: Decoration.mark({ tagName: "em" }),
  bold: Decoration.mark({ tagName: "strong" }),
};
const VISIBLE_DELIMITER = Decoration.mark({ class: "delimiter" });
const HIDDEN_DELIMITER = Decoration.replace({});

/**
 * Return the markup of `line` near `from`..`to`, in document offsets.
 * @param {EditorState} state
 * @param {Line} line
 * @param {number} from
 * @param {number} to
 * @returns {Markup[]}
 */
function findMarkup(state, line, from, to = from) {
  const start = Math.max(line.from, from - PARSE_MARGIN);
  let text = state.sliceDoc(start, Math.min(line.to, to + PARSE_MARGIN));
  // A space before a closing delimiter invalidates it. While the user types there, ignore that.
  const cursor = state.selection.main.head - start;
  if (cursor > 0 && /^ \*+(?![\p{L}\p{N}*"“‘'(])/u.test(text.slice(cursor - 1, cursor + 4))) {
    text = `${text.slice(0, cursor - 1)}x${text.slice(cursor)}`;
  }
  return parseMarkup(text).map(({ style, from, to }) => ({
    style,
    from: start + from,
    to: start + to,
  }));
}

/** @param {EditorView} view */
function buildDecorations({ state, visibleRanges }) {
  const { anchor } = state.selection.main;
  /** @type {Range<Decoration>[]} */
  const ranges = [];
  /** @param {{from: number, to: number}} owner The range whose delimiters are decorated. */
  const getDelimiterDecoration = ({ from, to }) =>
    from <= anchor && anchor <= to ? VISIBLE_DELIMITER : HIDDEN_DELIMITER;

  for (const visible of visibleRanges) {
    for (let offset = visible.from; offset <= visible.to;) {
      const line = state.doc.lineAt(offset);
      const level = offset === line.from ? getHeadingLevel(line.text) : 0;
      if (level) {
        ranges.push(Decoration.line({ class: `heading level-${level}` }).range(line.from));
        ranges.push(getDelimiterDecoration(line).range(line.from, line.from + level + 1));
      }
      for (const markup of findMarkup(state, line, offset, visible.to)) {
        if (markup.to < offset || markup.from > visible.to) continue;
        if (markup.style !== "escape")
          ranges.push(STYLE_MARKS[markup.style].range(markup.from, markup.to));
        for (const { from, to } of getDelimiterSpans(markup)) {
          ranges.push(getDelimiterDecoration(markup).range(from, to));
        }
      }
      offset = line.to + 1;
    }
  }
  return Decoration.set(ranges, true);
}

export const formatting = ViewPlugin.define(
  (view) => ({
    decorations: buildDecorations(view),
    /** @param {ViewUpdate} update */
    update({ docChanged, selectionSet, viewportChanged }) {
      if (docChanged || selectionSet || viewportChanged) this.decorations = buildDecorations(view);
    },
  }),
  { decorations: (plugin) => plugin.decorations },
);

/**
 * Return the italic and bold ranges whose content includes `offset`, outermost first.
 * @param {EditorState} state
 * @param {number} offset
 */
function findEnclosingMarkup(state, offset) {
  return findMarkup(state, state.doc.lineAt(offset), offset).filter(
    ({ style, from, to }) => style !== "escape" && from < offset && offset < to,
  );
}

/**
 * Return whether the text typed at the selection's head would have `style`.
 * @param {EditorState} state
 * @param {Style} style
 */
export function isStyleActive(state, style) {
  return findEnclosingMarkup(state, state.selection.main.head).some(
    (markup) => markup.style === style,
  );
}

/**
 * Toggle `style` for the selection, for the word around the cursor, or else for what is typed next.
 * @param {EditorView} view
 * @param {Style} style
 */
export function toggleStyle(view, style) {
  const { main } = view.state.selection;
  const line = view.state.doc.lineAt(main.head);
  const column = main.head - line.from;
  const word = findWordAt(line.text, column);
  if (!main.empty) toggleRangeStyle(view, main.from, main.to, style);
  else if (word && word.from < column)
    toggleRangeStyle(view, line.from + word.from, line.from + word.to, style);
  else toggleTypingStyle(view, style);
}

/**
 * @param {EditorView} view
 * @param {number} from
 * @param {number} to
 * @param {Style} style
 */
function toggleRangeStyle(view, from, to, style) {
  const { doc, selection } = view.state;
  const lines = [];
  for (let number = doc.lineAt(from).number; number <= doc.lineAt(to).number; number++) {
    lines.push(doc.line(number));
  }
  const isEnabled = lines.some((line) =>
    parseCharacters(line.text).some((character) => {
      const offset = line.from + character.offset;
      return from <= offset && offset < to && !character[style] && character.text.trim();
    }),
  );
  const changes = view.state.changes(
    lines.flatMap((line) =>
      computeStyleChanges(
        line.text,
        { from: from - line.from, to: to - line.from },
        style,
        isEnabled,
      ).map((change) => ({ ...change, from: line.from + change.from, to: line.from + change.to })),
    ),
  );
  view.dispatch({ changes, selection: selection.map(changes), userEvent: "input.format" });
}

/**
 * @param {EditorView} view
 * @param {Style} style
 */
function toggleTypingStyle(view, style) {
  const { state } = view;
  const { head } = state.selection.main;
  const delimiter = DELIMITERS[style];
  const { length } = delimiter;
  const line = state.doc.lineAt(head);
  const [before, after] = [state.sliceDoc(line.from, head), state.sliceDoc(head, line.to)];
  const enclosing = findEnclosingMarkup(state, head).findLast((markup) => markup.style === style);
  const emptyPairLength = before.slice(-4).match(/(?<![^\s\p{P}])\**$/u)?.[0].length ?? 0;
  const isInEmptyPair =
    !enclosing && after.startsWith("*".repeat(emptyPairLength)) && (emptyPairLength & length) > 0;
  /** @param {import("@codemirror/state").ChangeSpec} changes @param {number} anchor */
  const dispatch = (changes, anchor) =>
    view.dispatch({ changes, selection: { anchor }, userEvent: "input.format" });

  if (isInEmptyPair) return dispatch({ from: head - length, to: head + length }, head - length);
  if (!enclosing) return dispatch({ from: head, insert: delimiter + delimiter }, head + length);
  if (/[^*_]/.test(state.sliceDoc(head, enclosing.to))) {
    return toggleRangeStyle(view, enclosing.from, enclosing.to, style);
  }
  // The cursor steps over the closing delimiter, and takes a trailing space with it.
  const space = before.endsWith(" ") ? " " : "";
  dispatch(
    [
      { from: head - space.length, to: head },
      { from: enclosing.to, insert: space },
    ],
    enclosing.to,
  );
}

/**
 * Make the cursor's line a heading, or an ordinary line if it is one.
 * @param {EditorView} view
 */
export function toggleHeading(view) {
  const { selection, doc } = view.state;
  const { from, text } = doc.lineAt(selection.main.head);
  const level = getHeadingLevel(text);
  const changes = view.state.changes(
    level ? { from, to: from + level + 1 } : { from, insert: "# " },
  );
  view.dispatch({ changes, selection: selection.map(changes, 1), userEvent: "input.format" });
}

/**
 * Insert a line break. Emphasis cannot span lines, so it is closed before the break and reopened.
 * @param {EditorView} view
 */
export function insertLineBreak(view) {
  const { state } = view;
  let { from, to } = state.selection.main;
  let [closing, opening] = ["", ""];
  for (const markup of from === to ? findEnclosingMarkup(state, from) : []) {
    if (!/[^*_]/.test(state.sliceDoc(to, markup.to))) {
      from = to = Math.max(to, markup.to);
    } else if (!/[^*_]/.test(state.sliceDoc(markup.from, from))) {
      from = to = Math.min(from, markup.from);
    } else {
      const [span] = getDelimiterSpans(markup);
      const delimiter = state.sliceDoc(span.from, span.to);
      [closing, opening] = [delimiter + closing, opening + delimiter];
    }
  }
  // A delimiter beside a space is invalid, so the break replaces such a space.
  if (closing && state.sliceDoc(from - 1, from) === " ") from--;
  if (opening && state.sliceDoc(to, to + 1) === " ") to++;
  const insert = `${closing}\n${opening}`;
  view.dispatch({
    changes: { from, to, insert },
    selection: { anchor: from + insert.length },
    scrollIntoView: true,
    userEvent: "input",
  });
  return true;
}
