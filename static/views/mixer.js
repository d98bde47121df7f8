// The mixer: the blend type, the models' channels, and "Match my text".

import { MAX_FIT_LENGTH, fitMixture } from "../generation/fit-mixture.js";
import { getMixSettings } from "../generation/settings.js";
import { bindChannels } from "./mixer-channels.js";
import { bindRadios, getElement, getErrorMessage, setText } from "./dom.js";

/**
 * @import {Voice} from "../generation/voices.js"
 * @import {App} from "../main.js"
 */

const BLEND_HINTS = {
  mixture: "Each model gets its share of the say.",
  product: "They must agree. Below zero steers away.",
};
const BYTE_BLEND_HINT = "Different vocabularies blend letter by letter, which is slower.";

/** @param {App} app */
export function bindMixer(app) {
  const { ensemble, settings } = app;

  function render() {
    setText(getElement("blend-hint"), BLEND_HINTS[settings.values.blend]);
    getElement("blend").hidden = Boolean(ensemble.base);
    setText(
      getElement("blend-caveat"),
      ensemble.listVocabularies().length > 1 ? BYTE_BLEND_HINT : "",
    );
    const hasNoActiveModel = ensemble.models.length > 0 && !ensemble.hasActiveModel;
    setText(
      getElement("mixer-fault"),
      hasNoActiveModel ? "Raise at least one model above zero." : "",
    );
  }

  bindRadios(settings, "blend");
  ensemble.changed.listen(render);
  settings.changed.listen(render);
  bindChannels(app);
  bindMatchButton(app);
  render();
}

/** @param {App} app */
function bindMatchButton({ connection, context, ensemble, store, settings }) {
  const showResult = (/** @type {string} */ message) =>
    setText(getElement("match-result"), message);
  /** The latest fit, while it runs or its result is displayed. */
  let latest = { tree: store.tree, abortController: new AbortController(), hasFailed: false };
  function cancelMatch() {
    latest.abortController.abort();
    showResult("");
  }

  async function matchText() {
    cancelMatch();
    const { tree } = store;
    latest = { tree, abortController: new AbortController(), hasFailed: false };
    const { signal } = latest.abortController;
    const text = tree.selected || tree.text;
    const truncationNote =
      text.length > MAX_FIT_LENGTH
        ? `last ${MAX_FIT_LENGTH.toLocaleString("en")} characters of the `
        : "";
    const subject = truncationNote + (tree.selected ? "selection" : "text");
    const isFitted = (/** @type {Voice} */ voice) =>
      !voice.isSecondary || ensemble.getWeight(voice);
    const names = ensemble.compatibleVoices.filter(isFitted).map(({ model }) => model.name);
    const hasOtherVocabulary = names.length < ensemble.blendableVoices.filter(isFitted).length;
    const caveat = hasOtherVocabulary ? " Models with another vocabulary were left out." : "";
    try {
      if (!text.trim()) throw new Error("Type or paste some text first.");
      if (!names.length) throw new Error("No model here can be matched to a text.");
      showResult("Reading…");
      const fitted = await fitMixture(connection, names, text, context.options, signal);
      ensemble.setMixture(fitted.models);
      showResult(
        `Matched to the ${subject}: ${fitted.bits_per_byte.toFixed(2)} bits a byte.${caveat}`,
      );
    } catch (error) {
      if (signal.aborted) return;
      latest.hasFailed = true;
      showResult(getErrorMessage(error));
    }
  }

  getElement("match").onclick = matchText;
  // Cancel the fit when the mix changes, or its reply would overwrite that change.
  let mixKey = JSON.stringify(getMixSettings(settings.values));
  settings.changed.listen(() => {
    const newMixKey = JSON.stringify(getMixSettings(settings.values));
    if (newMixKey !== mixKey) cancelMatch();
    mixKey = newMixKey;
  });
  store.changed.listen(() => (store.tree !== latest.tree || latest.hasFailed) && cancelMatch());
  connection.changed.listen(() => latest.hasFailed && connection.state === "open" && cancelMatch());
}
