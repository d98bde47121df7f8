// Converts the settings to request options, validates them, and steers running generations.

import { parseOptions } from "./options.js";

/**
 * @import {Mix} from "../document/tokens.js"
 * @import {Ensemble} from "./ensemble.js"
 * @import {RequestError} from "./generation.js"
 * @import {Run} from "./runs.js"
 * @import {Values} from "./settings.js"
 */

const SETTINGS_WITHOUT_EFFECT_ON_OUTPUT = [
  "rate",
  "colouring",
  "coloursTypedText",
  "colorIndexes",
  "suggests",
  "theme",
];

export class Steering {
  #ensemble;
  /** The options that the running generations have. @type {Record<string, any>} */
  #sentOptions = {};
  /** @type {Mix | null} */
  #sentMix = null;

  /** @param {Ensemble} ensemble */
  constructor(ensemble) {
    this.#ensemble = ensemble;
  }

  /** Return the current options, and make them and the mix the baseline for `steerRuns`. */
  captureOptions() {
    this.#sentMix = this.#ensemble.mix;
    return (this.#sentOptions = getSamplingOptions(this.#ensemble.values));
  }

  /**
   * Send `runs` the options and the mix, where they changed since the baseline.
   * @param {Run[]} runs
   */
  steerRuns(runs) {
    const [previousOptions, previousMix] = [this.#sentOptions, this.#sentMix];
    const changedEntries = Object.entries(this.captureOptions()).filter(
      ([key, value]) => JSON.stringify(value) !== JSON.stringify(previousOptions[key]),
    );
    const { mix } = this.#ensemble;
    // A request cannot switch between bases or vocabularies, or between tokens and bytes.
    const getRestartKey = (/** @type {Mix} */ other) =>
      [other.base, ...this.#ensemble.listVocabularies(other)].join();
    for (const { generation, fixedMix } of runs) {
      const newMix = fixedMix || mix === previousMix ? null : mix;
      const needsRestart = newMix && getRestartKey(newMix) !== getRestartKey(generation.steeredMix);
      generation.steer(Object.fromEntries(changedEntries), newMix, Boolean(needsRestart));
    }
  }
}

/**
 * Return the options that can change during a generation. Null disables an option, and an invalid
 * text option is disabled.
 * @param {Values} values
 */
export function getSamplingOptions({ recall, temp, repetition_penalty, rate, options }) {
  const {
    top_k = null,
    top_p = null,
    min_p = null,
    allow = null,
    bias = {},
    ban = null,
  } = parseOptions(options).values;
  const filters = { top_k, top_p, min_p, allow, bias, ban };
  return { recall, temp, repetition_penalty, rate: rate || null, ...filters };
}

/**
 * Return the reason why no request can be sent, or null.
 * @param {Ensemble} ensemble
 * @returns {RequestError | null}
 */
export function getValidationError({ hasActiveModel, values: { options } }) {
  if (!hasActiveModel) {
    return { code: "silent", message: "Every model is silent. Raise one in the mixer." };
  }
  const [option] = Object.keys(parseOptions(options).errors);
  return option ? { code: "option", message: "One of the options needs correcting." } : null;
}

/**
 * Return a key that changes whenever `values` or `inputs` would change the generated text.
 * @param {Values} values
 * @param {unknown[]} inputs
 */
export function getOutputKey(values, inputs) {
  const entries = Object.entries(values).filter(
    ([key]) => !SETTINGS_WITHOUT_EFFECT_ON_OUTPUT.includes(key),
  );
  return JSON.stringify([entries, inputs]);
}

export function createRandomSeed() {
  return Math.floor(Math.random() * 1e9);
}
