// The open document's notes.

import { getElement, setText } from "./dom.js";

/** @param {import("../main.js").App} app */
export function showNotes({ ensemble, store }) {
  const field = getElement("notes-text", HTMLTextAreaElement);
  function render() {
    const { notes } = store.tree;
    if (field.value !== notes) field.value = notes;
    // A `maxlength` attribute would truncate a long paste silently.
    const excess = [...notes.trim()].length - ensemble.limits.notes;
    const errorMessage = `The notes are too long. Remove ${excess.toLocaleString("en")} of their characters.`;
    setText(getElement("notes-fault"), excess > 0 ? errorMessage : "");
    field.ariaInvalid = String(excess > 0);
  }
  field.oninput = () => store.tree.setNotes(field.value);

  let renderedNotes = store.tree.notes;
  store.changed.listen(() => {
    if (store.tree.notes !== renderedNotes) render();
    renderedNotes = store.tree.notes;
  });
  ensemble.changed.listen(render);
  render();
}
