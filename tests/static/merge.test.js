// Merging replicas: steps, concurrent edits, titles, notes and imports.

import assert from "node:assert/strict";
import { test } from "node:test";

import { createContents } from "../../static/document/contents.js";
import { DocumentTree } from "../../static/document/document-tree.js";
import { mergeImport } from "../../static/document/library-file.js";
import { rebaseSplice } from "../../static/document/merge.js";
import { ReplicaState } from "../../static/document/replica-state.js";
import { parseDocument, serializeDocument } from "../../static/document/serialization.js";
import { applySplice } from "../../static/document/text.js";
import { createRandomInteger } from "./random.js";

const copyJson = (value) => JSON.parse(JSON.stringify(value));
const copyContents = (tree) => parseDocument(copyJson(serializeDocument(tree)));
const forkTree = (tree) => new DocumentTree(copyContents(tree));

function insertText(tree, at, text, coalesce = false) {
  tree.applyEdit({ at, removed: 0, text }, coalesce);
}

/** Return the text at each step. */
function replaySteps({ steps }) {
  const texts = [""];
  for (const step of steps.slice(1)) texts.push(applySplice(texts[step.parent], step));
  return texts;
}

/** An in-memory replica with the protocol of IndexedDB and the disk: merge, then patch. */
class MemoryReplica {
  stored = null;
  revision = 0;
  #clients = new Map();

  pullChanges(tree) {
    if (!this.stored || this.#clients.get(tree)?.revision === this.revision) return;
    const contents = parseDocument(copyJson(this.stored));
    const state = ReplicaState.fromContents(tree, contents, tree.mergeContents(contents).indexMap);
    this.#clients.set(tree, { state, revision: this.revision });
  }

  /** Return whether anything was written. With `losesReply`, `tree` does not learn of it. */
  saveTree(tree, losesReply = false) {
    this.pullChanges(tree);
    const patch = (this.#clients.get(tree)?.state ?? new ReplicaState()).computePatch(tree);
    if (!patch) return false;
    const steps = this.stored?.steps ?? [];
    for (const [index, step] of patch.steps) steps[index] = copyJson(step);
    this.stored = { ...copyJson(patch.header), steps };
    this.revision++;
    if (!losesReply) this.#clients.set(tree, { state: patch.state, revision: this.revision });
    return true;
  }
}

test("a later revision replaces a leaf, and becomes the sibling of a step with children", () => {
  const typist = new DocumentTree();
  insertText(typist, 0, "It");
  const [reader, editor] = [forkTree(typist), forkTree(typist)];
  insertText(editor, 2, "!");
  insertText(typist, 2, " was", true);
  reader.mergeContents(copyContents(typist));
  editor.mergeContents(copyContents(typist));
  assert.deepEqual(replaySteps(reader), ["", "It was"]);
  assert.deepEqual(replaySteps(editor), ["", "It", "It!", "It was"]);
});

test("concurrent edits of separate ranges both apply, and keep the cursor", () => {
  const ours = new DocumentTree(createContents("", "one two"));
  const theirs = forkTree(ours);
  insertText(ours, 7, " three");
  insertText(theirs, 0, "zero ");
  assert.equal(ours.mergeContents(copyContents(theirs)).hasConflict, false);
  assert.deepEqual([ours.text, ours.cursor], ["zero one two three", 18]);
  theirs.mergeContents(copyContents(ours));
  assert.equal(theirs.text, ours.text);
});

test("concurrent edits of one range conflict, and undo returns to the replaced version", () => {
  const ours = new DocumentTree(createContents("", "one"));
  const theirs = forkTree(ours);
  insertText(ours, 3, " here");
  insertText(theirs, 3, " there");
  const { hasConflict } = ours.mergeContents({
    ...copyContents(theirs),
    movedAt: ours.movedAt + 1,
  });
  assert.deepEqual([hasConflict, ours.text], [true, "one there"]);
  ours.traverseHistory("undo");
  assert.equal(ours.text, "one here");
});

test("rebaseSplice shifts past earlier steps, and allows adjacency only to external ones", () => {
  const splice = { at: 5, removed: 2, text: "x" };
  const createStep = (at, removed, external) => ({ at, removed, text: "abc", external });
  assert.equal(rebaseSplice(splice, [createStep(0, 1), createStep(10, 0)]).at, 7);
  assert.equal(rebaseSplice(splice, [createStep(6, 0, true)]), null);
  assert.equal(rebaseSplice(splice, [createStep(7, 0)]), null);
  assert.equal(rebaseSplice({ at: 0, removed: 0, text: "abcabc" }, [createStep(3, 0)]), null);
  assert.equal(rebaseSplice(splice, [createStep(7, 0, true)]).at, 5);
  assert.equal(rebaseSplice(splice, [createStep(4, 1, true)]).at, 7);
});

test("sequential edits of the title and notes replace, and concurrent ones combine", () => {
  const ours = new DocumentTree();
  ours.setTitle("Draft");
  ours.setNotes("Noor bakes.\nErase me.");
  const theirs = forkTree(ours);
  const outdated = copyContents(ours);
  theirs.setTitle("Novel");
  theirs.setNotes("Noor bakes.");
  ours.mergeContents(copyContents(theirs));
  ours.mergeContents(outdated);
  assert.deepEqual([ours.title, ours.notes], ["Novel", "Noor bakes."]);

  ours.setTitle("Bread");
  ours.setNotes("Noor bakes.\nRafi is nine.");
  theirs.setTitle("Salt");
  theirs.setNotes("Tobias left.\nNoor bakes.");
  ours.mergeContents(copyContents(theirs));
  theirs.mergeContents(copyContents(ours));
  for (const { title, notes } of [ours, theirs]) {
    assert.deepEqual([title, notes], ["Bread / Salt", "Noor bakes.\nRafi is nine.\nTobias left."]);
  }
});

test("an import restores erased notes and titles, and keeps a later title", () => {
  const tree = new DocumentTree();
  tree.setTitle("Draft");
  tree.setNotes("Noor bakes.");
  const backup = copyContents(tree);
  assert.deepEqual(mergeImport(tree, backup), { hasChanged: false, details: [] });

  tree.setTitle("Novel");
  tree.setNotes("");
  const { hasChanged, details } = mergeImport(tree, backup);
  assert.deepEqual([hasChanged, tree.title, tree.notes], [true, "Novel", "Noor bakes."]);
  assert.match(details.join(" "), /notes gained.*earlier one is “Draft”/);
  tree.setTitle("");
  mergeImport(tree, backup);
  assert.equal(tree.title, "Draft");
});

test("an import without vector clocks replaces neither the title nor the notes", () => {
  const parseVersion2 = (title, notes, time) => {
    const { format, version, head, steps } = serializeDocument(createContents());
    const times = { renamedAt: time, notedAt: time };
    return parseDocument({ format, version, head, steps, title, notes, ...times });
  };
  const tree = new DocumentTree(parseVersion2("Here", "Ours.", 1));
  mergeImport(tree, parseVersion2("There", "Theirs.", 2));
  assert.deepEqual([tree.title, tree.notes], ["Here / There", "Ours.\nTheirs."]);
});

test("a patch holds only the changed step", () => {
  const tree = new DocumentTree(createContents("", "text"));
  insertText(tree, 4, "!");
  const { state } = new ReplicaState().computePatch(tree);
  assert.equal(state.computePatch(tree), null);
  insertText(tree, 5, "?", true);
  assert.deepEqual([...state.computePatch(tree).steps.keys()], [2]);
});

test("any interleaving of tabs and replicas converges, and loses no finished text", ({ mock }) => {
  let drawInteger, time;
  // A slow clock, so that timestamps often tie.
  mock.method(Date, "now", () => (time += drawInteger(2)));
  mock.method(crypto, "getRandomValues", (array) => array.fill(BigInt(drawInteger(2 ** 31))));
  for (let seed = 1; seed <= 30 * (process.env.FUZZ_EFFORT ?? 1); seed++) {
    [drawInteger, time] = [createRandomInteger(seed), 1];
    const [disk, firstBrowser, secondBrowser] = [0, 1, 2].map(() => new MemoryReplica());
    const tabs = [firstBrowser, firstBrowser, secondBrowser].map((browser) => ({
      tree: new DocumentTree(),
      replicas: [browser, disk],
    }));
    const [typedTexts, parentTexts, noteLines] = [new Set(), new Set(), []];
    for (let turn = 0; turn < 200; turn++) {
      const { tree, replicas } = tabs[drawInteger(3)];
      const action = drawInteger(14);
      if (action < 3) replicas[drawInteger(2)].saveTree(tree, drawInteger(4) === 0);
      else if (action < 5) replicas[drawInteger(2)].pullChanges(tree);
      else if (action < 6) tree.checkout(drawInteger(tree.steps.length));
      else if (action < 7) tree.traverseHistory(drawInteger(2) ? "undo" : "redo");
      else if (action < 8) tree.setNotes(`${tree.notes}\n<${noteLines.push(turn)}>`);
      else {
        const { text, head, cursor } = tree;
        const at = drawInteger(3) ? cursor : drawInteger(text.length + 1);
        const removed = drawInteger(Math.min(text.length - at, 2) + 1);
        tree.applyEdit({ at, removed, text: `<${turn}>` }, drawInteger(3) > 0);
        // Further typing may modify a step, until it has a child.
        if (tree.head === head) typedTexts.delete(text);
        else parentTexts.add(text);
        typedTexts.add(tree.text);
      }
      assert.equal(tree.text, replaySteps(tree)[tree.head]);
    }
    const saveAll = () =>
      tabs.flatMap(({ tree, replicas }) => replicas.map((r) => r.saveTree(tree)));
    for (let round = 0; saveAll().some(Boolean); round++) assert.ok(round < 5, `seed ${seed}`);

    const texts = replaySteps(disk.stored);
    const lostTexts = typedTexts.union(parentTexts).difference(new Set(texts));
    assert.deepEqual([...lostTexts], [], `seed ${seed}`);
    assert.equal(disk.stored.notes.match(/<\d+>/g).length, noteLines.length, `seed ${seed}`);
    for (const { tree } of tabs) {
      assert.deepEqual([tree.text, tree.notes], [texts[disk.stored.head], disk.stored.notes]);
    }
  }
});
