// The order and the focus of the candidates' cards. A card never moves while it is being picked.

/** @typedef {Record<"element" | "button" | "body" | "badge", HTMLElement>} Card */

/** For this long after a reorder, a click or Enter may be aimed at the previous order. */
const PICK_DELAY_MS = 500;

export class CardList {
  /** The cards that are displayed, in display order. @type {Card[]} */
  visibleCards = [];

  #container;
  #onChange;
  /** @type {Card[]} */
  #cards = [];
  /** The order that `visibleCards` takes once the user is not picking. @type {Card[] | null} */
  #rankedCards = null;
  /** Whether the user has pressed a card or an arrow key, which fixes the order. */
  #isOrderLocked = false;

  /**
   * @param {HTMLElement} container
   * @param {() => void} onChange Called when `visibleCards` has changed.
   */
  constructor(container, onChange) {
    this.#container = container;
    this.#onChange = onChange;
    container.onpointerdown = () => void (this.#isOrderLocked = true);
    container.onpointerleave = () => this.#reorderCards();
  }

  /** @param {Card[]} cards */
  setCards(cards) {
    [this.#cards, this.#rankedCards, this.#isOrderLocked] = [cards, null, false];
    for (const animation of this.#container.getAnimations()) animation.cancel();
    this.#showCards(cards);
  }

  /**
   * Label the cards now, and reorder them when the pointer is not over them.
   * @param {number[]} ranking The indexes of the cards to keep, best first.
   */
  setRanking(ranking) {
    if (this.#rankedCards) return;
    this.#rankedCards = ranking.map((index) => this.#cards[index]);
    for (const [index, { element, badge }] of this.#cards.entries()) {
      const isDropped = element.classList.toggle("dropped", !ranking.includes(index));
      badge.textContent = isDropped ? "Flawed" : index === ranking[0] ? "Best" : "";
    }
    if (!this.#container.matches(":hover")) this.#reorderCards();
  }

  /** @param {1 | -1} offset */
  moveFocus(offset) {
    const cards = this.visibleCards;
    const index = cards.findIndex(({ element }) => element.contains(document.activeElement));
    this.#isOrderLocked = true;
    cards[index + offset]?.button.focus();
  }

  /** @param {Card[]} cards */
  #showCards(cards) {
    this.visibleCards = cards;
    this.#container.replaceChildren(...cards.map(({ element }) => element));
    this.#onChange();
  }

  #reorderCards() {
    const [container, cards] = [this.#container, this.#rankedCards];
    if (!cards || this.#isOrderLocked) return;
    if (this.visibleCards.every((card, index) => card === cards[index])) return;
    const hadFocus = container.contains(document.activeElement);
    const previousBounds = cards.map(({ element }) => element.getBoundingClientRect());
    this.#showCards(cards);
    // Enter does nothing on a card's body, and the number keys still reach the panel.
    const [{ body, button }] = cards;
    if (hadFocus) body.focus();
    container.animate({ pointerEvents: ["none", "none"] }, PICK_DELAY_MS).onfinish = () => {
      if (document.activeElement === body) button.focus();
    };
    if (matchMedia("(prefers-reduced-motion)").matches) return;
    for (const [index, { element }] of cards.entries()) {
      const [from, to] = [previousBounds[index], element.getBoundingClientRect()];
      const translate = [`${from.x - to.x}px ${from.y - to.y}px`, "none"];
      element.animate({ translate }, { duration: PICK_DELAY_MS, easing: "ease" });
    }
  }
}
