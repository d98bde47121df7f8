// What the user says happens next. Once generated text has carried it out, it no longer applies.

import { Signal } from "../signal.js";

export class Direction {
  changed = new Signal();
  text = "";

  #store;
  #ensemble;
  /** The indexes of the steps that carried out `text`. @type {Set<number>} */
  #completedSteps = new Set();

  /**
   * @param {import("../document/document-store.js").DocumentStore} store
   * @param {import("./ensemble.js").Ensemble} ensemble
   */
  constructor(store, ensemble) {
    this.#store = store;
    this.#ensemble = ensemble;
    let { tree } = store;
    store.changed.listen(() => {
      if (store.tree !== tree) this.setText("");
      tree = store.tree;
    });
  }

  get isSupported() {
    return this.#ensemble.base?.has_chat_template ?? false;
  }

  /**
   * Return whether a step of the current text carried it out. Undo thus makes it apply again.
   * @param {number} [replacedStep] The index of a step that is about to be replaced.
   */
  isCompleted(replacedStep) {
    const { tree } = this.#store;
    return this.#completedSteps.values().some((i) => i !== replacedStep && tree.isOnHeadPath(i));
  }

  /**
   * Return the option `direction` for the next request.
   * @param {number} [replacedStep]
   */
  getOption(replacedStep) {
    return (this.isSupported && !this.isCompleted(replacedStep) && this.text.trim()) || null;
  }

  /** @param {string} text */
  setText(text) {
    this.text = text;
    this.#completedSteps.clear();
    this.changed.emit();
  }

  /**
   * Record that the step at `index` carried out the direction `text`.
   * @param {number} index
   * @param {string | null} text
   */
  markCompleted(index, text) {
    if (text !== this.text.trim() || this.#completedSteps.has(index)) return;
    this.#completedSteps.add(index);
    this.changed.emit();
  }
}
