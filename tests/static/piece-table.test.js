// The piece table, against string operations.

import assert from "node:assert/strict";
import { test } from "node:test";

import { PieceTable, joinPieces } from "../../static/document/piece-table.js";
import { applySplice } from "../../static/document/text.js";
import { createRandomInteger } from "./random.js";

test("replaceRange and iterateRange match a string across many blocks", () => {
  const drawInteger = createRandomInteger(1);
  const table = new PieceTable();
  let text = "";
  for (let turn = 1; turn <= 2000; turn++) {
    const at = drawInteger(text.length + 1);
    const step = { at, removed: drawInteger(Math.min(text.length - at, 3) + 1), text: `<${turn}>` };
    const inserted = [{ step, from: 0, to: step.text.length }];
    const removed = table.replaceRange(at, step.removed, inserted);
    assert.equal(joinPieces(removed), text.slice(at, at + step.removed));
    text = applySplice(text, step);
    if (turn % 100) continue;

    const to = at + drawInteger(text.length - at + 1);
    assert.equal(joinPieces([...table.iterateRange(at, to)]), text.slice(at, to));
    table.replaceRange(at, 0, table.replaceRange(at, to - at, []));
    assert.equal(table.text, text);
  }
});
