// The connection and speed indicators, and the notice above the main buttons.

import { countWords } from "../editor/outline.js";
import { formatCount, getElement, setText } from "./dom.js";

/** @import {App} from "../main.js" */

const CONNECTION_LABELS = {
  connecting: "Connecting…",
  open: "Connected",
  lost: "Reconnecting…",
  locked: "Needs a key",
  stalled: "Not responding",
};
/** The speed is averaged over at least this long, or over a whole generation if that is shorter. */
const SPEED_WINDOW_MS = 1000;

/** @param {App} app */
export function showStatus(app) {
  const { connection, controller, store } = app;
  function render() {
    const state = connection.isStalled ? "stalled" : connection.state;
    setText(getElement("connection"), CONNECTION_LABELS[state]);
    getElement("connection").dataset.state = state;
    getElement("connection").title = CONNECTION_LABELS[state];
    setText(getElement("notice"), getNotice(app));
    setText(getElement("replacement-notice"), getReplacementNotice(app));
  }
  for (const { changed } of [connection, controller, store]) changed.listen(render);
  connection.stalled.listen(render);
  store.statusChanged.listen(render);
  render();
  bindSpeed(app);
  bindActivity(app);
}

/** @param {App} app */
function getNotice({ connection, controller, store }) {
  if (store.isDeleted)
    return "This document was deleted in another tab or browser. Edit it to keep it.";
  if (connection.isStalled) {
    return "The server is not answering. Your text is safe, and you can keep typing.";
  }
  if (connection.state === "lost") {
    return "The server cannot be reached. Your text is safe, and you can keep typing.";
  }
  // A locked server has its own notice, and a rewrite's error is displayed at the selection.
  if (connection.state === "locked" || controller.error?.code === "rewrite") return "";
  if (controller.isPaused)
    return "Writing waits while every model is silent. Raise one in the mixer.";
  if (controller.error) return controller.error.message;
  const [{ generation } = { generation: null }] = controller.candidateType ? [] : controller.runs;
  if (generation?.finish === "length" && generation.request.n === 0) {
    return "That is as much as the server writes at once. Write again to go on.";
  }
  if (generation?.finish === "stop" && generation.index === null) {
    return "The models ended the text here. Add a word or two, and write again.";
  }
  return store.notice;
}

/** @param {App} app */
function getReplacementNotice({ controller }) {
  const wordCount = countWords(controller.replacedText);
  if (wordCount < 2) return "";
  return `The alternative replaced ${formatCount(wordCount, "word")}. Undo brings them back.`;
}

/**
 * Show the waits that a base causes: a long read of the text, and a rewrite.
 * @param {App} app
 */
function bindActivity({ controller, ensemble, readAhead }) {
  const bar = getElement("activity-progress", HTMLProgressElement);
  function render() {
    const isRewriting = Boolean(ensemble.base && controller.rewrite?.isRunning);
    const fraction = isRewriting ? null : readAhead.progress;
    getElement("activity").hidden = !isRewriting && fraction === null;
    const label =
      fraction === null ? "Rewriting…" : `Reading your text: ${Math.floor(100 * fraction)}%`;
    setText(getElement("activity-label"), label);
    if (fraction === null) bar.removeAttribute("value");
    else bar.value = fraction;
  }
  for (const { changed } of [controller, readAhead]) changed.listen(render);
}

/** @param {App} app */
function bindSpeed({ controller }) {
  let sample = { runs: controller.runs, time: 0, count: 0, isFirst: true };
  controller.changed.listen(() => {
    const { runs, isRunning } = controller;
    const count = runs.reduce((sum, { generation }) => sum + generation.tokenCount, 0);
    const time = performance.now();
    const isNew = runs !== sample.runs;
    const isDue = time - sample.time >= SPEED_WINDOW_MS || (!isRunning && sample.isFirst);
    if (!isNew && isDue && count > sample.count) {
      const speed = Math.round((1000 * (count - sample.count)) / (time - sample.time));
      setText(getElement("speed"), `${speed.toLocaleString("en")} tokens/s`);
    }
    // The wait for the first token is not part of the speed.
    if (isNew || isDue || !sample.count || !isRunning)
      sample = { runs, time, count, isFirst: isNew || !sample.count };
  });
}
