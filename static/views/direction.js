// The "What happens next?" field.

import { IS_APPLE, getElement, setText } from "./dom.js";

/**
 * @param {import("../main.js").App} app
 * @param {import("../editor/editor.js").Editor} editor
 */
export function bindDirection({ direction, controller, ensemble, store, suggester }, editor) {
  const field = getElement("direction", HTMLTextAreaElement);

  function render() {
    if (field.value !== direction.text) field.value = direction.text;
    const isCompleted = direction.isCompleted();
    const needsBase = !direction.isSupported && direction.text.trim() !== "";
    field.classList.toggle("completed", isCompleted);
    let hint = "";
    if (needsBase) hint = `${ensemble.base?.name ?? "A small voice"} cannot follow this.`;
    else if (suggester.text) hint = `Tab accepts, and ${IS_APPLE ? "⌥" : "Ctrl"} → takes a word.`;
    else if (isCompleted) hint = "Done. Again tries it another way.";
    setText(getElement("direction-hint"), hint);
    getElement("direction-get-base").hidden = !needsBase;
  }

  field.oninput = () => direction.setText(field.value);
  field.onchange = () => controller.steerDirection();
  field.onfocus = () => direction.isCompleted() && field.select();
  field.onkeydown = (event) => {
    const hasModifier = event.ctrlKey || event.metaKey || event.altKey;
    if (event.key !== "Enter" || hasModifier || event.isComposing) return;
    event.preventDefault();
    direction.setText(field.value);
    if (controller.isRunning) controller.steerDirection();
    else getElement("write").click();
    editor.focusUnlessTouch();
  };
  for (const { changed } of [direction, ensemble, store, suggester]) changed.listen(render);
  render();
}
