// Imports Word, RTF, Markdown and text files, also by drag and drop, and exports Word documents.

import { createContents } from "../document/contents.js";
import { normalizeLineBreaks } from "../document/text.js";
import { downloadFile, getElement, getErrorMessage, hasFiles, setText } from "./dom.js";
import { decodeFile } from "./encoding-dialog.js";

/**
 * @import {App} from "../main.js"
 * @import {Editor} from "../editor/editor.js"
 *
 * @typedef {{text: string, omitted: string[]}} Manuscript
 */

/** Plain text without a match is already its own Markdown. */
const MARKUP = /[*_\\]|^#/m;
const LIST_FORMAT = new Intl.ListFormat("en-GB");

/**
 * @param {App} app
 * @param {Editor} editor
 */
export function bindManuscriptFiles(app, editor) {
  const { connection, controller, store } = app;
  // Conversions run one at a time, since they share the encoding dialog.
  let pendingDrop = Promise.resolve();

  /** @param {File} file */
  async function insertFile(file) {
    const { id } = store.current;
    try {
      if (/\.json$/i.test(file.name)) throw new Error("Open it under Documents.");
      const manuscript = await convertFile(app, file);
      if (!manuscript) return;
      if (store.current.id !== id) throw new Error("Another document was opened meanwhile.");
      const { text, cursor } = store.tree;
      editor.insertText(padParagraphs(manuscript.text, text, cursor), cursor);
      editor.focusUnlessTouch();
      reportOmissions(file, manuscript);
    } catch (error) {
      addNotice(`${file.name} was not imported. ${getErrorMessage(error)}`);
    }
  }

  editor.scroller.addEventListener("dragover", (event) => {
    if (hasFiles(event)) event.preventDefault();
  });
  editor.scroller.addEventListener("drop", (event) => {
    if (!hasFiles(event)) return;
    event.preventDefault();
    controller.stop();
    clearNotice();
    // The cursor marks the drop position, and follows any edit made during the conversion.
    editor.view.dispatch({ selection: { anchor: editor.getOffsetAt(event) } });
    for (const file of event.dataTransfer?.files ?? []) {
      pendingDrop = pendingDrop.then(() => insertFile(file));
    }
  });

  getElement("dismiss-file-notice").onclick = () => {
    clearNotice();
    editor.focusUnlessTouch();
  };
  getElement("export-docx").onclick = async () => {
    const { name, text } = store.tree;
    clearNotice();
    try {
      const body = JSON.stringify({ text: text.toWellFormed() });
      downloadFile(`${name}.docx`, await connection.fetchBlob("convert/docx", body));
    } catch (error) {
      addNotice(`The Word document was not saved. ${getErrorMessage(error)}`);
    }
  };
}

/**
 * Open `file` as a new document. Return false if the user cancels.
 * @param {App} app
 * @param {File} file
 */
export async function importManuscript(app, file) {
  clearNotice();
  const manuscript = await convertFile(app, file);
  if (!manuscript) return false;
  app.store.createDocument(createContents(file.name.replace(/\.[^.]*$/, ""), manuscript.text));
  reportOmissions(file, manuscript);
  return true;
}

/**
 * Return `file` as Markdown, or null if the user cancels. Most text needs no request.
 * @param {App} app
 * @param {File} file
 * @returns {Promise<Manuscript | null>}
 */
async function convertFile({ connection, ensemble }, file) {
  if (file.size > ensemble.limits.upload) {
    throw new Error(`It is over the limit of ${ensemble.limits.upload / 2 ** 20} MB.`);
  }
  const bytes = new Uint8Array(await file.arrayBuffer());
  /** @type {BlobPart} */
  let upload = bytes;
  const isRtf = new TextDecoder().decode(bytes.subarray(0, 16)).startsWith("{\\rtf");
  if (!isRtf && !/\.docx$/i.test(file.name)) {
    const text = await decodeFile(file.name, bytes);
    if (text === null) return null;
    if (/\.(md|markdown)$/i.test(file.name) || !MARKUP.test(text)) {
      return validateManuscript({ text: normalizeLineBreaks(text), omitted: [] });
    }
    upload = text;
  }
  const form = new FormData();
  form.set("file", new File([upload], file.name));
  return validateManuscript(await connection.fetchJson("POST", "convert/markdown", form));
}

/** @param {Manuscript} manuscript */
function validateManuscript(manuscript) {
  if (manuscript.text) return manuscript;
  throw new Error(`It is empty. ${describeOmissions(manuscript)}`);
}

/**
 * Return `markdown` with the line breaks that separate it from `text` around `offset`.
 * @param {string} markdown
 * @param {string} text
 * @param {number} offset
 */
function padParagraphs(markdown, text, offset) {
  const [before, after] = [text.slice(0, offset), text.slice(offset)];
  const getPadding = (/** @type {string} */ edge) =>
    edge === "\n\n" ? "" : edge.startsWith("\n") ? "\n" : "\n\n";
  const leading = before && getPadding([...before.slice(-2)].reverse().join(""));
  return leading + markdown.replace(/^\n+|\n+$/g, "") + (after && getPadding(after.slice(0, 2)));
}

/** @param {Manuscript} manuscript */
function describeOmissions({ omitted }) {
  return omitted.length ? `Its ${LIST_FORMAT.format(omitted)} were left out.` : "";
}

/**
 * @param {File} file
 * @param {Manuscript} manuscript
 */
function reportOmissions({ name }, manuscript) {
  if (manuscript.omitted.length) addNotice(`Imported ${name}. ${describeOmissions(manuscript)}`);
}

/** @param {string} message */
function addNotice(message) {
  getElement("file-notice").hidden = false;
  getElement("file-message").append(`${message} `);
}

function clearNotice() {
  getElement("file-notice").hidden = true;
  setText(getElement("file-message"), "");
}
