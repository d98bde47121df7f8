// Find and replace. The browser's own search sees only the lines near the viewport.

import {
  SearchQuery,
  closeSearchPanel,
  findNext,
  findPrevious,
  openSearchPanel,
  replaceAll,
  replaceNext,
  search,
  setSearchQuery,
} from "@codemirror/search";
import { EditorView, panels } from "@codemirror/view";
import { coalesceWithTimer } from "../signal.js";
import { formatCount, getElement, setText } from "../views/dom.js";

/** @import {Panel} from "@codemirror/view" */

/** The delay before matches are counted again, in ms. */
const COUNT_DELAY = 100;
/** A longer selection is not copied to the search field. */
const MAX_PREFILL_LENGTH = 100;

// CodeMirror detaches the panel while it is closed, so its elements are looked up once.
const panel = getElement("find");
const searchField = getElement("find-text", HTMLInputElement);
const replacementField = getElement("find-replacement", HTMLInputElement);
const caseCheckbox = getElement("find-case", HTMLInputElement);
const wordsCheckbox = getElement("find-words", HTMLInputElement);
const status = getElement("find-status");
const BUTTON_COMMANDS = new Map([
  [getElement("find-next"), findNext],
  [getElement("find-previous"), findPrevious],
  [getElement("replace-next"), replaceNext],
  [getElement("close-find"), closeSearchPanel],
]);
const replaceAllButton = getElement("replace-all");

export const findAndReplace = [
  panels({ topContainer: getElement("editor-panels") }),
  search({
    createPanel,
    scrollToMatch: (range) => EditorView.scrollIntoView(range, { y: "center" }),
  }),
];

/**
 * Open the panel, with the selection as its search text if there is one.
 * @param {EditorView} view
 */
export function openFindPanel(view) {
  const { from, to } = view.state.selection.main;
  const selected = to - from <= MAX_PREFILL_LENGTH ? view.state.sliceDoc(from, to) : "";
  if (selected && !selected.includes("\n")) searchField.value = selected;
  openSearchPanel(view);
  view.dispatch({ effects: setSearchQuery.of(createQuery()) });
  searchField.focus();
  searchField.select();
}

/** Return a query for the literal search text, in which straight and curly quotes are equal. */
function createQuery() {
  const pattern = searchField.value
    .replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")
    .replace(/['‘’]/g, "['‘’]")
    .replace(/["“”]/g, '["“”]');
  return new SearchQuery({
    search: pattern,
    replace: replacementField.value.replaceAll("$", "$$$$"),
    regexp: true,
    literal: true,
    caseSensitive: caseCheckbox.checked,
    wholeWord: wordsCheckbox.checked,
  });
}

/** @param {EditorView} view */
function findMatches({ state }) {
  return searchField.value ? [...Iterator.from(createQuery().getCursor(state))] : [];
}

/**
 * @param {EditorView} view
 * @returns {Panel}
 */
function createPanel(view) {
  /** The result of Replace all, which is displayed until the next update. */
  let result = "";
  const renderStatusSoon = coalesceWithTimer(COUNT_DELAY, () => {
    const matches = findMatches(view);
    const { main } = view.state.selection;
    const position = matches.findIndex(({ from, to }) => from === main.from && to === main.to) + 1;
    const count = matches.length ? formatCount(matches.length, "match", "matches") : "No matches";
    setText(
      status,
      result || (searchField.value && (position ? `${position} of ${count}` : count)),
    );
  });
  /** @param {(view: EditorView) => boolean} command */
  const runCommand = (command) =>
    (searchField.value || command === closeSearchPanel) && command(view);

  for (const [button, command] of BUTTON_COMMANDS) button.onclick = () => runCommand(command);
  replaceAllButton.onclick = () => {
    const matchCount = findMatches(view).length;
    if (runCommand(replaceAll)) result = `Replaced ${formatCount(matchCount, "match", "matches")}`;
  };
  panel.oninput = () => view.dispatch({ effects: setSearchQuery.of(createQuery()) });
  panel.onkeydown = (event) => {
    if (
      event.key !== "Enter" ||
      event.isComposing ||
      event.ctrlKey ||
      event.metaKey ||
      event.altKey
    )
      return;
    if (event.target === searchField) runCommand(event.shiftKey ? findPrevious : findNext);
    if (event.target === replacementField) runCommand(replaceNext);
  };
  panel.hidden = false;
  return {
    dom: panel,
    top: true,
    update({ docChanged, selectionSet, transactions }) {
      const isNewQuery = transactions.some(({ effects }) =>
        effects.some((effect) => effect.is(setSearchQuery)),
      );
      if (!docChanged && !selectionSet && !isNewQuery) return;
      result = "";
      renderStatusSoon();
    },
  };
}
