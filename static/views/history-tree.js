// Renders the document tree as a virtualized list, and navigates it.

import { getRowLabel, computeTreeLayout } from "../document/tree-layout.js";
import { coalescePerFrame } from "../signal.js";
import { iterateTokens } from "../document/tokens.js";
import { getElement, createElement, setColor } from "./dom.js";

/**
 * @import {Step} from "../document/contents.js"
 * @import {Row} from "../document/tree-layout.js"
 * @import {App} from "../main.js"
 */

const ROW_HEIGHT = 30;
const LANE_WIDTH = 14;
const OVERSCAN = 6;

export class HistoryTree {
  #app;
  #scroller = getElement("tree");
  #list = getElement("tree-rows");
  #tree;
  /** The layout's cache key. Steps are only appended, and only the head's range can grow. */
  #layoutKey = "";
  #head = -1;
  #layout;
  /** The rendered rows, keyed by their first step. @type {Map<Step, HTMLElement>} */
  #items = new Map();

  /** @param {App} app */
  constructor(app) {
    this.#app = app;
    this.#tree = app.store.tree;
    this.#layout = computeTreeLayout(this.#tree);
    const renderSoon = coalescePerFrame(() => this.#render());
    app.store.changed.listen(renderSoon);
    app.ensemble.changed.listen(renderSoon);
    this.#scroller.addEventListener("scroll", renderSoon);
    this.#scroller.addEventListener("keydown", (event) => this.#handleKeyDown(event));
    new ResizeObserver(() => {
      this.#head = -1;
      renderSoon();
    }).observe(this.#scroller);
  }

  /** Return the rows, and the index of the row that contains the head. */
  #getLayout() {
    const { tree } = this.#app.store;
    const layoutKey = `${tree.steps.length} ${tree.steps[tree.head].removed}`;
    if (tree !== this.#tree || layoutKey !== this.#layoutKey) {
      if (tree !== this.#tree) this.#head = -1;
      [this.#tree, this.#layoutKey, this.#layout] = [tree, layoutKey, computeTreeLayout(tree)];
    }
    return { rows: this.#layout.rows, currentRow: this.#layout.rowIndexByStep[tree.head] };
  }

  #render() {
    const { rows, currentRow } = this.#getLayout();
    const scroller = this.#scroller;
    this.#list.style.height = `${rows.length * ROW_HEIGHT}px`;
    getElement("tree-hint").hidden = rows.length > 6;
    if (this.#head !== this.#tree.head) {
      this.#head = this.#tree.head;
      const minScrollTop = (currentRow + 3) * ROW_HEIGHT - scroller.clientHeight;
      scroller.scrollTop = Math.min(
        Math.max(scroller.scrollTop, minScrollTop),
        (currentRow - 1) * ROW_HEIGHT,
      );
    }
    const top = Math.floor(scroller.scrollTop / ROW_HEIGHT);
    const first = Math.max(top - OVERSCAN, 0);
    const end = Math.min(
      top + Math.ceil(scroller.clientHeight / ROW_HEIGHT) + OVERSCAN,
      rows.length,
    );

    // Reuse the elements, or a click during a stream would land on a removed one.
    const indices = new Set(Array.from({ length: end - first }, (_, i) => first + i)).add(
      currentRow,
    );
    const previous = this.#items;
    this.#items = new Map();
    for (const index of [...indices].sort((a, b) => a - b)) {
      const step = this.#tree.steps[rows[index].steps[0]];
      const item =
        previous.get(step) ?? createElement("div", { role: "treeitem" }, createElement("span"));
      this.#items.set(step, this.#renderRow(item, rows[index], index, index === currentRow));
    }
    const items = [...this.#items.values()];
    if (
      items.length !== previous.size ||
      items.some((item, i) => item !== this.#list.children[i])
    ) {
      this.#list.replaceChildren(...items);
    }
    scroller.setAttribute("aria-activedescendant", `row-${currentRow}`);
    this.#renderEdges(rows, first, end);
  }

  /**
   * @param {HTMLElement} item
   * @param {Row} row
   * @param {number} index
   * @param {boolean} isCurrent
   */
  #renderRow(item, row, index, isCurrent) {
    const run = row.steps.map((step) => this.#tree.steps[step]);
    const leader = getDominantModel(run[0]);
    const label = getRowLabel(run);
    const isOnHeadPath = this.#tree.isOnHeadPath(row.steps[0]);
    const color = this.#app.ensemble.getColor(leader);
    const state = JSON.stringify([
      index,
      row.lane,
      row.last,
      label,
      color,
      isOnHeadPath,
      isCurrent,
    ]);
    if (item.dataset.state === state) return item;

    item.dataset.state = state;
    const author = leader ? `Mostly ${leader}` : "Typed";
    Object.assign(item, {
      id: `row-${index}`,
      className: `${leader ? "written" : "typed"} ${isOnHeadPath ? "taken" : ""}`,
      title: index ? `${author}: ${label}` : label,
      ariaLevel: String(row.lane + 1),
      ariaSelected: String(isCurrent),
      onclick: () => this.#app.controller.checkout(row.last),
    });
    item.style.top = `${index * ROW_HEIGHT}px`;
    item.style.paddingLeft = `${row.lane * LANE_WIDTH}px`;
    item.children[0].textContent = label;
    return setColor(item, color);
  }

  /**
   * @param {Row[]} rows
   * @param {number} first
   * @param {number} end
   */
  #renderEdges(rows, first, end) {
    const paths = { taken: "", other: "" };
    for (let index = Math.max(first, 1); index < rows.length; index++) {
      const { parent, lane, steps } = rows[index];
      if (parent >= end) continue;
      const x = rows[parent].lane * LANE_WIDTH;
      const [top, bottom] = [Math.max(parent, first - 1), Math.min(index, end)];
      const edge =
        lane === rows[parent].lane
          ? `V${bottom * ROW_HEIGHT}`
          : `V${bottom * ROW_HEIGHT - 10}q0 10 10 10H${lane * LANE_WIDTH}`;
      paths[this.#tree.isOnHeadPath(steps[0]) ? "taken" : "other"] +=
        `M${x} ${top * ROW_HEIGHT}${edge}`;
    }
    for (const [type, path] of Object.entries(paths)) {
      const edges = getElement(`edges-${type}`, SVGPathElement);
      if (edges.getAttribute("d") !== path) edges.setAttribute("d", path);
    }
  }

  /** @param {KeyboardEvent} event */
  #handleKeyDown(event) {
    const { rows, currentRow } = this.#getLayout();
    const child =
      this.#tree.head === rows[currentRow].last ? this.#tree.child : rows[currentRow].last;
    /** @type {Record<string, number>} */
    const destinations = {
      ArrowUp: currentRow - 1,
      ArrowDown: currentRow + 1,
      ArrowLeft: rows[currentRow].parent,
      ArrowRight: child === null ? currentRow : this.#layout.rowIndexByStep[child],
      Home: 0,
      End: rows.length - 1,
    };
    if (!(event.key in destinations)) return;
    event.preventDefault();
    this.#app.controller.checkout(rows[destinations[event.key]]?.last ?? null);
  }
}

/**
 * Return the most frequent leader among the first tokens of a step, or "" if it was typed.
 * @param {Step} step
 */
function getDominantModel({ tokens }) {
  if (!tokens) return "";
  const groups = Map.groupBy(iterateTokens(tokens, 0, 300), ({ leader }) => leader);
  return [...groups].sort((a, b) => b[1].length - a[1].length)[0]?.[0] ?? "";
}
