// String operations. Every offset in the page counts UTF-16 code units, as the DOM does.

/**
 * @typedef {{at: number, removed: number, text: string}} Splice
 * @typedef {{from: number, to: number}} Span
 */

const CONTEXT_LENGTH = 20;
const WORD_SEGMENTER = new Intl.Segmenter(undefined, { granularity: "word" });

/**
 * Compute the smallest splice that turns `before` into `after`. If there are several, as when a
 * letter is doubled, choose the one that ends at `caret`.
 * @param {string} before
 * @param {string} after
 * @returns {Splice}
 */
export function computeSplice(before, after, caret = 0) {
  const minLength = Math.min(before.length, after.length);
  let suffixLength = measureCommonLength(
    Math.min(minLength, after.length - caret),
    (from, to) => before.slice(-to, -from || undefined) === after.slice(-to, -from || undefined),
  );
  if (suffixLength > 0 && isInsideSurrogatePair(after, after.length - suffixLength)) suffixLength--;
  let at = measureCommonLength(
    minLength - suffixLength,
    (from, to) => before.slice(from, to) === after.slice(from, to),
  );
  if (at > 0 && isInsideSurrogatePair(after, at)) at--;
  return {
    at,
    removed: before.length - suffixLength - at,
    text: after.slice(at, after.length - suffixLength),
  };
}

/**
 * @param {string} text
 * @param {Splice} splice
 */
export function applySplice(text, splice) {
  return text.slice(0, splice.at) + splice.text + text.slice(splice.at + splice.removed);
}

/**
 * Compute the smallest splice from `before` to `after` that has the largest `at`.
 * @param {string} before
 * @param {string} after
 */
function computeLatestSplice(before, after) {
  const prefixLength = measureCommonLength(
    Math.min(before.length, after.length),
    (from, to) => before.slice(from, to) === after.slice(from, to),
  );
  const start = prefixLength - Number(isInsideSurrogatePair(after, prefixLength));
  const splice = computeSplice(before.slice(start), after.slice(start));
  return { ...splice, at: start + splice.at };
}

/**
 * Map `selection` from offsets in `before` to the corresponding offsets in `after`.
 * @param {string} before
 * @param {string} after
 * @param {{anchor: number, focus: number}} selection
 */
export function mapSelection(before, after, { anchor, focus }) {
  const { at, removed, text } = computeLatestSplice(before, after);
  const mapOffset = (/** @type {number} */ offset) => {
    const isSelectionEnd = anchor !== focus && offset === Math.max(anchor, focus);
    if (offset < at || (offset === at && (removed > 0 || isSelectionEnd))) return offset;
    if (offset >= at + removed) return offset + text.length - removed;
    // There are changes on both sides of `offset`, so search for the text that precedes it.
    const context = before.slice(Math.max(offset - CONTEXT_LENGTH, at), offset);
    const index = text.indexOf(context);
    return at + (index < 0 ? text.length : index + context.length);
  };
  return { anchor: mapOffset(anchor), focus: mapOffset(focus) };
}

/**
 * Return the length, up to `limit`, over which `isRangeEqual` holds. Comparing long ranges first
 * is many times faster than comparing code units.
 * @param {number} limit
 * @param {(from: number, to: number) => boolean} isRangeEqual
 */
function measureCommonLength(limit, isRangeEqual) {
  let length = 0;
  for (const stride of [4096, 64, 1]) {
    while (length + stride <= limit && isRangeEqual(length, length + stride)) length += stride;
  }
  return length;
}

/**
 * @param {string} text
 * @param {number} offset
 */
function isInsideSurrogatePair(text, offset) {
  return (text.codePointAt(offset - 1) ?? 0) > 0xffff;
}

/**
 * Find the first white space within 40 code units after `offset`, or else a code point boundary.
 * @param {string} text
 * @param {number} offset
 */
export function findWordBreak(text, offset) {
  if (offset <= 0) return 0;
  if (offset >= text.length) return text.length;
  const space = text.slice(offset, offset + 40).search(/\s/);
  return space >= 0 ? offset + space : offset + Number(isInsideSurrogatePair(text, offset));
}

/**
 * Trim white space from `span`, and expand it to word boundaries. It must not be blank.
 * @param {string} text
 * @param {Span} span
 * @returns {Span}
 */
export function expandToWords(text, { from, to }) {
  const [selected, words] = [text.slice(from, to), WORD_SEGMENTER.segment(text)];
  const [first, last] = [
    to - selected.trimStart().length,
    from + selected.trimEnd().length - 1,
  ].map((offset) => /** @type {Intl.SegmentData} */ (words.containing(offset)));
  return { from: first.index, to: last.index + last.segment.length };
}

/**
 * Find the word that contains the character at `offset`, or return null.
 * @param {string} text
 * @param {number} offset
 * @returns {Span | null}
 */
export function findWordAt(text, offset) {
  const word = WORD_SEGMENTER.segment(text).containing(offset);
  return word?.isWordLike ? { from: word.index, to: word.index + word.segment.length } : null;
}

/**
 * Return the UTF-16 offset of each code point boundary. The server's offsets count code points.
 * @param {string} text
 */
export function getCodePointOffsets(text) {
  const offsets = [0];
  for (const character of text) offsets.push(offsets[offsets.length - 1] + character.length);
  return offsets;
}

/** @param {string} text */
export function normalizeLineBreaks(text) {
  return text.replace(/\r\n?/g, "\n");
}

/**
 * Return about `length` characters from the start of `text`, as whole words on one line.
 * @param {string} text
 * @param {number} length
 */
export function getExcerpt(text, length) {
  // The excerpt is a label, so it omits heading and emphasis delimiters.
  const trimmed = text
    .slice(0, 1000)
    .replace(/^#{1,6} |\*|\\([*_#\\])/gm, "$1")
    .trimStart();
  return trimmed
    .slice(0, findWordBreak(`${trimmed} `, length))
    .replace(/\s+/g, " ")
    .trimEnd();
}

/**
 * Return the first index below `count` that satisfies the monotonic `predicate`, or `count`.
 * @param {number} count
 * @param {(index: number) => boolean} predicate
 */
export function bisect(count, predicate) {
  let [low, high] = [0, count];
  while (low < high) {
    const middle = (low + high) >>> 1;
    if (predicate(middle)) high = middle;
    else low = middle + 1;
  }
  return low;
}
