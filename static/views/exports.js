// Exports the document as a file, and the last generation as code.

import { serializeDocument } from "../document/serialization.js";
import { stripMarkup } from "../editor/markdown.js";
import { formatAsCurl, formatAsPython } from "../generation/code-snippets.js";
import { getElement, downloadFile, setText } from "./dom.js";

/** @import {App} from "../main.js" */

/** @param {App} app */
export function bindExports({ connection, store, controller }) {
  const menu = getElement("export-menu");
  const exportTree = () =>
    downloadFile(`${store.tree.name}.json`, JSON.stringify(serializeDocument(store.tree)));
  getElement("export-json").onclick = getElement("rescue").onclick = exportTree;
  getElement("export-markdown").onclick = () =>
    downloadFile(`${store.tree.name}.md`, store.tree.text);
  getElement("export-plain").onclick = () =>
    downloadFile(`${store.tree.name}.txt`, store.tree.text.split("\n").map(stripMarkup).join("\n"));
  getElement("copy-curl").onclick = () => copySnippet("curl", formatAsCurl);
  getElement("copy-python").onclick = () => copySnippet("Python", formatAsPython);
  menu.addEventListener("click", ({ target }) => target === menu || menu.hidePopover());
  function renderCopyButtons() {
    for (const id of ["copy-curl", "copy-python"]) {
      getElement(id, HTMLButtonElement).disabled = !controller.lastGeneration?.tokenCount;
    }
  }
  for (const { changed } of [controller, store]) changed.listen(renderCopyButtons);
  renderCopyButtons();

  /**
   * @param {string} language
   * @param {typeof formatAsCurl} formatSnippet
   */
  async function copySnippet(language, formatSnippet) {
    if (!controller.lastGeneration) return;
    const code = formatSnippet(
      controller.lastGeneration,
      new URL("predict", location.href).href,
      connection.hasApiKey,
    );
    setText(getElement("code-heading"), `The last generation, in ${language}`);
    setText(getElement("code"), code);
    getElement("code-steered").hidden = !controller.lastGeneration.hasDiverged;
    let outcome = "Copied to the clipboard.";
    try {
      await navigator.clipboard.writeText(code);
    } catch {
      outcome = "This browser keeps the clipboard closed here. Select the code to copy it.";
    }
    setText(getElement("code-outcome"), outcome);
    getElement("snippet", HTMLDialogElement).showModal();
  }
}
