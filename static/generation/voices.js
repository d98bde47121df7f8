// The mixer's voices, their colours, and the mix that their settings give.

/**
 * @import {Model} from "./ensemble.js"
 * @import {Values} from "./settings.js"
 * @import {Mix} from "../document/tokens.js"
 *
 * @typedef {object} Voice One slider.
 * @property {string} name Its key in the settings.
 * @property {Model} model The copy that runs.
 * @property {boolean} isSecondary Whether the mixer lists it under More models.
 */

const BUNDLED_VOICES = ["austen", "shakespeare", "holmes", "fairytale", "scripture"];
const LARGER_SUFFIX = "-135m";
/** In the order of their colours. */
const BUNDLED_NAMES = [...BUNDLED_VOICES, "general", "general-xl"];
const MAX_STRENGTH = 2;

/** On present-day prose, general keeps the sentences plain while austen still shows. */
const DEFAULT_WEIGHTS = { general: 0.6, austen: 0.4 };
/** For other models. Equal weights cause misspellings, as one model finishes another's word. */
const FALLBACK_WEIGHTS = [0.7, 0.3];

/**
 * Return the name of a bundled voice without its size suffix.
 * @param {string} name
 */
export function getVoiceName(name) {
  return BUNDLED_VOICES.find((voice) => voice + LARGER_SUFFIX === name) ?? name;
}

/**
 * Return whether `model` can blend and score, which a sequence-to-sequence one cannot.
 * @param {Model} model
 */
export function isBlendable({ architecture }) {
  return architecture !== "t5";
}

/**
 * Return one voice for each slider: the instant voices, the bundled ones, and then the others.
 * A base takes a voice's larger copy, which is clearer. Alone, the smaller one runs.
 * @param {Model[]} models
 * @param {string[]} baseNames
 * @param {boolean} hasBase
 * @returns {Voice[]}
 */
export function listVoices(models, baseNames, hasBase) {
  const usable = models.filter((model) => !hasBase || model.can_be_voice);
  const voices = [...Map.groupBy(usable, ({ name }) => getVoiceName(name))].map(
    ([name, copies]) => ({
      name,
      model: copies.find((copy) => (copy.name !== name) === hasBase) ?? copies[0],
      isSecondary: name === "general-xl" || baseNames.includes(name),
    }),
  );
  const order = ["general", ...BUNDLED_VOICES];
  const getRank = (/** @type {Voice} */ { name, model }) =>
    model.base ? -1 : [...order, name].indexOf(name);
  return voices.sort((a, b) => getRank(a) - getRank(b));
}

/**
 * Return the weights of a first visit: `DEFAULT_WEIGHTS`, or else two voices of one vocabulary.
 * @param {Voice[]} voices
 * @returns {Record<string, number>}
 */
export function getOpeningWeights(voices) {
  const compatible = voices.filter(({ model }) => model.vocabulary === voices[0].model.vocabulary);
  const names = compatible.map(({ name }) => name);
  const defaultNames = Object.keys(DEFAULT_WEIGHTS);
  const defaults = voices.filter(({ name }) => defaultNames.includes(name));
  if (defaults.length === 2 && defaults[0].model.vocabulary === defaults[1].model.vocabulary) {
    return DEFAULT_WEIGHTS;
  }
  return Object.fromEntries(names.slice(0, 2).map((name, i) => [name, FALLBACK_WEIGHTS[i]]));
}

/**
 * Return the lowest and highest slider value.
 * @param {Values["blend"]} blend
 * @param {boolean} hasBase
 */
export function getWeightRange(blend, hasBase) {
  if (hasBase) return [0, MAX_STRENGTH];
  return blend === "product" ? [-1, MAX_STRENGTH] : [0, 1];
}

/**
 * Return the slider value of the voice `name`. The user did not choose the opening weights, so
 * they do not apply to a base.
 * @param {Values} values
 * @param {string} name
 * @param {boolean} hasBase
 */
export function getWeight({ weights, blend, usesOpeningWeights }, name, hasBase) {
  if (hasBase && usesOpeningWeights) return 0;
  const [min, max] = getWeightRange(blend, hasBase);
  return Math.min(Math.max(Number(weights[name]) || 0, min), max);
}

/**
 * @param {Values} values
 * @param {Voice[]} voices
 * @param {string | undefined} base
 * @returns {Mix}
 */
export function computeMix(values, voices, base) {
  const soloVoice = voices.find(({ name }) => name === values.solo);
  /** @type {Mix["models"]} */
  const models = soloVoice
    ? [[1, soloVoice.model.name]]
    : voices.flatMap(({ name, model }) => {
        const weight = getWeight(values, name, Boolean(base));
        const isActive = weight && isBlendable(model) && !values.muted.includes(name);
        return isActive ? [/** @type {[number, string]} */ ([weight, model.name])] : [];
      });
  return base ? createBaseMix(base, models) : { models, blend: values.blend };
}

/**
 * @param {string} base
 * @param {Mix["models"]} voices
 * @returns {Mix}
 */
export function createBaseMix(base, voices) {
  return { models: [[1, base], ...voices], blend: "product", base };
}

/**
 * Return the request options for `mix`.
 * @param {Mix} mix
 */
export function getMixOptions({ models, blend, base }) {
  return { models: base ? models.slice(1) : models, blend, base };
}

/**
 * Return the mixes that Compare shows beside `mix`: its base alone, and each of several voices
 * alone. A single voice with no base is shown beside one other, the most neutral.
 * @param {Mix} mix
 * @param {Voice[]} voices
 * @returns {{label: string, mix: Mix}[]}
 */
export function listComparedMixes(mix, voices) {
  const { base, blend } = mix;
  let names = getMixOptions(mix).models.map(([, name]) => name);
  if (base && !names.length) return [];
  if (names.length === 1) {
    const others = voices.filter(({ model }) => model.name !== names[0] && isBlendable(model));
    const neutral = others.find(({ name }) => name === "general") ?? others[0];
    names = neutral && !base ? [neutral.model.name] : [];
  }
  const soloMixes = names.map((name) => {
    const models = /** @type {Mix["models"]} */ ([[1, name]]);
    const soloMix = base ? createBaseMix(base, models) : { models, blend };
    return { label: getVoiceName(name), mix: soloMix };
  });
  return base ? [{ label: "No voice", mix: createBaseMix(base, []) }, ...soloMixes] : soloMixes;
}

/**
 * Return `assigned`, with an unused colour index for each of `names` that lacks one.
 * @param {Record<string, number>} assigned
 * @param {string[]} names
 */
export function assignColorIndexes(assigned, names) {
  const indexes = new Map(Object.entries(assigned));
  for (const name of names.toSorted()) {
    if (getColorIndex(assigned, name) !== undefined) continue;
    const usedIndexes = new Set(indexes.values());
    let index = BUNDLED_NAMES.length;
    while (usedIndexes.has(index)) index++;
    indexes.set(name, index);
  }
  return Object.fromEntries(indexes);
}

/**
 * @param {Record<string, number>} assigned
 * @param {string} name
 */
export function getColorIndex(assigned, name) {
  const bundledIndex = BUNDLED_NAMES.indexOf(getVoiceName(name));
  if (bundledIndex >= 0) return bundledIndex;
  return Object.hasOwn(assigned, name) ? assigned[name] : undefined;
}
