// The open document's title field.

import { getElement } from "./dom.js";

/** @param {import("../main.js").App} app */
export function showTitle({ store }) {
  const field = getElement("title", HTMLInputElement);
  function render() {
    const { title, name } = store.tree;
    if (field.value !== title) field.value = title;
    if (field.placeholder === name) return;
    field.placeholder = name;
    document.title = `${name} · Playground`;
  }
  field.oninput = () => store.tree.setTitle(field.value);
  store.changed.listen(render);
  render();
}
