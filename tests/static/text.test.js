// Diffing texts, and mapping a selection through a change.

import assert from "node:assert/strict";
import { test } from "node:test";

import { applySplice, computeSplice, mapSelection } from "../../static/document/text.js";
import { createRandomInteger } from "./random.js";

test("computeSplice is exact and minimal, and splits no surrogate pair", () => {
  const drawInteger = createRandomInteger(1);
  const alphabet = ["a", "b", "😀", "😁", "🨀"];
  const drawText = (length) => Array.from({ length }, () => alphabet[drawInteger(5)]).join("");
  for (let trial = 0; trial < 500; trial++) {
    const [prefix, suffix] = [0, 1].map(() => drawText(drawInteger(trial % 50 ? 6 : 9000)));
    const [removed, inserted] = [0, 1].map(() => drawText(drawInteger(4)));
    const [before, after] = [removed, inserted].map((middle) => prefix + middle + suffix);
    const splice = computeSplice(before, after);
    assert.equal(applySplice(before, splice), after);
    assert.ok(splice.removed <= removed.length && splice.text.length <= inserted.length);
    assert.ok(splice.text.isWellFormed() && before.slice(0, splice.at).isWellFormed());
  }
});

test("computeSplice resolves a doubled letter by the caret", () => {
  assert.deepEqual(computeSplice("aa", "aaa", 1), { at: 0, removed: 0, text: "a" });
  assert.deepEqual(computeSplice("aa", "aaa", 3), { at: 2, removed: 0, text: "a" });
});

test("mapSelection keeps the selected word through changes on either side", () => {
  const before = "It was a very fine morning in the village";
  const selection = { anchor: before.indexOf("in the"), focus: before.indexOf(" village") };
  for (const after of [`So. ${before}`, `${before}.`, `So. ${before}.`]) {
    const { anchor, focus } = mapSelection(before, after, selection);
    assert.equal(after.slice(anchor, focus), "in the");
  }
});
