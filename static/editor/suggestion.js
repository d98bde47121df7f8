// Displays the suggester's text after the cursor, and binds the keys that accept it.

import { StateEffect, StateField } from "@codemirror/state";
import { Decoration, EditorView, WidgetType, keymap } from "@codemirror/view";
import { createElement } from "../views/dom.js";

/**
 * @import {StateEffectType} from "@codemirror/state"
 * @import {DecorationSet} from "@codemirror/view"
 * @import {Suggester} from "../generation/suggester.js"
 */

/** @type {StateEffectType<DecorationSet>} */
const setSuggestion = StateEffect.define();

const suggestionField = StateField.define({
  create: () => Decoration.none,
  update(decorations, { docChanged, effects }) {
    const replacement = effects.find((effect) => effect.is(setSuggestion))?.value;
    return replacement ?? (docChanged ? Decoration.none : decorations);
  },
  provide: (field) => EditorView.decorations.from(field),
});

class SuggestionWidget extends WidgetType {
  /** @param {Suggester} suggester */
  constructor(suggester) {
    super();
    this.suggester = suggester;
    this.text = suggester.text;
  }

  /** @param {SuggestionWidget} other */
  eq(other) {
    return other.text === this.text;
  }

  toDOM() {
    const element = createElement("span", { className: "suggestion" }, this.text);
    // A touch screen has no Tab key. With a mouse, a click there only places the cursor.
    element.onpointerdown = (event) => {
      if (event.pointerType !== "touch") return;
      event.preventDefault();
      this.suggester.accept(false);
    };
    return element;
  }

  /** @param {Event} event */
  ignoreEvent({ type }) {
    return type !== "mousedown";
  }
}

/** @param {Suggester} suggester */
export function createSuggestionExtension(suggester) {
  return [
    suggestionField,
    keymap.of([
      { key: "Tab", run: () => suggester.accept(false) },
      { key: "Ctrl-ArrowRight", mac: "Alt-ArrowRight", run: () => suggester.accept(true) },
    ]),
    EditorView.domEventHandlers({
      blur: () => suggester.dismiss(),
      compositionstart: () => suggester.dismiss(),
    }),
  ];
}

/**
 * @param {EditorView} view
 * @param {Suggester} suggester
 */
export function renderSuggestion(view, suggester) {
  if (!suggester.text && !view.state.field(suggestionField).size) return;
  const widget = Decoration.widget({ widget: new SuggestionWidget(suggester), side: 1 });
  const ranges = suggester.text ? [widget.range(suggester.offset)] : [];
  view.dispatch({ effects: setSuggestion.of(Decoration.set(ranges)) });
}
