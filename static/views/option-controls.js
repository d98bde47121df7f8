// The controls for the generation options: five sliders, and text fields under More options.

import { OPTIONS, parseOptions } from "../generation/options.js";
import { getElement, createElement, setText, setSlider } from "./dom.js";

/**
 * @import {App} from "../main.js"
 *
 * @typedef {object} SliderConfig
 * @property {"recall" | "temp" | "repetition_penalty" | "n" | "rate"} key
 * @property {string} label
 * @property {string} hint
 * @property {number[]} allowedValues In order from left to right.
 * @property {(value: number) => string} formatValue
 */

/** @param {number} count */
const createSteps = (count) => Array.from({ length: count }, (_, index) => index / 20);

/** @type {SliderConfig[]} */
const SLIDERS = [
  {
    key: "recall",
    label: "Recall",
    hint: "How far to draw on your text and notes, for their names, words and turns of phrase.",
    allowedValues: createSteps(41),
    formatValue: (value) => (value ? value.toFixed(2) : "off"),
  },
  {
    key: "temp",
    label: "Temperature",
    hint: "Low is safe and repetitive; high is wild.",
    allowedValues: createSteps(41),
    formatValue: (value) => value.toFixed(2),
  },
  {
    key: "repetition_penalty",
    label: "Repetition penalty",
    hint: "How strongly to avoid the words just written.",
    allowedValues: createSteps(20),
    formatValue: (value) => value.toFixed(2),
  },
  {
    key: "n",
    label: "Length",
    hint: "A token is a word or part of one. The last sentence is finished. At the far right it runs on until stopped.",
    allowedValues: [5, 10, 20, 40, 60, 100, 200, 400, 1000, 0],
    formatValue: (value) => (value ? `${value} tokens` : "until stopped"),
  },
  {
    key: "rate",
    label: "Pace",
    hint: "Slow enough to steer, or as fast as the server can go. A base that is no faster than reading has no pace.",
    allowedValues: [2, 4, 8, 12, 20, 40, 100, 400, 0],
    formatValue: (value) => (value ? `${value} tokens/s` : "full speed"),
  },
];

/** @param {App} app */
export function bindOptionControls(app) {
  getElement("dials").append(...SLIDERS.map((config) => createSlider(app, config)));
  getElement("options").append(...Object.keys(OPTIONS).map((key) => createOptionField(app, key)));
  const checkbox = getElement("suggests", HTMLInputElement);
  checkbox.checked = app.settings.values.suggests;
  checkbox.onchange = () => app.settings.update({ suggests: checkbox.checked });
}

/**
 * @param {App} app
 * @param {SliderConfig} config
 */
function createSlider({ settings, ensemble }, { key, label, hint, allowedValues, formatValue }) {
  const slider = createElement("input", {
    type: "range",
    id: key,
    min: "0",
    max: `${allowedValues.length - 1}`,
  });
  const valueLabel = createElement("span", { className: "level" });
  function update() {
    const value = ensemble.values[key];
    slider.disabled = key === "rate" && ensemble.isBaseSlow;
    setText(valueLabel, formatValue(value));
    setSlider(slider, allowedValues.indexOf(value), valueLabel.textContent);
  }
  slider.oninput = () => ensemble.setValue(key, allowedValues[slider.valueAsNumber]);
  for (const { changed } of [settings, ensemble]) changed.listen(update);
  update();
  const name = createElement("label", { htmlFor: key }, label);
  return createElement("div", { className: "dial", title: hint }, name, valueLabel, slider);
}

/**
 * @param {App} app
 * @param {string} key
 */
function createOptionField({ settings, controller }, key) {
  const { label, hint, placeholder } = OPTIONS[key];
  let value = settings.values.options[key] ?? "";
  const id = `option-${key}`;
  const field = createElement("input", {
    id,
    value,
    placeholder,
    className: "field",
    spellcheck: false,
  });
  const hintElement = createElement("p", { className: "hint", id: `${id}-hint` }, hint);
  const errorElement = createElement("p", {
    className: "fault",
    id: `${id}-fault`,
    ariaLive: "polite",
  });
  field.setAttribute("aria-describedby", `${hintElement.id} ${errorElement.id}`);
  field.onchange = () =>
    settings.update({ options: { ...settings.values.options, [key]: field.value } });

  function update() {
    const { options } = settings.values;
    // Again can change the seed. Other updates must not overwrite uncommitted input.
    if (value !== (options[key] ?? "")) field.value = value = options[key] ?? "";
    const serverError = controller.error?.option === key ? controller.error.message : "";
    const error = parseOptions(options).errors[key] ?? serverError;
    setText(errorElement, error);
    field.ariaInvalid = String(Boolean(error));
    if (error && controller.error) {
      getElement("more", HTMLDetailsElement).open = true;
      errorElement.scrollIntoView({ block: "nearest" });
    }
  }
  settings.changed.listen(update);
  let renderedError = controller.error;
  controller.changed.listen(() => {
    if (controller.error !== renderedError) update();
    renderedError = controller.error;
  });
  update();
  const name = createElement("label", { htmlFor: id }, label);
  return createElement("div", { className: "option" }, name, field, hintElement, errorElement);
}
