// The Documents dialog: create, open, import, export, delete and restore documents.

import { exportLibrary, importLibrary } from "../document/library-file.js";
import { readJsonFile } from "../document/serialization.js";
import {
  createElement,
  downloadFile,
  getElement,
  getErrorMessage,
  openDialog,
  setText,
} from "./dom.js";
import { importManuscript } from "./manuscript-files.js";

/**
 * @import {DiskSummary} from "../api/documents-client.js"
 * @import {Summary} from "../document/document-store.js"
 * @import {ImportResult} from "../document/library-file.js"
 * @import {App} from "../main.js"
 * @import {Editor} from "../editor/editor.js"
 */

const DATE_FORMAT = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });

/**
 * @param {App} app
 * @param {Editor} editor
 */
export function showDocuments(app, editor) {
  const { store, controller } = app;
  const dialog = getElement("documents", HTMLDialogElement);
  const picker = getElement("file", HTMLInputElement);
  const { client, synchronizer } = store;
  /** The data that the lists show. Rebuilding them unchanged would discard the keyboard focus. */
  let renderedData = "";

  /** Show the outcome of the latest action, replacing the previous one. */
  function showOutcome({ message = "", error = "" }) {
    setText(getElement("documents-outcome"), message);
    setText(getElement("documents-fault"), error);
  }

  function closeDialog() {
    dialog.close();
    editor.focus();
  }

  /**
   * Run `action`, and then update the lists. If it throws, show `errorPrefix` and the cause.
   * @param {string} errorPrefix
   * @param {() => Promise<unknown>} action
   */
  async function runAction(errorPrefix, action) {
    showOutcome({});
    await action().catch((error) =>
      showOutcome({ error: `${errorPrefix} ${getErrorMessage(error)}` }),
    );
    if (!dialog.open) return;
    await store.refreshListing();
    await renderLists();
    if (!dialog.contains(document.activeElement)) getElement("new").focus();
  }

  /** @param {File} file */
  async function importFile(file) {
    if (!/\.json$/i.test(file.name)) {
      if (await importManuscript(app, file)) closeDialog();
      return;
    }
    const imported = await readJsonFile(file);
    if (!Array.isArray(imported)) {
      store.createDocument(imported);
      return closeDialog();
    }
    showOutcome(describeImport(await importLibrary(store, imported)));
  }

  async function exportAll() {
    const { json, documentCount, unreadableNames } = await exportLibrary(store);
    downloadFile("Playground documents.json", json);
    const errors = unreadableNames.map((name) => `“${name}” could not be read, and was left out.`);
    showOutcome({ message: `Exported ${formatCount(documentCount)}.`, error: errors.join(" ") });
  }

  /**
   * @param {string} label
   * @param {string} name The document's.
   * @param {() => void} onclick
   */
  function createRowButton(label, name, onclick) {
    const properties = { className: "quiet", ariaLabel: `${label} ${name}`, onclick };
    return createElement("button", properties, label);
  }

  /** @param {Summary} summary */
  function createDocumentRow({ id, name, updated, isOnDisk }) {
    const location = client.hasToken && !isOnDisk ? "Not on disk · " : "";
    const openButton = createElement(
      "button",
      { className: "entry", ariaCurrent: String(id === store.current.id) },
      createElement("span", {}, name),
      createElement("small", {}, location + DATE_FORMAT.format(updated)),
    );
    openButton.onclick = () =>
      runAction(`“${name}” could not be opened.`, () => store.openDocument(id).then(closeDialog));
    const deleteButton = createRowButton("Delete", name, () => {
      const question = `Delete “${name}” and all its branches from this browser? This cannot be undone.`;
      if (!client.hasToken && !confirm(question)) return;
      runAction(`“${name}” was not deleted.`, async () => {
        await store.deleteDocument(id);
        if (client.hasToken) showOutcome({ message: `Moved “${name}” to the trash.` });
      });
    });
    return createElement("li", {}, openButton, deleteButton);
  }

  /** @param {DiskSummary} summary */
  function createTrashRow({ id, name }) {
    const restoreButton = createRowButton("Restore", name, () =>
      runAction(`“${name}” was not restored.`, () => client.restoreDocument(id)),
    );
    const purgeButton = createRowButton("Erase", name, () => {
      if (!confirm(`Erase “${name}” and all its branches? This cannot be undone.`)) return;
      runAction(`“${name}” was not erased.`, () => client.purgeDocument(id));
    });
    return createElement("li", {}, createElement("span", {}, name), restoreButton, purgeButton);
  }

  async function renderLists() {
    const summaries = await store.listDocuments();
    const { trash = [], unreadable = [] } = synchronizer.listing ?? {};
    const data = JSON.stringify([summaries, trash, unreadable, store.current.id, client.hasToken]);
    if (data === renderedData) return;
    renderedData = data;
    getElement("document-list").replaceChildren(...summaries.map(createDocumentRow));
    getElement("trash-list").replaceChildren(...trash.map(createTrashRow));
    getElement("trash").hidden = !trash.length;
    setText(getElement("trash-heading"), `Trash (${trash.length})`);
    const errors = unreadable.map(({ file, message }) => `${file} cannot be read. ${message}`);
    setText(getElement("unreadable-files"), errors.join("\n"));
  }

  store.statusChanged.listen(() => dialog.open && renderLists());
  getElement("show-documents").onclick = async () => {
    controller.stop();
    showOutcome({});
    await store.refreshListing();
    await renderLists();
    openDialog(dialog, getElement("new"));
    dialog.scrollTop = 0;
  };
  getElement("new").onclick = () => {
    store.createDocument();
    closeDialog();
  };
  getElement("export-all").onclick = () => runAction("The documents were not exported.", exportAll);
  getElement("import").onclick = () => picker.click();
  picker.onchange = () => {
    const [file] = picker.files ?? [];
    picker.value = "";
    if (file) runAction(`${file.name} was not imported.`, () => importFile(file));
  };
}

/**
 * Count the documents by outcome, and add a line for each one that differs from the file's.
 * @param {ImportResult[]} results
 */
function describeImport(results) {
  const [addedCount, changedCount, unchangedCount] = ["added", "changed", "unchanged"].map(
    (expected) => results.filter(({ outcome }) => outcome === expected).length,
  );
  const counts = `Added ${formatCount(addedCount)}, changed ${changedCount}, and left ${unchangedCount} unchanged.`;
  const [lines, errors] = [[counts], /** @type {string[]} */ ([])];
  for (const { name, outcome, details } of results) {
    if (outcome === "failed") errors.push(`“${name}” was not imported. ${details.join(" ")}`);
    else if (details.length) lines.push(`“${name}”: ${details.join(" ")}`);
  }
  return { message: lines.join("\n"), error: errors.join("\n") };
}

/** @param {number} documentCount */
function formatCount(documentCount) {
  return documentCount === 1 ? "1 document" : `${documentCount} documents`;
}
