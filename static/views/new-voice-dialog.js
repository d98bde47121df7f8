// The dialog that creates an instant voice from the document, pasted text or files.

import {
  getElement,
  createElement,
  getErrorMessage,
  hasFiles,
  openDialog,
  setText,
} from "./dom.js";
import { decodeFile } from "./encoding-dialog.js";

/**
 * @import {Model} from "../generation/ensemble.js"
 * @import {App} from "../main.js"
 * @import {Editor} from "../editor/editor.js"
 */

const MIN_CHARACTER_COUNT = 2000;
const TEXT_FILE_NAME = /\.(txt|md|markdown|csv|tsv|jsonl|ndjson)$/i;
const FORBIDDEN_MESSAGE =
  "Making voices needs the address that the server printed, with its token, or its API key.";

export class NewVoiceDialog {
  #app;
  #editor;
  #dialog = getElement("voice", HTMLDialogElement);
  #form = getElement("voice-form", HTMLFormElement);
  #source = /** @type {RadioNodeList} */ (this.#form.elements.namedItem("source"));
  #name = getElement("voice-name", HTMLInputElement);
  #base = getElement("voice-base", HTMLSelectElement);
  #pasted = getElement("voice-text", HTMLTextAreaElement);
  /** @type {File[]} */
  #files = [];
  #isSubmitting = false;

  /**
   * @param {App} app
   * @param {Editor} editor
   */
  constructor(app, editor) {
    this.#app = app;
    this.#editor = editor;
    getElement("new-voice").onclick = () => this.#open();
    this.#form.oninput = () => this.#render();
    this.#form.onsubmit = (event) => {
      event.preventDefault();
      this.#submit();
    };
    const picker = getElement("voice-picker", HTMLInputElement);
    getElement("voice-choose").onclick = () => picker.click();
    picker.onchange = () => {
      this.#addFiles([...(picker.files ?? [])]);
      picker.value = "";
    };
    for (const target of [this.#dialog, getElement("mixer")]) {
      target.ondragover = (event) => hasFiles(event) && event.preventDefault();
      target.ondrop = (event) => this.#handleDrop(event);
    }
  }

  #open() {
    const { ensemble, store } = this.#app;
    const bases = listBaseModels(this.#app);
    this.#base.replaceChildren(...bases.map((name) => new Option(name.split("/").at(-1), name)));
    getElement("voice-base-row").hidden = bases.length < 2;
    this.#name.placeholder = findUnusedName(ensemble);
    const hasInput = this.#files.length > 0 || this.#pasted.value !== "";
    const isLongEnough = store.tree.text.length >= MIN_CHARACTER_COUNT;
    if (!hasInput) this.#source.value = isLongEnough ? "document" : "pasted";
    this.#render();
    this.#showDialog();
  }

  #showDialog() {
    openDialog(this.#dialog, this.#pasted.hidden ? this.#name : this.#pasted);
  }

  /** @param {DragEvent} event */
  #handleDrop(event) {
    if (!hasFiles(event)) return;
    event.preventDefault();
    if (!this.#dialog.open) this.#open();
    const { files, items } = /** @type {DataTransfer} */ (event.dataTransfer);
    if ([...items].some((item) => item.webkitGetAsEntry()?.isDirectory)) {
      this.#render("A folder cannot be read here. Drop the files that are in it.");
    } else {
      this.#addFiles([...files]);
    }
  }

  /** @param {File[]} files A file replaces an earlier one of the same name. */
  #addFiles(files) {
    const names = files.map(({ name }) => name);
    this.#files = [...this.#files.filter(({ name }) => !names.includes(name)), ...files];
    this.#source.value = "files";
    this.#renderFileList();
  }

  #renderFileList() {
    const rows = this.#files.map((file) => {
      const ariaLabel = `Leave out ${file.name}`;
      const button = createElement("button", { type: "button", className: "quiet", ariaLabel });
      button.append("Leave out");
      button.onclick = () => {
        this.#files = this.#files.filter((other) => other !== file);
        this.#renderFileList();
        getElement("voice-choose").focus();
      };
      return createElement("li", {}, createElement("span", {}, file.name), button);
    });
    getElement("voice-file-list").replaceChildren(...rows);
    this.#render();
  }

  /** The text of the selected source. It is empty for files, which the server decodes. */
  get #text() {
    if (this.#source.value === "files") return "";
    return this.#source.value === "pasted" ? this.#pasted.value : this.#app.store.tree.text;
  }

  #render(errorMessage = "") {
    const { mayManage } = this.#app.ensemble;
    const source = this.#source.value;
    this.#pasted.hidden = source !== "pasted";
    getElement("voice-files").hidden = source !== "files";
    setText(getElement("voice-size"), source === "files" ? "" : formatSize(this.#text));
    setText(getElement("voice-fault"), mayManage ? errorMessage : FORBIDDEN_MESSAGE);
    setText(getElement("voice-make"), this.#isSubmitting ? "Making the voice…" : "Make the voice");
    getElement("voice-make").ariaDisabled = String(this.#isSubmitting || !mayManage);
  }

  async #submit() {
    const { connection, ensemble } = this.#app;
    if (this.#isSubmitting || !ensemble.mayManage) return;
    this.#isSubmitting = true;
    this.#render();
    let errorMessage = "";
    try {
      const { name } = await connection.fetchJson("POST", "voices", await this.#createFormData());
      await ensemble.activateNewVoice(name);
      this.#form.reset();
      this.#files = [];
      this.#renderFileList();
      if (this.#dialog.open) {
        this.#dialog.close();
        this.#editor.focusUnlessTouch();
      }
    } catch (error) {
      // The server's message names command-line flags, which are fields here.
      errorMessage = getErrorMessage(error).replace(/--(column|encoding)/g, "the $1 field");
      if (/(column|encoding) field/.test(errorMessage))
        getElement("voice-more", HTMLDetailsElement).open = true;
      this.#showDialog();
    }
    this.#isSubmitting = false;
    this.#render(errorMessage);
  }

  async #createFormData() {
    const { ensemble, store } = this.#app;
    const request = new FormData();
    request.set("name", this.#name.value.trim() || this.#name.placeholder);
    if (this.#base.value) request.set("base", this.#base.value);
    const files = this.#source.value === "files" ? this.#files : [];
    const size = new Blob([this.#text, ...files]).size;
    if (!size) throw new Error("Give it some text or a file first.");
    if (size > ensemble.limits.upload) {
      const maxMegabytes = (ensemble.limits.upload / 2 ** 20).toLocaleString("en");
      throw new Error(`That is too much to send. This server takes ${maxMegabytes} MB.`);
    }
    request.set("text", this.#text);
    for (const file of files) {
      request.append("files", await this.#prepareUpload(file), file.name);
    }
    for (const option of files.length ? ["column", "encoding"] : []) {
      const value = getElement(`voice-${option}`, HTMLInputElement).value.trim();
      if (value) request.set(option, value);
    }
    const isDocument = this.#source.value === "document";
    const origin = isDocument ? store.tree.name : files.map(({ name }) => name).join(", ");
    request.set("description", `Your voice, from ${origin.slice(0, 200) || "pasted text"}`);
    return request;
  }

  /**
   * Return the contents of `file`. If it is text and no encoding is typed, convert it to UTF-8.
   * @param {File} file
   */
  async #prepareUpload(file) {
    const contents = await readFile(file);
    const hasEncoding = getElement("voice-encoding", HTMLInputElement).value.trim() !== "";
    if (hasEncoding || !TEXT_FILE_NAME.test(file.name)) return contents;
    const text = await decodeFile(file.name, new Uint8Array(await contents.arrayBuffer())).catch(
      () => null,
    );
    // The server then reports why it cannot read the file.
    return text === null ? contents : new Blob([text]);
  }
}

/**
 * Read `file` now. During the upload, a changed or deleted file would look like a network error.
 * @param {File} file
 */
async function readFile(file) {
  try {
    return new Blob([await file.arrayBuffer()]);
  } catch (cause) {
    throw new Error(`${file.name} could not be read. If it has changed, add it again.`, { cause });
  }
}

/** @param {string} text */
function formatSize(text) {
  const [size, minimum] = [text.length, MIN_CHARACTER_COUNT].map((count) =>
    count.toLocaleString("en"),
  );
  const advice = text.length < MIN_CHARACTER_COUNT ? `A voice needs at least ${minimum}.` : "";
  return `${size} characters. ${advice}`;
}

/**
 * Return the models that a voice can be based on. The first shares the mix's vocabulary, and has
 * the most neutral style.
 * @param {App} app
 */
function listBaseModels({ ensemble, installer }) {
  const getBaseNames = (/** @type {Model[]} */ models) =>
    models.filter(({ base }) => !base).map(({ name }) => name);
  const compatibleModels = getBaseNames(ensemble.compatibleVoices.map(({ model }) => model));
  const activeNames = ensemble.mix.models.toSorted(([a], [b]) => b - a).map(([, name]) => name);
  const preferred = ["general", ...activeNames, ...compatibleModels].filter((name) =>
    compatibleModels.includes(name),
  );
  const { state, base } = installer.status;
  const hubBases = state === "ready" ? [`hf:${base}`] : [];
  const otherNames = getBaseNames(ensemble.blendableVoices.map(({ model }) => model));
  return [...new Set([...preferred, ...hubBases, ...otherNames])];
}

/** @param {App["ensemble"]} ensemble */
function findUnusedName({ models }) {
  const usedNames = models.map(({ name }) => name.toLowerCase());
  let name = "my voice";
  for (let number = 2; usedNames.includes(name); number++) name = `my voice ${number}`;
  return name;
}
