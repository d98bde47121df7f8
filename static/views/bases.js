// The base at the top of the mixer, and the dialog in which one is installed or chosen.

import { isInstalling } from "../generation/base-installer.js";
import { describeProgress, formatCosts, isPartial } from "../generation/base-labels.js";
import { createElement, getElement, setText } from "./dom.js";

/**
 * @import {BaseStatus, Progress} from "../generation/base-installer.js"
 * @import {App} from "../main.js"
 *
 * @typedef {object} Choice A row of the dialog.
 * @property {string} label
 * @property {string} description
 * @property {string} [name] The value for `chooseBase`. The larger voices have none.
 * @property {Progress & Partial<BaseStatus>} [status] Absent if the page cannot install it.
 */

const HINTS = {
  none: "These small voices know a manner, but cannot follow a story. A base can.",
  chat: "This base continues your own style. Raise a voice to add its manner.",
  plain: "This base follows no direction. Raise a voice to add its manner.",
};

/** @param {App} app */
export function bindBases(app) {
  const { ensemble, installer } = app;
  const dialog = getElement("bases", HTMLDialogElement);
  /** @type {Map<string, ReturnType<typeof createRow>>} */
  let rows = new Map();

  function renderPanel() {
    const { base, baseNames } = ensemble;
    const { running, status } = installer;
    const hint = base ? HINTS[base.has_chat_template ? "chat" : "plain"] : HINTS.none;
    setText(getElement("base-name"), base?.name ?? "");
    getElement("base-name").hidden = !base;
    setText(getElement("base-hint"), ensemble.models.length ? hint : "");
    const label = base ? "Change…" : baseNames.length ? "Choose a base…" : "Get a base…";
    setText(getElement("show-bases"), running ? "Details…" : label);
    getElement("show-bases").hidden = !baseNames.length && status.state === "unavailable";
    getElement("base").classList.toggle("chosen", Boolean(base));
    getElement("base-progress").hidden = !running;
    if (running) renderProgress(getElement("base-progress"), running);
    const failed = status.bases.find(({ error }) => error);
    setText(getElement("base-fault"), dialog.open ? "" : (failed?.error ?? ""));
  }

  function renderDialog() {
    const choices = listChoices(app);
    const labels = choices.map(({ label }) => label);
    if (labels.join() !== [...rows.keys()].join()) {
      rows = new Map(labels.map((label) => [label, rows.get(label) ?? createRow(app, label)]));
      getElement("base-list").replaceChildren(...rows.values().map(({ element }) => element));
    }
    for (const choice of choices) rows.get(choice.label)?.update(choice);
    setText(getElement("bases-fault"), installer.requestError);
    const canInstall = installer.status.state !== "unavailable";
    getElement("bases-owner-hint").hidden = !canInstall;
    getElement("bases-visitor-hint").hidden = canInstall;
  }

  function render() {
    renderPanel();
    if (dialog.open) renderDialog();
  }

  for (const id of ["show-bases", "direction-get-base"]) {
    getElement(id).onclick = () => {
      renderDialog();
      dialog.showModal();
      ensemble.refresh();
    };
  }
  dialog.onclose = render;
  for (const { changed } of [ensemble, installer]) changed.listen(render);
  render();
}

/**
 * @param {App} app
 * @returns {Choice[]}
 */
function listChoices({ ensemble, installer: { status } }) {
  const installable = status.bases.map((base) => ({ ...base, label: base.name, status: base }));
  const otherServed = ensemble.models
    .filter(({ name }) => ensemble.baseNames.includes(name))
    .filter(({ name }) => !installable.some((base) => base.name === name))
    .map(({ name, description }) => ({ name, description, label: name }));
  const lacksVoices = ensemble.base && !["ready", "unavailable"].includes(status.state);
  const voices = { label: "The larger voices", description: "They are clearer on a base.", status };
  return [
    ...installable,
    ...otherServed,
    ...(lacksVoices || isInstalling(status) ? [voices] : []),
    { name: "", label: "No base", description: "The small voices alone: instant, and dreamlike." },
  ];
}

/**
 * @param {App} app
 * @param {string} label
 */
function createRow({ ensemble, installer }, label) {
  const badge = createElement("span", { className: "badge" }, "Recommended");
  const button = createElement("button");
  const description = createElement("p");
  const costs = createElement("p", { className: "hint" });
  const progress = createElement("label", { className: "hint progress" });
  progress.append(createElement("span"), createElement("progress"));
  const error = createElement("p", { className: "fault", role: "alert" });
  const heading = createElement("h3", {}, label, badge);
  const element = createElement("li", {}, heading, button, description, costs, progress, error);

  /** @param {Choice} choice */
  function update({ name, status, description: text }) {
    const isServed = !status || status.state === "ready";
    const isRunning = Boolean(status && isInstalling(status));
    const isCurrent = isServed && name === (ensemble.base?.name ?? "");
    const isTooLarge = !isServed && status.fits_memory === false;
    let action = isCurrent ? "In use" : "Use";
    if (isRunning) action = "Cancel";
    else if (status && isPartial(status)) action = "Resume";
    else if (status && status.received_bytes < status.total_bytes) action = "Get";
    const isBlocked = !isServed && !isRunning && (isTooLarge || Boolean(installer.running));

    badge.hidden = !status?.recommended || isTooLarge;
    element.ariaCurrent = String(isCurrent);
    const limitation = status?.has_chat_template === false ? " It follows no direction." : "";
    setText(description, text + limitation);
    setText(costs, status ? formatCosts(status) : "");
    setText(error, isTooLarge ? "This machine has too little memory." : (status?.error ?? ""));
    progress.hidden = !status || !(isRunning || isPartial(status));
    if (status) renderProgress(progress, status);
    setText(button, action);
    button.ariaLabel = `${action}: ${label}`;
    button.ariaDisabled = String(isCurrent || isBlocked);
    button.onclick = ({ detail }) => {
      // The second click of a double click would cancel the download that the first started.
      if (detail > 1 || isCurrent || isBlocked) return;
      if (isServed && name !== undefined) ensemble.chooseBase(name);
      if (isRunning) installer.cancelInstallation();
      else if (status) installer.startInstallation(name === undefined ? undefined : status.base);
    };
  }
  return { element, update };
}

/**
 * @param {HTMLElement} element Its children are a label and a progress bar.
 * @param {Progress} progress
 */
function renderProgress({ children: [text, bar] }, progress) {
  const { label, fraction } = describeProgress(progress);
  setText(text, label);
  if (fraction === null) bar.removeAttribute("value");
  else bar.setAttribute("value", String(fraction));
}
