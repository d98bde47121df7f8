// Named layers of highlighted ranges, which the views set and which move with edits.

import { StateEffect, StateField } from "@codemirror/state";
import { Decoration, EditorView } from "@codemirror/view";

/**
 * @import {StateEffectType} from "@codemirror/state"
 * @import {DecorationSet} from "@codemirror/view"
 *
 * @typedef {{from: number, to: number, className: string}} Highlight
 */

/** @type {StateEffectType<[string, DecorationSet]>} */
const setLayer = StateEffect.define();

export const highlightLayers = StateField.define({
  create: () => /** @type {Map<string, DecorationSet>} */ (new Map()),
  update(layers, { changes, effects }) {
    const replaced = effects.filter((effect) => effect.is(setLayer)).map(({ value }) => value);
    if (changes.empty && !replaced.length) return layers;
    /** @type {[string, DecorationSet][]} */
    const mapped = [...layers].map(([name, ranges]) => [name, ranges.map(changes)]);
    return new Map([...mapped, ...replaced]);
  },
  provide: (field) =>
    EditorView.decorations.computeN([field], (state) => [...state.field(field).values()]),
});

/**
 * Replace the ranges of `layer` with `highlights`, unless they are equal.
 * @param {EditorView} view
 * @param {string} layer
 * @param {Highlight[]} highlights Non-empty ranges, in order.
 */
export function setHighlights(view, layer, highlights) {
  // `RangeSet.eq` ignores mark decorations.
  const cursor = (view.state.field(highlightLayers).get(layer) ?? Decoration.none).iter();
  const isEqual = highlights.every(({ from, to, className }) => {
    const matches =
      cursor.from === from && cursor.to === to && cursor.value?.spec.class === className;
    if (matches) cursor.next();
    return matches;
  });
  if (isEqual && !cursor.value) return;
  const ranges = highlights.map(({ from, to, className }) =>
    Decoration.mark({ class: className }).range(from, to),
  );
  view.dispatch({ effects: setLayer.of([layer, Decoration.set(ranges)]) });
}
