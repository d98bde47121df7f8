// The values of the controls, persisted in localStorage.

import { Signal } from "../signal.js";

const STORAGE_KEY = "playground-settings";
const VERSION = 1;

const DEFAULTS = {
  weights: /** @type {Record<string, number>} */ ({}),
  /** Whether the page set `weights`, and the user has not changed them. */
  usesOpeningWeights: false,
  muted: /** @type {string[]} */ ([]),
  solo: "",
  blend: /** @type {"mixture" | "product"} */ ("mixture"),
  /** The chosen base, or "" for none. It holds while the server's default is `serverDefault`. */
  baseChoice: { name: "", serverDefault: "" },
  /** In place of the next three while there is a base, which needs no help with names or loops. */
  baseSampling: { recall: 0, temp: 0.5, repetition_penalty: 0.3 },
  recall: 1,
  temp: 0.85,
  repetition_penalty: 0.9,
  n: 60,
  /** Tokens a second; 0 is full speed. */
  rate: 12,
  /** The text options, unparsed. Min-p reduces a mixture's misspellings. */
  options: /** @type {Record<string, string>} */ ({ min_p: "0.05" }),
  colouring: /** @type {"model" | "surprise" | "off"} */ ("model"),
  coloursTypedText: false,
  /** The colour of each model that is not bundled. */
  colorIndexes: /** @type {Record<string, number>} */ ({}),
  suggests: true,
  theme: /** @type {"" | "light" | "dark"} */ (""),
};

/** @typedef {typeof DEFAULTS} Values */

export class Settings {
  changed = new Signal();
  /** @type {Values} */
  values = { ...DEFAULTS, ...loadValues() };

  /** @param {Partial<Values>} changes */
  update(changes) {
    this.values = { ...this.values, ...changes };
    // Another tab may have stored other settings, so only the changed keys are overwritten.
    const mix = getMixSettings(this.values);
    const hasMixChanged = Object.keys(changes).some((key) => key in mix);
    const values = { ...loadValues(), ...changes, ...(hasMixChanged && mix) };
    try {
      localStorage.setItem(STORAGE_KEY, JSON.stringify({ version: VERSION, values }));
    } catch {
      // Without storage, the settings last until the page closes.
    }
    this.changed.emit();
  }
}

/**
 * Return the settings that determine the mix.
 * @param {Values} values
 */
export function getMixSettings({ weights, usesOpeningWeights, muted, solo, blend }) {
  return { weights, usesOpeningWeights, muted, solo, blend };
}

/** @returns {Partial<Values>} */
function loadValues() {
  try {
    const { version, values } = JSON.parse(localStorage[STORAGE_KEY]);
    return version === VERSION ? values : {};
  } catch {
    return {};
  }
}
