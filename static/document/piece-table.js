// A piece table: a text as a list of ranges of the steps that it came from.

/**
 * @import {Step} from "./contents.js"
 *
 * @typedef {{step: Step, from: number, to: number}} Piece A range of one step's text.
 */

/** Pieces are stored in blocks of up to twice this many, so that a search skips most of them. */
const BLOCK_SIZE = 64;

export class PieceTable {
  /** @type {{pieces: Piece[], length: number}[]} */
  #blocks = [{ pieces: [], length: 0 }];

  get text() {
    return this.#blocks.map(({ pieces }) => joinPieces(pieces)).join("");
  }

  /**
   * Replace `length` code units at `at` with `inserted`, and return the removed pieces.
   * @param {number} at
   * @param {number} length
   * @param {Piece[]} inserted
   */
  replaceRange(at, length, inserted) {
    const blocks = this.#blocks;
    let index = 0;
    while (at > blocks[index].length) at -= blocks[index++].length;
    const block = blocks[index];
    while (block.length < at + length) {
      const [next] = blocks.splice(index + 1, 1);
      block.pieces.push(...next.pieces);
      block.length += next.length;
    }
    const first = splitPieces(block.pieces, at);
    const removedCount = splitPieces(block.pieces, at + length) - first;
    const removed = block.pieces.splice(first, removedCount, ...inserted);
    block.length += measurePieces(inserted) - length;
    while (block.pieces.length > 2 * BLOCK_SIZE) {
      const pieces = block.pieces.splice(-BLOCK_SIZE);
      blocks.splice(index + 1, 0, { pieces, length: measurePieces(pieces) });
      block.length -= blocks[index + 1].length;
    }
    return removed;
  }

  /**
   * Yield the pieces that overlap `from`..`to` of the text, clipped, each with its `start` offset.
   * @param {number} from
   * @param {number} to
   * @returns {Generator<Piece & {start: number}>}
   */
  *iterateRange(from, to) {
    let offset = 0;
    for (const { pieces, length } of this.#blocks) {
      if (offset + length <= from) {
        offset += length;
        continue;
      }
      for (const piece of pieces) {
        const next = offset + piece.to - piece.from;
        const [start, end] = [Math.max(offset, from), Math.min(next, to)];
        const shift = piece.from - offset;
        if (start < end) yield { step: piece.step, from: start + shift, to: end + shift, start };
        if (next >= to) return;
        offset = next;
      }
    }
  }
}

/**
 * Ensure that one of `pieces` starts at `offset`, and return its index.
 * @param {Piece[]} pieces
 * @param {number} offset
 */
function splitPieces(pieces, offset) {
  let index = 0;
  for (let remaining = offset; remaining > 0; index++) {
    const { step, from, to } = pieces[index];
    const end = from + remaining;
    if (end < to) pieces.splice(index, 1, { step, from, to: end }, { step, from: end, to });
    remaining -= to - from;
  }
  return index;
}

/** @param {Piece[]} pieces */
function measurePieces(pieces) {
  return pieces.reduce((length, { from, to }) => length + to - from, 0);
}

/** @param {Piece[]} pieces */
export function joinPieces(pieces) {
  return pieces.map(({ step, from, to }) => step.text.slice(from, to)).join("");
}
