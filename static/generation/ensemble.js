// The server's models, and the mix that results from the base, weight, solo and mute settings.

import { Signal } from "../signal.js";
import {
  assignColorIndexes,
  computeMix,
  getColorIndex,
  getOpeningWeights,
  getVoiceName,
  getWeight,
  isBlendable,
  listVoices,
} from "./voices.js";

/**
 * @import {Connection} from "../api/connection.js"
 * @import {Settings, Values} from "./settings.js"
 * @import {Mix} from "../document/tokens.js"
 * @import {Voice} from "./voices.js"
 *
 * @typedef {object} Model
 * @property {string} name
 * @property {string} architecture
 * @property {string} vocabulary
 * @property {string} description
 * @property {string[]} prompts
 * @property {string | null} base The model that an instant voice is built on.
 * @property {boolean} can_be_voice
 * @property {boolean} has_chat_template
 */

const LOADING_INTERVAL = 500; // While the server is loading a model.
const REFRESH_INTERVAL = 15_000;

export class Ensemble {
  /** Emits when the models or the mix change. */
  changed = new Signal();
  /** Emits after each model listing from the server, changed or not. */
  listed = new Signal();
  /** @type {Model[]} */
  models = [];
  /** The names of the models that can be chosen as the base. @type {string[]} */
  baseNames = [];
  /** The model that supplies the sense. @type {Model | undefined} */
  base;
  /** Its identity changes only when its value does. @type {Voice[]} */
  voices = [];
  /** Its identity changes only when its value does. @type {Mix} */
  mix = { models: [], blend: "mixture" };
  /** The server's limits that the page enforces. */
  limits = { n: Infinity, prompt: Infinity, notes: Infinity, upload: Infinity, rewrite: Infinity };
  /** Whether the server lets this page make, remove and download voices. */
  mayManage = false;

  #settings;
  #connection;
  #refreshTimer = 0;
  #defaultBase = "";
  /** @type {string[]} */
  #slowBaseNames = [];

  /**
   * @param {Connection} connection
   * @param {Settings} settings
   */
  constructor(connection, settings) {
    this.#connection = connection;
    this.#settings = settings;
    settings.changed.listen(() => this.#updateMix() && this.changed.emit());
    connection.changed.listen(() => this.refresh());
    addEventListener("focus", () => this.refresh());
    setInterval(() => this.refresh(), REFRESH_INTERVAL);
  }

  /** The voices that can be blended where there is no base. */
  get blendableVoices() {
    return listVoices(this.models.filter(isBlendable), this.baseNames, false);
  }

  /** The blendable voices that share the vocabulary of the one with the largest weight. */
  get compatibleVoices() {
    const [[, primaryName] = []] = this.mix.models.toSorted(([a], [b]) => b - a);
    const voices = this.blendableVoices;
    const primary =
      (!this.base && voices.find(({ model }) => model.name === primaryName)) ||
      (voices.find(({ name }) => name === "general") ?? voices[0]);
    return voices.filter(({ model }) => model.vocabulary === primary.model.vocabulary);
  }

  get hasActiveModel() {
    return this.mix.models.some(([weight]) => weight > 0);
  }

  /** Whether the base is expected to write no faster than one reads. */
  get isBaseSlow() {
    return this.#slowBaseNames.includes(this.base?.name ?? "");
  }

  /** The settings in effect. A base has its own sampling values, and a slow one has no pace. */
  get values() {
    const { values } = this.#settings;
    if (!this.base) return values;
    return { ...values, ...values.baseSampling, rate: this.isBaseSlow ? 0 : values.rate };
  }

  /**
   * Change one of `values`.
   * @param {keyof Values["baseSampling"] | "n" | "rate"} key
   * @param {number} value
   */
  setValue(key, value) {
    const { baseSampling } = this.#settings.values;
    const changes = { [key]: value };
    const isForBase = this.base && key in baseSampling;
    this.#settings.update(isForBase ? { baseSampling: { ...baseSampling, ...changes } } : changes);
  }

  /** @param {string[]} names */
  setSlowBases(names) {
    const wasSlow = this.isBaseSlow;
    this.#slowBaseNames = names;
    if (this.isBaseSlow !== wasSlow) this.changed.emit();
  }

  /**
   * Return the vocabularies that `mix` samples from. The server blends several by bytes.
   * @param {Mix} mix
   */
  listVocabularies({ base, models } = this.mix) {
    const names = base ? [base] : models.map(([, name]) => name);
    const members = this.models.filter(({ name }) => names.includes(name));
    return [...new Set(members.map(({ vocabulary }) => vocabulary))].sort();
  }

  /** Return whether `mix` has a sequence-to-sequence model, which answers a text. */
  isSeq2Seq(mix = this.mix) {
    const blendable = this.models.filter(isBlendable);
    return mix.models.some(([, name]) => !blendable.some((model) => model.name === name));
  }

  /**
   * Return the name of the CSS colour for the model `name`. The base in use is grey.
   * @param {string} name
   */
  getColor(name) {
    const index = getColorIndex(this.#settings.values.colorIndexes, name);
    if (name === this.base?.name) return "base";
    return index === undefined ? "plain" : `model-${index}`;
  }

  /** @param {Voice} voice */
  getWeight({ name }) {
    return getWeight(this.#settings.values, name, Boolean(this.base));
  }

  /**
   * Return whether the server still has every model of `mix`.
   * @param {Mix} mix
   */
  isServed(mix) {
    return mix.models.every(([, name]) => this.models.some((model) => model.name === name));
  }

  /**
   * Use the base `name`, or none if it is empty, until the server's default changes.
   * @param {string} name
   */
  chooseBase(name) {
    this.#settings.update({ baseChoice: { name, serverDefault: this.#defaultBase } });
    if (!this.hasActiveModel) this.#applyOpeningWeights();
  }

  /**
   * Set the voice's weight, and clear any mute or solo that would override it.
   * @param {{name: string}} voice
   * @param {number} weight
   */
  setWeight({ name }, weight, solo = "") {
    const { weights, muted, usesOpeningWeights } = this.#settings.values;
    const displayed = this.voices.map((voice) => [voice.name, this.getWeight(voice)]);
    this.#settings.update({
      weights: {
        ...weights,
        ...(usesOpeningWeights && Object.fromEntries(displayed)),
        [name]: weight,
      },
      muted: muted.filter((other) => other !== name),
      solo,
      usesOpeningWeights: false,
    });
  }

  /**
   * Solo the voice, unless it already has the largest weight among the voices.
   * @param {Voice} voice
   */
  prioritizeVoice({ name, model }) {
    const values = { ...this.#settings.values, solo: "" };
    const models = computeMix(values, this.voices, this.base?.name).models.slice(this.base ? 1 : 0);
    const maxWeight = Math.max(0, ...models.map(([weight]) => weight));
    const isPrimary = models.some((member) => member[1] === model.name && member[0] === maxWeight);
    this.#settings.update({ solo: isPrimary ? "" : name });
  }

  /** @param {Voice} voice */
  toggleSolo({ name }) {
    this.#settings.update({ solo: this.#settings.values.solo === name ? "" : name });
  }

  /** @param {Voice} voice */
  toggleMute({ name }) {
    const { muted, solo } = this.#settings.values;
    this.#settings.update({
      muted: muted.includes(name) ? muted.filter((other) => other !== name) : [...muted, name],
      solo: solo === name ? "" : solo,
    });
  }

  /**
   * Set the weights to `mixture`, and those of all other voices to zero.
   * @param {Mix["models"]} mixture
   */
  setMixture(mixture) {
    const weights = { ...this.#settings.values.weights };
    for (const { name } of this.blendableVoices) weights[name] = 0;
    for (const [weight, name] of mixture) {
      weights[getVoiceName(name)] = Math.round(weight * 100) / 100;
    }
    const usesOpeningWeights = false;
    this.#settings.update({ weights, muted: [], solo: "", blend: "mixture", usesOpeningWeights });
  }

  /**
   * Solo the new voice `name`, and raise its weight so that it stays in a later blend.
   * @param {string} name
   */
  async activateNewVoice(name) {
    await this.refresh();
    this.setWeight({ name }, 1, name);
  }

  /**
   * Delete an instant voice from the server.
   * @param {Voice} voice
   */
  async deleteVoice({ name }) {
    await this.#connection.fetchJson("DELETE", `voices/${encodeURIComponent(name)}`);
    await this.refresh();
    const { [name]: _index, ...colorIndexes } = this.#settings.values.colorIndexes;
    this.#settings.update({ colorIndexes });
  }

  async refresh() {
    // A failure here is a lost connection, which has its own notice.
    const reply = await this.#connection.fetchReply("models").catch(() => null);
    if (!reply) return;
    [this.limits, this.mayManage] = [reply.limits, reply.may_manage];
    clearTimeout(this.#refreshTimer);
    if (reply.loading?.length)
      this.#refreshTimer = setTimeout(() => this.refresh(), LOADING_INTERVAL);
    this.#setModels(reply.models, reply.bases, reply.default_base ?? "");
    this.listed.emit();
  }

  /**
   * @param {Model[]} models
   * @param {string[]} baseNames
   * @param {string} defaultBase
   */
  #setModels(models, baseNames, defaultBase) {
    if (isEqual([models, defaultBase], [this.models, this.#defaultBase])) return;
    [this.models, this.baseNames, this.#defaultBase] = [models, baseNames, defaultBase];
    const names = models.map(({ name }) => name);
    const colorIndexes = assignColorIndexes(this.#settings.values.colorIndexes, names);
    this.#settings.update({ colorIndexes });
    if (!this.blendableVoices.length) this.#settings.update({ solo: names[0] });
    else if (this.#needsOpeningWeights()) this.#applyOpeningWeights();
    this.changed.emit();
  }

  /** Return whether no weight was ever set, or all non-zero ones belong to removed models. */
  #needsOpeningWeights() {
    const { weights, solo } = this.#settings.values;
    const names = Object.keys(weights);
    if (!names.length) return true;
    const nonZeroNames = names.filter((name) => getWeight(this.#settings.values, name, false));
    const isListed = (/** @type {string} */ name) =>
      this.models.some((model) => getVoiceName(model.name) === name);
    return nonZeroNames.length > 0 && ![...nonZeroNames, solo].some(isListed);
  }

  #applyOpeningWeights() {
    const weights = {
      ...this.#settings.values.weights,
      ...getOpeningWeights(this.blendableVoices),
    };
    this.#settings.update({ weights, usesOpeningWeights: true });
  }

  /** Derive the base, the voices and the mix from the settings, and return whether they changed. */
  #updateMix() {
    const { values } = this.#settings;
    const { name, serverDefault } = values.baseChoice;
    const isChoiceValid =
      serverDefault === this.#defaultBase && (!name || this.baseNames.includes(name));
    const baseName = isChoiceValid ? name : this.#defaultBase;
    this.base = this.models.find((model) => model.name === baseName);
    const voices = listVoices(this.models, this.baseNames, Boolean(this.base));
    const mix = computeMix(values, voices, this.base?.name);
    const [hasSameVoices, hasSameMix] = [isEqual(voices, this.voices), isEqual(mix, this.mix)];
    if (!hasSameVoices) this.voices = voices;
    if (!hasSameMix) this.mix = mix;
    return !hasSameVoices || !hasSameMix;
  }
}

/**
 * @param {unknown} a
 * @param {unknown} b
 */
function isEqual(a, b) {
  return JSON.stringify(a) === JSON.stringify(b);
}
