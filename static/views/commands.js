// The table of commands, from which the buttons, the key bindings and the shortcut list are built.

import { closeSearchPanel } from "@codemirror/search";
import { openFindPanel } from "../editor/find.js";
import { isStyleActive, toggleHeading, toggleStyle } from "../editor/formatting.js";
import { coalescePerFrame } from "../signal.js";
import { IS_APPLE, createElement, getElement, isTextField, setText } from "./dom.js";
import { traverseFieldHistory } from "./field-history.js";

/**
 * @import {Editor} from "../editor/editor.js"
 * @import {App} from "../main.js"
 * @import {AlternativesCard} from "./alternatives-card.js"
 *
 * @typedef {object} Command
 * @property {string} description
 * @property {string[]} keys "Mod" is Ctrl, or ⌘ on Apple keyboards.
 * @property {() => void} run
 * @property {string} [buttonId]
 * @property {() => boolean} [isEnabled]
 * @property {boolean} [ignoresDoubleClick] Whether a second click would undo the first.
 * @property {(field: EventTarget) => boolean} [runInField] Replaces `run` while a text field has
 *   the focus, and returns whether it handled the key.
 */

/** Keys that the panels handle themselves. */
const PANEL_KEYS = [
  ["Accept a suggestion", "Tab"],
  ["Accept its next word", IS_APPLE ? "⌥ →" : "Ctrl →"],
  ["Among alternatives: another token, another choice", "← → ↑ ↓"],
  ["Among branches or rewrites: pick one", "1 … 9"],
  ["In the tree: previous and next row, parent and child", "↑ ↓ ← →"],
];
const STYLES = /** @type {const} */ (["italic", "bold"]);

/**
 * @param {App} app
 * @param {Editor} editor
 * @param {AlternativesCard} alternatives
 * @returns {Command[]}
 */
function createCommands(
  { controller, store, connection, ensemble, suggester },
  editor,
  alternatives,
) {
  const { view } = editor;
  const isReady = () => connection.state === "open" && ensemble.models.length > 0;
  function handleEscape() {
    if (alternatives.isOpen) return alternatives.close();
    alternatives.close(); // Cancels a card that is still loading.
    suggester.dismiss();
    if (controller.isRunning) return controller.stop();
    if (!controller.candidateType) closeSearchPanel(view);
    controller.dismiss();
    if (!document.querySelector(":popover-open")) editor.focus();
  }
  /** @param {() => void} edit */
  const withFocus = (edit) => () => {
    editor.focus();
    edit();
  };
  return [
    {
      description: "Write at the cursor",
      keys: ["Mod+Enter"],
      buttonId: "write",
      ignoresDoubleClick: true,
      isEnabled: isReady,
      run: () => (controller.isRunning ? controller.stop() : controller.generateAtCursor()),
    },
    {
      description: "Say what happens next",
      keys: ["Mod+D"],
      run: () => getElement("direction").focus(),
    },
    {
      description: "Stop, close what is open, or go back to the text",
      keys: ["Escape"],
      run: handleEscape,
    },
    {
      description: "Replace the last continuation, or those on offer",
      keys: ["Mod+Shift+Enter"],
      buttonId: "again",
      isEnabled: () => isReady() && controller.canRegenerate,
      run: () => controller.regenerate(),
    },
    {
      description: "Several continuations side by side",
      keys: ["Alt+Enter"],
      buttonId: "branch",
      isEnabled: isReady,
      run: () => controller.generateBranches(),
    },
    {
      description: "Each voice alone beside the blend",
      keys: ["Mod+E"],
      buttonId: "compare",
      isEnabled: isReady,
      run: () => controller.compareModels(),
    },
    {
      description: "Other words for the selection",
      keys: ["Mod+J"],
      buttonId: "rewrite",
      isEnabled: () => isReady() && store.tree.selected.trim() !== "",
      run: () => {
        editor.scrollIntoView(store.tree.cursor);
        controller.rewriteSelection(getElement("rewrite-direction", HTMLInputElement).value);
      },
    },
    {
      description: "Alternatives to the token at the cursor",
      keys: ["Mod+K"],
      buttonId: "show-alternatives",
      isEnabled: () => isReady() && store.tree.text !== "",
      run: () => alternatives.openAtCursor(),
    },
    ...STYLES.map((style) => ({
      description: { italic: "Italic", bold: "Bold" }[style],
      keys: [`Mod+${style[0].toUpperCase()}`],
      buttonId: style,
      runInField: () => true,
      run: withFocus(() => toggleStyle(view, style)),
    })),
    {
      description: "Chapter heading",
      keys: ["Mod+Shift+H"],
      buttonId: "toggle-heading",
      runInField: () => true,
      run: withFocus(() => toggleHeading(view)),
    },
    {
      description: "Find and replace",
      keys: ["Mod+F"],
      buttonId: "show-find",
      run: () => openFindPanel(view),
    },
    {
      description: "Undo",
      keys: ["Mod+Z"],
      buttonId: "undo",
      runInField: (field) => traverseFieldHistory(field, "undo"),
      isEnabled: () => store.tree.history.undo.length > 0,
      run: () => controller.traverseHistory("undo"),
    },
    {
      description: "Redo",
      keys: ["Mod+Shift+Z", "Mod+Y"],
      buttonId: "redo",
      runInField: (field) => traverseFieldHistory(field, "redo"),
      isEnabled: () => store.tree.history.redo.length > 0,
      run: () => controller.traverseHistory("redo"),
    },
    {
      description: "Keyboard shortcuts",
      keys: ["Mod+/"],
      buttonId: "show-shortcuts",
      run: () => getElement("shortcuts", HTMLDialogElement).showModal(),
    },
  ];
}

/**
 * @param {App} app
 * @param {Editor} editor
 * @param {AlternativesCard} alternatives
 */
export function bindCommands(app, editor, alternatives) {
  const commands = createCommands(app, editor, alternatives);
  const runIfEnabled = (/** @type {Command} */ { isEnabled, run }) =>
    (isEnabled?.() ?? true) && run();

  addEventListener("keydown", (event) => {
    const command = commands.find(({ keys }) => keys.includes(getKeyName(event)));
    if (!command || event.isComposing || document.querySelector("dialog[open]")) return;
    const field = isTextField(event.target) ? event.target : null;
    if (field && command.runInField) {
      if (command.runInField(field)) event.preventDefault();
      return;
    }
    // Commit an option that is still being typed.
    field?.dispatchEvent(new Event("change"));
    if (event.key !== "Escape") event.preventDefault();
    runIfEnabled(command);
  });

  for (const command of commands) {
    if (!command.buttonId) continue;
    const button = getElement(command.buttonId);
    button.title = `${command.description} (${formatKey(command.keys[0])})`;
    // Keep the focus in the text, so that typing can continue after a click.
    button.onmousedown = (event) => {
      if (editor.view.hasFocus && !editor.view.composing) event.preventDefault();
    };
    button.onclick = ({ detail }) =>
      (command.ignoresDoubleClick && detail > 1) || runIfEnabled(command);
  }

  function renderButtons() {
    for (const { buttonId, isEnabled } of commands) {
      if (buttonId && isEnabled) getElement(buttonId).ariaDisabled = String(!isEnabled());
    }
    const { isRunning } = app.controller;
    setText(getElement("write-label"), isRunning ? "Stop" : "Write");
    setText(getElement("write-key"), formatKey(isRunning ? "Escape" : "Mod+Enter"));
    document.body.classList.toggle("running", isRunning);
  }
  function renderStyleButtons() {
    for (const style of STYLES)
      getElement(style).ariaPressed = String(isStyleActive(editor.view.state, style));
  }
  for (const { changed } of [app.controller, app.store, app.connection, app.ensemble]) {
    changed.listen(renderButtons);
  }
  editor.moved.listen(renderButtons);
  editor.moved.listen(coalescePerFrame(renderStyleButtons));
  setText(getElement("rewrite-key"), formatKey("Mod+J"));
  renderButtons();

  const commandKeys = commands.map(({ description, keys }) => [description, formatKey(keys[0])]);
  for (const [description, keys] of [...commandKeys, ...PANEL_KEYS]) {
    getElement("shortcut-list").append(
      createElement("dt", {}, description),
      createElement("dd", {}, createElement("kbd", {}, keys)),
    );
  }
}

/**
 * Return the name of the key combination in `event`, such as "Mod+Shift+Z".
 * @param {KeyboardEvent} event
 */
function getKeyName({ key = "", code, ctrlKey, metaKey, shiftKey, altKey }) {
  // On a layout without Latin letters, use the physical key.
  const name = /^[ -~]+$/.test(key) ? key : code?.replace("Key", "");
  const isMod = (IS_APPLE ? metaKey : ctrlKey) || (key === "Enter" && (metaKey || ctrlKey));
  const modifiers = [isMod && "Mod", altKey && "Alt", shiftKey && name !== "/" && "Shift"];
  return [...modifiers, name?.length === 1 ? name.toUpperCase() : name].filter(Boolean).join("+");
}

/** @param {string} keyName */
function formatKey(keyName) {
  const label = keyName.replace("Mod", IS_APPLE ? "⌘" : "Ctrl").replace("Escape", "Esc");
  return label
    .replace("Alt", IS_APPLE ? "⌥" : "Alt")
    .replace("Enter", "↵")
    .replaceAll("+", " ");
}
