// The dialog that prompts for the server's API key.

import { getElement, isTextField, openDialog, setText } from "./dom.js";

/**
 * @param {import("../main.js").App} app
 * @param {import("../editor/editor.js").Editor} editor
 */
export function bindApiKeyDialog({ connection }, editor) {
  const dialog = getElement("unlock", HTMLDialogElement);
  const field = getElement("api-key", HTMLInputElement);
  let wasSubmitted = false;
  /** Once the user has typed, the dialog opens only on request, or it would capture keystrokes. */
  let hasUserTyped = false;
  addEventListener("beforeinput", ({ target }) => {
    if (target === editor.root || isTextField(target)) hasUserTyped = true;
  });

  function render() {
    const { state, hasApiKey } = connection;
    getElement("locked").hidden = state !== "locked";
    if (state === "connecting") return;
    if (state === "locked") {
      const message = wasSubmitted
        ? "That is not the right key. Check it, and try again."
        : "The saved key no longer works. The server's key may have changed.";
      setText(getElement("unlock-fault"), hasApiKey ? message : "");
      field.ariaInvalid = String(wasSubmitted);
      if (!hasUserTyped) openDialog(dialog, field);
      if (dialog.open) field.select();
      return;
    }
    [wasSubmitted, field.value] = [false, ""];
    if (!dialog.open) return;
    dialog.close();
    editor.focusUnlessTouch();
  }

  getElement("unlock-form").onsubmit = (event) => {
    event.preventDefault();
    wasSubmitted = true;
    setText(getElement("unlock-fault"), "");
    // Pasted text can contain white space, and control characters that are invalid in a header.
    connection.setApiKey(field.value.replace(/\p{Cc}/gu, "").trim());
  };
  // The browser would restore the focus without the cursor, and drop an immediate keystroke.
  getElement("unlock-dismiss").onsubmit = () => {
    dialog.close();
    editor.focusUnlessTouch();
  };
  getElement("show-unlock").onclick = () => openDialog(dialog, field);
  connection.changed.listen(render);
  render();
}
