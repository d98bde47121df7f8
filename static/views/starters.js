// The placeholder of an empty document, and the models' example prompts.

import { getElement, createElement, setText, createSwatch } from "./dom.js";

/**
 * @import {App} from "../main.js"
 * @import {Editor} from "../editor/editor.js"
 */

const MAX_STARTER_COUNT = 4;
const PLACEHOLDER = "Begin a sentence, and press Write.";
const PLACEHOLDER_WITH_HISTORY = "Begin again. Earlier text is in the tree.";

/**
 * @param {App} app
 * @param {Editor} editor
 */
export function bindStarters({ ensemble, store, controller }, editor) {
  let renderedVoices = ensemble.voices.slice();

  function render() {
    document.body.classList.toggle("blank", !store.tree.text && !controller.candidateType);
    getElement("welcome-small").hidden = Boolean(ensemble.base);
    setText(
      getElement("placeholder"),
      store.tree.steps.length > 1 ? PLACEHOLDER_WITH_HISTORY : PLACEHOLDER,
    );
    if (renderedVoices === ensemble.voices) return;
    renderedVoices = ensemble.voices;
    // Every voice's first prompt comes before any voice's second.
    const starters = renderedVoices
      .toSorted((a, b) => Number(a.name === "general") - Number(b.name === "general"))
      .flatMap((voice) => voice.model.prompts.map((prompt, rank) => ({ voice, prompt, rank })))
      .sort((a, b) => a.rank - b.rank)
      .slice(0, MAX_STARTER_COUNT);
    getElement("starters").replaceChildren(...starters.map(createStarter));
    getElement("starters-heading").hidden = !starters.length;
  }

  /** @param {{voice: import("../generation/voices.js").Voice, prompt: string}} starter */
  function createStarter({ voice, prompt }) {
    const source = createElement(
      "small",
      {},
      createSwatch(ensemble.getColor(voice.name)),
      voice.name,
    );
    const button = createElement(
      "button",
      { className: "starter" },
      createElement("span", {}, prompt),
      source,
    );
    button.onclick = () => {
      ensemble.prioritizeVoice(voice);
      editor.insertText(prompt);
      editor.focus();
      controller.generateAtCursor();
    };
    return button;
  }

  for (const { changed } of [ensemble, store, controller]) changed.listen(render);
  render();
}
