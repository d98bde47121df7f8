// Converts generated quotation marks to the style of the document. The models imitate only the
// text before the cursor, which may have none.

/** @typedef {"straight" | "curly" | "unknown"} QuoteStyle */

/** @type {[QuoteStyle, RegExp][]} */
const MARKS_BY_STYLE = [
  // These languages pair their marks differently, so their text is not converted.
  ["unknown", /[„«»「]/g],
  ["straight", /["']/g],
  ["curly", /[”’]/g],
];

/**
 * Return the most frequent style in `text`.
 * @param {string} text
 * @returns {QuoteStyle}
 */
export function detectQuoteStyle(text) {
  const counts = MARKS_BY_STYLE.map(([, marks]) => text.match(marks)?.length ?? 0);
  return MARKS_BY_STYLE[counts.indexOf(Math.max(...counts))][0];
}

/**
 * Return `text` with its quotation marks and apostrophes in `style`. Its length is unchanged.
 * @param {string} text
 * @param {string} before The text that precedes it.
 * @param {QuoteStyle} style
 */
export function convertQuotes(text, before, style) {
  if (style === "straight") return text.replace(/[“”]/g, '"').replace(/[‘’]/g, "'");
  if (style === "unknown" || !/["']/.test(text)) return text;
  const paragraphStart = before.slice(before.lastIndexOf("\n") + 1);
  let output = paragraphStart;
  for (const character of text) {
    if (character === '"') output += isOpeningQuote(output, "“", "”") ? "“" : "”";
    else if (character === "'") output += isOpeningQuote(output, "‘", "’") ? "‘" : "’";
    else output += character;
  }
  return output.slice(paragraphStart.length);
}

/**
 * @param {string} before
 * @param {string} opening
 * @param {string} closing
 */
function isOpeningQuote(before, opening, closing) {
  const previous = before
    .slice(-8)
    .replace(/[*_]+$/, "")
    .slice(-1);
  // After a dash, a mark closes interrupted speech if a quotation is open.
  if (/[—–-]/.test(previous)) return before.lastIndexOf(opening) <= before.lastIndexOf(closing);
  return /^[\s([“‘]?$/.test(previous);
}
