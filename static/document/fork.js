// Finds the step at which a branch from the middle of the text diverges.

import { createPassage, slicePassage } from "./tokens.js";

/**
 * Create the first step of a branch that keeps only the text before `offset`. Its parent is the
 * step where the two versions diverge, so that it is drawn beside the steps that it replaces.
 * @param {import("./document-tree.js").DocumentTree} tree
 * @param {number} offset
 * @returns {import("./contents.js").WrittenStep}
 */
export function createForkStep(tree, offset) {
  let [index, length] = [tree.head, tree.text.length];
  let prefix = createPassage();
  while (index > 0 && !prefix.text) {
    const { parent, at, removed, text, tokens } = tree.steps[index];
    if (at < offset) {
      if (!tokens || offset >= at + text.length) break;
      prefix = slicePassage({ text, tokens }, offset - at);
    }
    length += removed - text.length;
    index = parent ?? 0;
  }
  const at = offset - prefix.text.length;
  return { parent: index, at, removed: length - at, ...prefix };
}
