// The card that lists the likeliest tokens at a position. It opens only on a command: opened by
// hover or tap, it would cover whatever the user is about to press.

import { getModelShares, isRecalled } from "../document/tokens.js";
import { countWords } from "../editor/outline.js";
import { findReplacedEnd } from "../generation/alternative.js";
import { getVoiceName } from "../generation/voices.js";
import { coalescePerFrame } from "../signal.js";
import {
  createElement,
  createSwatch,
  formatCount,
  getElement,
  getErrorMessage,
  setColor,
  setText,
} from "./dom.js";

/**
 * @import {Mix, TokenRecord} from "../document/tokens.js"
 * @import {Editor} from "../editor/editor.js"
 * @import {DocumentToken} from "../generation/token-scorer.js"
 * @import {App} from "../main.js"
 */

/** The distance between the card and its token or the window's edge, in pixels. */
const GAP = 6;

export class AlternativesCard {
  #app;
  #editor;
  #card = getElement("alternatives");
  #list = getElement("choices");
  /** @type {DocumentToken | null} */
  #token = null;
  /** The text when the card opened. The card closes when it changes. */
  #text = "";
  /** Incremented on each open and close, so that a stale reply is ignored. */
  #requestCount = 0;

  /**
   * @param {App} app
   * @param {Editor} editor
   */
  constructor(app, editor) {
    this.#app = app;
    this.#editor = editor;
    addEventListener("pointerdown", ({ target }) => this.#contains(target) || this.close());
    editor.root.addEventListener("keydown", ({ key }) => key === "Escape" || this.close());
    this.#card.addEventListener("keydown", (event) => this.#handleKeyDown(event));
    this.#card.addEventListener("focusout", ({ relatedTarget }) => {
      if (relatedTarget && !this.#contains(relatedTarget)) this.close();
    });
    editor.moved.listen(coalescePerFrame(() => this.#updatePosition()));
  }

  get isOpen() {
    return !this.#card.hidden;
  }

  /** Open and focus the card for the token before the cursor. */
  openAtCursor() {
    const { controller, store } = this.#app;
    controller.stop();
    const { cursor } = store.tree;
    // Typing in the card goes to the text, where it would replace a selection.
    this.#editor.view.dispatch({ selection: { anchor: cursor } });
    this.#open(Math.max(cursor - 1, 0));
  }

  close() {
    this.#requestCount++;
    if (!this.#token) return;
    this.#token = null;
    if (this.#contains(document.activeElement)) this.#editor.focusUnlessTouch();
    this.#card.hidden = true;
    this.#editor.setHighlights("alternatives", []);
  }

  /** @param {EventTarget | null} target */
  #contains(target) {
    return target instanceof Node && this.#card.contains(target);
  }

  /** @param {number} offset */
  async #open(offset) {
    const { scorer, store, controller } = this.#app;
    const requestNumber = ++this.#requestCount;
    const { text } = store.tree;
    const token = await scorer.fetchTokenAt(offset);
    if (!token || requestNumber !== this.#requestCount) return;
    let rows = /** @type {HTMLElement[]} */ ([]);
    let hint = "The models expect the text to end here.";
    try {
      const { offset: start, mix, records } = await scorer.fetchAlternatives(token);
      const maxProbability = Math.exp(records[0]?.logprob ?? 0);
      rows = records.map((record) => {
        const row = this.#createRow(record, mix, maxProbability);
        row.ariaCurrent = String(record.token === text.slice(start, token.end));
        row.onclick = () => {
          this.close();
          controller.chooseAlternative(start, record, mix);
        };
        return row;
      });
      const wordCount = countWords(text.slice(token.end, findReplacedEnd(store.tree, start)));
      const replacement = wordCount
        ? `, in place of the next ${formatCount(wordCount, "word")}`
        : "";
      if (rows.length) hint = `Choose one to write on from it${replacement}.`;
    } catch (error) {
      hint = getErrorMessage(error);
    }
    if (requestNumber !== this.#requestCount || text !== store.tree.text) return;

    [this.#token, this.#text] = [token, text];
    this.#renderHeading(token, text.slice(token.start, token.end));
    setText(getElement("choices-hint"), hint);
    setText(getElement("choice-shares"), "");
    this.#list.replaceChildren(...rows);
    this.#card.hidden = false;
    this.#editor.setHighlights("alternatives", [
      { from: token.start, to: token.end, className: "inspected" },
    ]);
    this.#editor.scrollIntoView(token.start);
    (rows[0] ?? this.#card).focus();
    this.#updatePosition();
  }

  /**
   * @param {DocumentToken} token
   * @param {string} tokenText
   */
  #renderHeading(token, tokenText) {
    const { logprob, isTyped, mix } = token;
    const leader = getVoiceName(token.leader);
    const origin = isRecalled(token)
      ? ["mostly", createSwatch("recalled"), "recalled"]
      : [
          isTyped ? "most like" : "mostly",
          createSwatch(this.#app.ensemble.getColor(leader)),
          leader,
        ];
    // A base's rewrite is not scored.
    const probability = mix.base && !logprob ? "" : `${formatPercent(Math.exp(logprob))} · `;
    const summary = probability + (isTyped ? "typed, " : "");
    setText(getElement("token"), formatToken(tokenText));
    getElement("token-facts").replaceChildren(summary, ...origin);
  }

  /**
   * @param {TokenRecord} record
   * @param {Mix} mix
   * @param {number} maxProbability The probability of a full-width bar.
   */
  #createRow(record, mix, maxProbability) {
    const probability = Math.exp(record.logprob ?? 0);
    const { recalled = 0 } = record;
    const sources = getModelShares(record, mix).map((share, index) => {
      const name = getVoiceName(mix.models[index][1]);
      return { name, color: this.#app.ensemble.getColor(name), share: share * (1 - recalled) };
    });
    if (recalled) sources.push({ name: "recalled", color: "recalled", share: recalled });
    const segments = sources.map(({ color, share }) => {
      const segment = setColor(createElement("i"), color);
      segment.style.width = `${(100 * share * probability) / maxProbability}%`;
      return segment;
    });
    const shareLabels = sources
      .toSorted((a, b) => b.share - a.share)
      .map(({ name, share }) => `${name} ${formatPercent(share)}`);
    const row = createElement(
      "button",
      { className: "choice", title: shareLabels.join(", ") },
      createElement("span", { className: "word" }, formatToken(record.token)),
      createElement("span", { className: "bar" }, ...segments),
      createElement("span", { className: "probability" }, formatPercent(probability)),
    );
    row.onfocus = row.onpointerenter = () =>
      setText(getElement("choice-shares"), shareLabels.slice(0, 2).join(" · "));
    return row;
  }

  /** Position the card below or above its token. Close it if the token changed or is out of view. */
  #updatePosition() {
    if (!this.#token) return;
    const isCurrent = this.#app.store.tree.text === this.#text;
    const rect = isCurrent && this.#editor.getVisibleRect(this.#token.end, -1);
    if (!rect) return this.close();
    const { offsetWidth: width, offsetHeight: height, style } = this.#card;
    const fitsBelow = rect.bottom + height + 2 * GAP < innerHeight;
    const maxLeft = this.#editor.scroller.getBoundingClientRect().right - width - GAP;
    style.top = `${Math.max(fitsBelow ? rect.bottom + GAP : rect.top - GAP - height, GAP)}px`;
    style.left = `${Math.max(Math.min(rect.left - width / 4, maxLeft), GAP)}px`;
  }

  /** @param {KeyboardEvent} event */
  #handleKeyDown(event) {
    if (!this.#token) return;
    if (this.#editor.redirectTyping(event)) return this.close();
    const rows = /** @type {HTMLElement[]} */ ([...this.#list.children]);
    const index = rows.findIndex((row) => row === document.activeElement);
    if (event.key === "ArrowDown") rows[(index + 1) % rows.length]?.focus();
    else if (event.key === "ArrowUp") rows.at(index - 1)?.focus();
    else if (event.key === "ArrowLeft") this.#open(this.#token.start - 1);
    else if (event.key === "ArrowRight") this.#open(this.#token.end);
    else return;
    event.preventDefault();
  }
}

/**
 * Return `token` with visible symbols for white space.
 * @param {string} token
 */
function formatToken(token) {
  return token.replaceAll("\n", "↵").trim() || "␣";
}

/** @param {number} fraction */
function formatPercent(fraction) {
  if (fraction < 0.001) return "<0.1%";
  return `${(100 * fraction).toFixed(fraction < 0.1 ? 1 : 0)}%`;
}
