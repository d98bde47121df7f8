// The panel of candidates from Branch, Compare or Rewrite, from which the user picks one.

import { groupRecallByWord, iterateTokens } from "../document/tokens.js";
import { getTokenColor } from "../editor/token-highlights.js";
import { getVoiceName } from "../generation/voices.js";
import { CardList } from "./card-list.js";
import { createElement, createSwatch, getElement, isTextField, setText } from "./dom.js";

/**
 * @import {Editor} from "../editor/editor.js"
 * @import {Candidate} from "../generation/generation.js"
 * @import {App} from "../main.js"
 */

const HEADINGS = {
  branch: "Pick a branch. The others stay in the tree.",
  compare: "The mix beside its parts, from the same text and seed.",
  rewrite: "Pick a rewrite. The original stays in the tree.",
};

/**
 * @param {App} app
 * @param {Editor} editor
 */
export function bindCandidates(app, editor) {
  const { controller, settings } = app;
  const panel = getElement("candidates");
  const list = new CardList(getElement("cards"), renderHeading);
  /** In the order of `controller.candidates`. @type {ReturnType<typeof createCard>[]} */
  let cards = [];

  function renderHeading() {
    if (!controller.candidateType) return;
    const hiddenCount = cards.length - list.visibleCards.length;
    const heading = hiddenCount
      ? `Pick a branch. The others stay in the tree, with ${hiddenCount} broken or repeated.`
      : HEADINGS[controller.candidateType];
    setText(getElement("candidates-heading"), heading);
  }

  function render() {
    const { candidateType, candidates } = controller;
    if (candidates[0]?.candidate !== cards[0]?.candidate) {
      if (!candidates.length && panel.contains(document.activeElement)) editor.focus();
      cards = candidates.map(({ label, candidate }, index) =>
        createCard(app, label, candidate, index),
      );
      list.setCards(cards);
      panel.hidden = !cards.length;
      panel.dataset.type = candidateType;
      if (candidateType && cards.length) {
        editor.scrollIntoView();
        // Rewrites arrive after a delay, when the user may be typing a title or an option.
        const keepsFocus = candidateType === "rewrite" && isTextField(document.activeElement);
        if (!keepsFocus) cards[0].button.focus();
      }
    }
    for (const { update } of cards) update();
    panel.ariaBusy = String(controller.isRanking);
    if (controller.ranking) list.setRanking(controller.ranking);
  }

  controller.changed.listen(render);
  settings.changed.listen(() => cards.forEach(({ renderTokens }) => renderTokens()));
  getElement("close-candidates").onclick = () => controller.dismiss();
  panel.onkeydown = (event) => {
    const { key } = event;
    // Space presses the focused button or scrolls the focused card. It is never typed.
    if (key === " ") return;
    const hasModifier = event.ctrlKey || event.metaKey || event.altKey;
    const numberedCard = hasModifier ? undefined : cards[Number(key) - 1];
    if (!numberedCard && editor.redirectTyping(event)) return controller.dismiss();
    if (hasModifier) return;
    if (key === "ArrowRight") list.moveFocus(1);
    else if (key === "ArrowLeft") list.moveFocus(-1);
    else if (numberedCard) numberedCard.button.click();
    else return;
    event.preventDefault();
  };
}

/**
 * @param {App} app
 * @param {string} label
 * @param {Candidate} candidate
 * @param {number} index
 */
function createCard(app, label, candidate, index) {
  const { controller, ensemble, store } = app;
  const { step, mix } = candidate;
  const models = controller.candidateType === "compare" ? mix.models.slice(0, 3) : [];
  const swatches = models.map(([, name]) => createSwatch(ensemble.getColor(name)));
  const keyLabel = index < 9 ? createElement("kbd", { title: "Its key" }, String(index + 1)) : "";
  const button = createElement("button", { ariaLabel: `Use ${label}` }, "Use");
  const badge = createElement("small", { className: "badge" });
  const heading = createElement("h3", {}, ...swatches, label, badge);
  const content = createElement("span", { className: "words" });
  /** @type {HTMLElement[]} */
  const tokenElements = [];
  const span = controller.rewrite?.target.span ?? { from: step.at, to: step.at };
  const [before, after] = getSurroundingWords(store.tree.text, span).map((text) =>
    createElement("span", { className: "context" }, text),
  );
  const body = createElement("p", { tabIndex: 0 }, before, content, after);
  const header = createElement("header", {}, heading, keyLabel, button);
  const element = createElement("article", { className: "card" }, header, body);
  button.onclick = () => controller.pickCandidate(candidate);
  // A click that ends a text selection in the card does not pick it.
  body.onclick = () => {
    const { isCollapsed, anchorNode } = /** @type {Selection} */ (getSelection());
    if (isCollapsed || !body.contains(anchorNode)) controller.pickCandidate(candidate);
  };

  let renderedLength = 0;
  function update() {
    element.ariaBusy = String(!candidate.finish);
    if (step.text.length !== renderedLength) renderTokens();
    renderedLength = step.text.length;
  }
  /** Reuse the elements, which may hold a selection. A new token can change its word's colour. */
  function renderTokens() {
    const tokens = groupRecallByWord(iterateTokens(step.tokens, 0, step.text.length), step.text);
    for (const [index, token] of tokens.entries()) {
      tokenElements[index] ??= content.appendChild(
        createElement("span", { title: getVoiceName(token.leader) }),
      );
      setText(tokenElements[index], step.text.slice(token.start, token.end));
      tokenElements[index].className = `generated ${getTokenColor(app, token)}`;
    }
  }
  return { candidate, element, button, body, badge, update, renderTokens };
}

/**
 * Return a few words before `span`, and a few after it unless it is empty.
 * @param {string} text
 * @param {import("../document/text.js").Span} span
 */
function getSurroundingWords(text, { from, to }) {
  const before = text.slice(Math.max(from - 60, 0), from).match(/(?:\S+ +){0,3}\S* *$/);
  const after = text.slice(to, to + 60).match(/^\S*(?: +\S+){0,3}/);
  return [before?.[0] ?? "", (to > from && after?.[0]) || ""];
}
