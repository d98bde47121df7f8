// One channel per voice, with its weight, solo and mute controls.

import { getWeightRange, isBlendable } from "../generation/voices.js";
import {
  getElement,
  createElement,
  getErrorMessage,
  setText,
  setSlider,
  createSwatch,
  setColor,
} from "./dom.js";

/**
 * @import {Voice} from "../generation/voices.js"
 * @import {App} from "../main.js"
 */

/** With at least this many voices, the channels use a compact layout. */
const MIN_COMPACT_VOICE_COUNT = 5;

/** @param {App} app */
export function bindChannels(app) {
  const { ensemble, settings } = app;
  const secondary = getElement("secondary-models", HTMLDetailsElement);
  /** @type {Voice[]} */
  let voices = [];
  /** @type {ReturnType<typeof createChannel>[]} */
  let channels = [];
  let wasSecondaryActive = false;

  function createChannels() {
    const previousNames = voices.map(({ name }) => name);
    voices = ensemble.voices;
    channels = voices.map((voice) => createChannel(app, voice));
    const hasPrimary = voices.some(({ isSecondary }) => !isSecondary);
    const { primary = [], others = [] } = Object.groupBy(
      channels.map(({ channel }) => channel),
      (_, index) => (hasPrimary && voices[index].isSecondary ? "others" : "primary"),
    );
    getElement("primary-channels").replaceChildren(...primary);
    getElement("secondary-channels").replaceChildren(...others);
    secondary.hidden = !others.length;
    getElement("channels").classList.toggle("compact", voices.length >= MIN_COMPACT_VOICE_COUNT);
    const addedIndex = voices.findIndex(({ name }) => !previousNames.includes(name));
    if (previousNames.length) channels[addedIndex]?.channel.scrollIntoView({ block: "nearest" });
  }

  function render() {
    if (voices !== ensemble.voices) createChannels();
    for (const { update } of channels) update();
    const isSecondaryActive = secondary.querySelector(".channel:not(.silent)") !== null;
    if (isSecondaryActive && !wasSecondaryActive) secondary.open = true;
    wasSecondaryActive = isSecondaryActive;
  }
  ensemble.changed.listen(render);
  settings.changed.listen(render);
}

/**
 * @param {App} app
 * @param {Voice} voice
 */
function createChannel({ ensemble, settings }, voice) {
  const { name, model } = voice;
  const { description } = model;
  const color = ensemble.getColor(name);
  const level = createElement("span", { className: "level" });
  const descriptionElement = createElement(
    "p",
    { className: "hint", title: description },
    description,
  );
  const slider = createElement("input", {
    type: "range",
    step: "0.01",
    ariaLabel: `${name} weight`,
  });
  const solo = createElement("button", { ariaLabel: `Solo ${name}` }, "Solo");
  const mute = createElement("button", { ariaLabel: `Mute ${name}` }, "Mute");
  slider.oninput = () => ensemble.setWeight(voice, slider.valueAsNumber);
  solo.onclick = () => ensemble.toggleSolo(voice);
  mute.onclick = () => ensemble.toggleMute(voice);
  const isSoloOnly = !isBlendable(model);
  mute.hidden = isSoloOnly;
  const weightControl = isSoloOnly ? createElement("small", {}, "It only writes solo.") : slider;
  const heading = createElement("h3", { title: name }, name);
  const removeButton = model.base && ensemble.mayManage ? createRemoveButton(ensemble, voice) : "";
  const channel = createElement(
    "li",
    { className: "channel" },
    createElement("header", {}, createSwatch(color), heading, removeButton, solo, mute),
    descriptionElement,
    createElement("div", { className: "fader" }, weightControl, level),
  );

  function update() {
    const { blend, muted } = settings.values;
    const { models, base } = ensemble.mix;
    const weight = models.find((member) => member[1] === model.name)?.[0] ?? 0;
    const total = models.reduce((sum, [part]) => sum + part, 0);
    const percent = `${Math.round((100 * weight) / (base ? 1 : total))}%`;
    const weightLabel = blend === "product" && !base ? weight.toFixed(2) : percent;
    const isMuted = muted.includes(name);
    setText(level, weight ? weightLabel.replace("-", "−") : isMuted ? "muted" : "off");
    [slider.min, slider.max] = getWeightRange(blend, Boolean(base)).map(String);
    setSlider(slider, ensemble.getWeight(voice), level.textContent);
    solo.ariaPressed = String(settings.values.solo === name);
    mute.ariaPressed = String(isMuted);
    channel.classList.toggle("silent", !weight);
  }
  return { channel: setColor(channel, color), update };
}

/**
 * @param {App["ensemble"]} ensemble
 * @param {Voice} voice
 */
function createRemoveButton(ensemble, voice) {
  const button = createElement("button", { ariaLabel: `Remove ${voice.name}` }, "Remove");
  button.onclick = async () => {
    const question = `Remove the voice “${voice.name}”, and the server's copy of its text?`;
    if (!confirm(question)) return;
    try {
      await ensemble.deleteVoice(voice);
      getElement("new-voice").focus();
    } catch (error) {
      alert(`“${voice.name}” was not removed. ${getErrorMessage(error)}`);
    }
  };
  return button;
}
