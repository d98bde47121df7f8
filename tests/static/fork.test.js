import assert from "node:assert/strict";
import { test } from "node:test";
import { DocumentTree } from "../../static/document/document-tree.js";
import { createForkStep } from "../../static/document/fork.js";
import { parseDocument, serializeDocument } from "../../static/document/serialization.js";
import { appendToken } from "../../static/document/tokens.js";

test("random edits, forks and checkouts keep every version, also after serialization", () => {
  let seed = 1;
  const drawInteger = (limit) => (seed = (seed * 48271) % 2147483647) % limit;
  const mix = { models: [[1, "m"]], blend: "mixture" };
  const [tree, expectedTexts] = [new DocumentTree(), [""]];
  for (let iteration = 0; iteration < 3000; iteration++) {
    const { text } = tree;
    const at = drawInteger(2) ? tree.cursor : drawInteger(text.length + 1);
    const action = drawInteger(11);
    if (action === 0) {
      tree.checkout(drawInteger(tree.steps.length));
    } else if (action < 3) {
      const step = createForkStep(tree, at);
      for (const token of ["<", `${iteration}>`]) appendToken(step, { token, logprob: -1 }, mix);
      tree.checkout(tree.addStep(step));
      expectedTexts[tree.head] = `${text.slice(0, at)}<${iteration}>`;
    } else if (action === 3) {
      tree.applySplices([at, text.length].map((at) => ({ at, removed: 0, text: "*" })));
      expectedTexts[tree.head - 1] = `${text}*`;
      expectedTexts[tree.head] = `${text.slice(0, at)}*${text.slice(at)}*`;
    } else {
      const removed = drawInteger(Math.min(text.length - at, 3) + 1);
      const inserted = String(iteration).slice(drawInteger(5));
      tree.applyEdit({ at, removed, text: inserted }, drawInteger(2) > 0);
      expectedTexts[tree.head] = text.slice(0, at) + inserted + text.slice(at + removed);
    }
    assert.equal(tree.text, expectedTexts[tree.head]);
  }
  const parsed = new DocumentTree(
    parseDocument(JSON.parse(JSON.stringify(serializeDocument(tree)))),
  );
  expectedTexts.forEach((expected, index) => {
    parsed.checkout(index);
    assert.equal(parsed.text, expected);
  });
});
