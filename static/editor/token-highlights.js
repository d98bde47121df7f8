// Colours the tokens in the viewport, and renders the legend. Generated text gets a background
// colour. Typed text is plain, or underlined if the user asks for its colours.

import { groupRecallByWord, isRecalled } from "../document/tokens.js";
import { getVoiceName } from "../generation/voices.js";
import { coalescePerFrame } from "../signal.js";
import { bindRadios, createElement, createSwatch, getElement, setColor } from "../views/dom.js";

/**
 * @import {Token} from "../document/tokens.js"
 * @import {App} from "../main.js"
 * @import {Editor} from "./editor.js"
 * @import {Highlight} from "./highlights.js"
 */

/** A token's surprise level is the number of these thresholds that its probability is below. */
const SURPRISE_THRESHOLDS = [0.3, 0.08, 0.015, 0.002];
const SURPRISE_COLORS = [0, 1, 2, 3, 4].map((level) => `surprise-${level}`);
/** Pixels coloured beyond the visible area, since scrolling runs ahead of the page's script. */
const OVERSCAN = 300;
/** The source name of recalled tokens. It cannot collide, since no model name is empty. */
const RECALL_SOURCE = "";

/**
 * Return the name of the CSS colour of `token` in the selected colouring mode.
 * @param {App} app
 * @param {Token} token
 */
export function getTokenColor({ settings, ensemble }, token) {
  const { colouring } = settings.values;
  if (colouring === "model") return getSourceColor(ensemble, getSource(token));
  if (colouring === "off") return "plain";
  const probability = Math.exp(token.logprob);
  return SURPRISE_COLORS[SURPRISE_THRESHOLDS.filter((threshold) => probability < threshold).length];
}

/**
 * Return the largest contributor to `token`: a model's name, or `RECALL_SOURCE`.
 * @param {Token} token
 */
function getSource(token) {
  return isRecalled(token) ? RECALL_SOURCE : getVoiceName(token.leader);
}

/**
 * @param {App["ensemble"]} ensemble
 * @param {string} source
 */
function getSourceColor(ensemble, source) {
  return source === RECALL_SOURCE ? "recalled" : ensemble.getColor(source);
}

export class TokenHighlighter {
  #app;
  #editor;
  /** The source selected in the legend, whose tokens alone are coloured. @type {string | null} */
  #sourceFilter = null;
  #legendCacheKey = "";
  #renderSoon = coalescePerFrame(() => this.#render());

  /**
   * @param {App} app
   * @param {Editor} editor
   */
  constructor(app, editor) {
    this.#app = app;
    this.#editor = editor;
    const { scorer, settings, ensemble, connection } = app;
    bindRadios(settings, "colouring");
    const checkbox = getElement("colour-typed", HTMLInputElement);
    checkbox.checked = settings.values.coloursTypedText;
    checkbox.onchange = () => settings.update({ coloursTypedText: checkbox.checked });
    editor.moved.listen(this.#renderSoon);
    for (const { changed } of [scorer, settings, ensemble, connection])
      changed.listen(this.#renderSoon);
    this.#renderSoon();
  }

  #render() {
    const { scorer, ensemble, store } = this.#app;
    const { colouring, coloursTypedText, recall } = ensemble.values;
    // A slow base would spend half a minute on each screen of text.
    const includesTyped = coloursTypedText && colouring !== "off" && !ensemble.isBaseSlow;
    getElement("colour-typed", HTMLInputElement).disabled = ensemble.isBaseSlow;
    const span = this.#editor.getVisibleSpan(OVERSCAN);
    if (includesTyped) scorer.scheduleScoring(span);

    const sources = new Set(ensemble.mix.models.map(([, name]) => getVoiceName(name)));
    if (recall) sources.add(RECALL_SOURCE);
    const sourceFilter = colouring === "model" ? this.#sourceFilter : null;
    /** @type {Highlight[]} */
    const highlights = [];
    for (const token of groupRecallByWord(scorer.iterateTokens(span), store.tree.text)) {
      if (token.isTyped && !includesTyped) continue;
      const source = getSource(token);
      sources.add(source);
      if (sourceFilter !== null && source !== sourceFilter) continue;
      const className = `${token.isTyped ? "typed" : "generated"} ${getTokenColor(this.#app, token)}`;
      const last = highlights.at(-1);
      if (last?.className === className && last.to === token.start) last.to = token.end;
      else highlights.push({ className, from: token.start, to: token.end });
    }
    this.#editor.setHighlights("tokens", highlights);
    this.#renderLegend(sourceFilter === null ? sources : sources.add(sourceFilter));
  }

  /** @param {Set<string>} sources The sources in the mix or in the viewport. */
  #renderLegend(sources) {
    const { ensemble, settings } = this.#app;
    const { colouring } = settings.values;
    const entries = [...sources].map((source) => [getSourceColor(ensemble, source), source]);
    entries.sort((a, b) => String(a).localeCompare(String(b), "en", { numeric: true }));
    const cacheKey = JSON.stringify([colouring, entries]);
    if (cacheKey === this.#legendCacheKey) return;
    this.#legendCacheKey = cacheKey;

    const scale = SURPRISE_COLORS.map((color) => setColor(createElement("i"), color));
    const legends = {
      model: entries.map(([color, source]) => this.#createLegendButton(color, source)),
      surprise: [createElement("span", { className: "scale" }, "expected", ...scale, "surprising")],
      off: [],
    };
    getElement("legend").replaceChildren(...legends[colouring]);
    getElement("workspace").dataset.colouring = colouring;
  }

  /**
   * @param {string} color
   * @param {string} source
   */
  #createLegendButton(color, source) {
    const isRecall = source === RECALL_SOURCE;
    const origin = isRecall ? "recalled from your text and notes" : `of ${source}`;
    const title = `Colour only the tokens ${origin}`;
    const ariaPressed = String(source === this.#sourceFilter);
    const button = createElement("button", { className: "chip", title, ariaPressed });
    button.append(createSwatch(color), isRecall ? "recalled" : source);
    button.onclick = () => {
      this.#sourceFilter = source === this.#sourceFilter ? null : source;
      for (const chip of getElement("legend").children) {
        chip.ariaPressed = String(chip === button && this.#sourceFilter !== null);
      }
      this.#renderSoon();
    };
    return button;
  }
}
