import assert from "node:assert/strict";
import { test } from "node:test";
import { setImmediate } from "node:timers/promises";
import { DocumentTree } from "../../static/document/document-tree.js";
import { describeProgress, formatCosts } from "../../static/generation/base-labels.js";
import { Direction } from "../../static/generation/direction.js";
import { PromptContext } from "../../static/generation/prompt-context.js";
import { ReadAhead } from "../../static/generation/read-ahead.js";
import { Suggester } from "../../static/generation/suggester.js";
import { createSuffix } from "../../static/generation/text-boundaries.js";
import { createBaseMix } from "../../static/generation/voices.js";
import { Signal } from "../../static/signal.js";

/** Records the requests, to which a test replies. */
class FakeConnection {
  requests = [];

  fetchReply(_command, fields, signal) {
    const { promise, resolve, reject } = Promise.withResolvers();
    signal.onabort = reject;
    this.requests.push({ fields, signal, reply: (reply) => setImmediate(resolve(reply)) });
    return promise;
  }

  sendRequest(_command, fields, reply) {
    return this.requests.push({ fields, reply });
  }

  sendCommand(command) {
    this.requests.at(-1)[command] = true;
  }

  removeListener() {}
}

function createApp(text) {
  const tree = new DocumentTree();
  tree.applyEdit({ at: 0, removed: 0, text });
  const store = { tree, changed: new Signal() };
  const ensemble = {
    changed: new Signal(),
    base: { has_chat_template: true },
    mix: createBaseMix("big", []),
    values: { options: {} },
    limits: { prompt: 1e6 },
    isSeq2Seq: () => false,
  };
  return {
    store,
    ensemble,
    connection: new FakeConnection(),
    context: new PromptContext(store, ensemble),
    direction: new Direction(store, ensemble),
    settings: { changed: new Signal(), values: { suggests: true } },
    controller: { changed: new Signal(), dismiss() {} },
    readAhead: { prefill: async () => {} },
  };
}

test("a long read reports progress, and survives typing but not another text", async () => {
  const connection = new FakeConnection();
  const [readAhead, { requests }] = [new ReadAhead(connection), connection];
  const prompt = "word ".repeat(500);
  const completion = readAhead.prefill({ prompt });
  await requests[0].reply({ prefilled: 50, total: 500 });
  assert.equal(readAhead.progress, 0.1);
  readAhead.prefill({ prompt: `${prompt}more` });
  assert.equal(requests[1].signal.aborted, false);
  await requests[1].reply({ prefilled: 250, total: 500 });
  assert.equal(requests[2].fields.prompt, `${prompt}more`);
  readAhead.prefill({ prompt: "Another chapter" });
  await setImmediate();
  assert.equal(requests[2].signal.aborted, true);
  await requests[3].reply({ prefilled: 2, total: 2 });
  await completion;
  assert.deepEqual([requests.length, readAhead.progress], [4, null]);
});

test("a read ends when the server's cache stops growing", async () => {
  const connection = new FakeConnection();
  const completion = new ReadAhead(connection).prefill({ prompt: "long" });
  for (const index of [0, 1]) await connection.requests[index].reply({ prefilled: 9, total: 99 });
  await completion;
  assert.equal(connection.requests.length, 2);
});

test("a direction that was carried out applies again after Undo, and to Again", () => {
  const { direction, store } = createApp("It was late.");
  direction.setText(" She leaves. ");
  store.tree.checkout(store.tree.addStep({ parent: 1, at: 12, removed: 0, text: " She left." }));
  direction.markCompleted(2, "An earlier direction.");
  assert.equal(direction.getOption(), "She leaves.");
  direction.markCompleted(2, "She leaves.");
  assert.deepEqual([direction.getOption(), direction.getOption(2)], [null, "She leaves."]);
  store.tree.traverseHistory("undo");
  assert.equal(direction.getOption(), "She leaves.");
});

test("a suggestion is typed along, accepted by word into one step, or dropped", async (context) => {
  context.mock.timers.enable({ apis: ["setTimeout"] });
  const app = createApp("She ");
  const [suggester, { tree }, { requests }] = [new Suggester(app), app.store, app.connection];
  tree.changed.listen(() => tree.steps[tree.head].tokens && suggester.handleChange(false));
  async function typeAndPause(text) {
    tree.applyEdit({ at: tree.cursor, removed: 0, text });
    suggester.handleChange(true);
    context.mock.timers.tick(1000);
    await setImmediate();
  }
  function stream(...tokens) {
    for (const token of tokens) requests.at(-1).reply({ command: "append", token, logprob: -1 });
  }

  await typeAndPause("went ");
  stream(" down", "stairs", " and", " out");
  await typeAndPause("do");
  assert.deepEqual([suggester.text, tree.text], ["wnstairs and out", "She went do"]);
  const stepCount = tree.steps.length;
  suggester.accept(true);
  assert.equal(tree.text, "She went downstairs");
  suggester.accept(false);
  stream(" again", ".");
  suggester.accept(true);
  assert.equal(tree.text, "She went downstairs and out again.");
  assert.deepEqual([tree.steps.length, requests.length], [stepCount + 1, 1]);

  stream(" More");
  await typeAndPause("\n");
  assert.deepEqual([suggester.accept(false), requests[0].cancel], [false, true]);
  await typeAndPause("# A heading");
  assert.equal(requests.length, 1);
});

test("a suffix ends with its chapter", () => {
  const suffixes = [" and left.\n# Two\nNext", "\n\n## Two", ".”\n", ""].map(createSuffix);
  assert.deepEqual(suffixes, [" and left.", null, null, null]);
});

test("a base's labels give what remains to be downloaded and packed", () => {
  const status = { received_bytes: 1e9, total_bytes: 6.17e9, memory_bytes: 3.7e8 };
  assert.equal(
    formatCosts({ ...status, tokens_per_second: 10.8 }),
    "5.2 GB to download · 370 MB of memory · about 8 words a second",
  );
  assert.equal(
    formatCosts({ ...status, total_bytes: 1e9, tokens_per_second: null }),
    "On this machine · 370 MB of memory",
  );
  assert.deepEqual(describeProgress({ ...status, state: "loading", packed_fraction: 0.42 }), {
    label: "Preparing it for this machine: 42%",
    fraction: 0.42,
  });
});
