// The dialog that asks for the encoding of a text file that is not UTF-8.

import { decodeText, listEncodingOptions } from "../document/encodings.js";
import { createElement, getElement, setText } from "./dom.js";

/**
 * Return the text of the file `name`, asking for its encoding if needed, or null if the user cancels.
 * @param {string} name
 * @param {Uint8Array} bytes
 */
export async function decodeFile(name, bytes) {
  const text = decodeText(bytes);
  if (text !== null) return text;
  const options = listEncodingOptions(bytes);
  if (!options.length) throw new Error("It is not a Word, RTF or text file. Save it as .docx.");

  const rows = options.map(({ encoding, label, preview }, index) =>
    createElement(
      "label",
      {},
      createElement("input", { type: "radio", name: "encoding", value: encoding, checked: !index }),
      createElement("span", {}, label),
      createElement("samp", { dir: "auto" }, preview),
    ),
  );
  const dialog = getElement("encoding-dialog", HTMLDialogElement);
  setText(
    getElement("encoding-hint"),
    `${name} is not UTF-8. Choose the line that reads correctly.`,
  );
  getElement("encoding-options").replaceChildren(...rows);
  dialog.returnValue = "";
  dialog.showModal();
  rows[0].focus();
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  const form = new FormData(getElement("encoding-form", HTMLFormElement));
  return dialog.returnValue ? decodeText(bytes, String(form.get("encoding"))) : null;
}
