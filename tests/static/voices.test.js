import assert from "node:assert/strict";
import { test } from "node:test";
import { getLeaderIndex, getModelShares } from "../../static/document/tokens.js";
import {
  assignColorIndexes,
  computeMix,
  createBaseMix,
  getColorIndex,
  getMixOptions,
  listComparedMixes,
  listVoices,
} from "../../static/generation/voices.js";
import { createRandomInteger } from "./random.js";

const NAMES = ["holmes-135m", "holmes", "general-xl", "general", "austen", "austen-135m", "big"];
const MODELS = [...NAMES, "shakespeare"].map((name) => ({
  name,
  architecture: "lstm",
  can_be_voice: !/general|big/.test(name),
}));
const VALUES = { muted: [], solo: "", blend: "mixture", usesOpeningWeights: false };

function getMix(values, base) {
  return computeMix({ ...VALUES, ...values }, listVoices(MODELS, ["big"], Boolean(base)), base);
}

test("a voice has one slider, and runs its larger copy only on a base", () => {
  const describe = (voices) =>
    voices.map((one) => `${one.model.name}${one.isSecondary ? "?" : ""}`);
  assert.equal(
    describe(listVoices(MODELS, ["big"], false)).join(),
    "general,austen,shakespeare,holmes,general-xl?,big?",
  );
  assert.equal(
    describe(listVoices(MODELS, ["big"], true)).join(),
    "austen-135m,shakespeare,holmes-135m",
  );
});

test("a base keeps the chosen blend, and adds no voice", () => {
  const weights = { general: 0.5, holmes: 0.3, austen: 0.2 };
  assert.deepEqual(getMixOptions(getMix({ weights }, "big")).models, [
    [0.2, "austen-135m"],
    [0.3, "holmes-135m"],
  ]);
  for (const values of [{ weights: { general: 1 } }, { weights, usesOpeningWeights: true }]) {
    assert.deepEqual(getMixOptions(getMix(values, "big")).models, []);
  }
});

test("Compare shows the parts of a mix, and one other voice beside a single one", () => {
  const getLabels = (weights, base) =>
    listComparedMixes(getMix({ weights }, base), listVoices(MODELS, [], Boolean(base))).map(
      ({ label }) => label,
    );
  assert.deepEqual(getLabels({ holmes: 1 }), ["general"]);
  assert.deepEqual(getLabels({ general: 1 }), ["austen"]);
  assert.deepEqual(getLabels({}, "big"), []);
  assert.deepEqual(getLabels({ holmes: 1 }, "big"), ["No voice"]);
  assert.deepEqual(getLabels({ holmes: 1, austen: 1 }, "big"), ["No voice", "austen", "holmes"]);
});

test("no two voices share a colour, and none changes as models come and go", () => {
  const random = createRandomInteger(1);
  const allNames = ["austen", "general", "constructor", "__proto__", ..."abcdefghijklmnopqrst"];
  const firstIndexes = new Map();
  let assigned = {};
  for (let round = 0; round < 50; round++) {
    const names = allNames.filter(() => random(3) === 0);
    assigned = JSON.parse(JSON.stringify(assignColorIndexes(assigned, names)));
    for (const name of names) {
      const index = getColorIndex(assigned, name);
      assert.equal(firstIndexes.getOrInsert(name, index), index);
    }
  }
  assert.equal(new Set(firstIndexes.values()).size, allNames.length);
  assert.equal(getColorIndex(assigned, "austen-135m"), firstIndexes.get("austen"));
});

test("on a base, a token belongs to the voice that raised it most, or else to the base", () => {
  const mix = createBaseMix("big", [
    [0.2, "a"],
    [1, "b"],
  ]);
  const getLeader = (a, b) => getLeaderIndex({ members: { big: -3, a, b } }, mix);
  assert.deepEqual([getLeader(-1, -2), getLeader(-1, -4), getLeader(-2.9, -3)], [2, 1, 0]);
  assert.equal(getLeaderIndex({ logprob: null }, mix), 0);
  const shares = getModelShares({ members: { big: -3, a: -4, b: Math.log(4) - 3 } }, mix);
  assert.equal(shares.map((share) => share.toFixed(2)).join(), "0.25,0.00,0.75");
});
