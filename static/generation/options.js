// The generation options that are entered as text: their labels, hints and parsers.

/**
 * @typedef {object} Option
 * @property {string} label
 * @property {string} hint
 * @property {string} placeholder The default, displayed while the field is empty.
 * @property {(input: string) => unknown} parse Throws an error that describes the valid input.
 */

/** @type {Record<string, Option>} */
export const OPTIONS = {
  ban: {
    label: "Ban",
    hint: "Words or phrases never to write: suddenly, very well",
    placeholder: "none",
    parse: (input) => input.split(",").flatMap((words) => words.trim() || []),
  },
  bias: {
    label: "Bias",
    hint: "Words to favour or avoid: Priya:5, at last:-3",
    placeholder: "none",
    parse: parseBias,
  },
  branches: {
    label: "Branches",
    hint: "How many continuations Branch offers.",
    placeholder: "3",
    parse: createIntegerParser(2, 8),
  },
  seed: {
    label: "Seed",
    hint: "The same seed gives the same words.",
    placeholder: "random",
    parse: createIntegerParser(0, 10 ** 15),
  },
  top_k: {
    label: "Top-k",
    hint: "Keep only this many of the likeliest tokens.",
    placeholder: "off",
    parse: createIntegerParser(1, 10 ** 6),
  },
  top_p: {
    label: "Top-p",
    hint: "Keep the likeliest, up to this total probability.",
    placeholder: "off",
    parse: createPositiveNumberParser(1),
  },
  min_p: {
    label: "Min-p",
    hint: "Drop tokens below this fraction of the likeliest.",
    placeholder: "off",
    parse: createPositiveNumberParser(1),
  },
  stop: {
    label: "Stop at",
    hint: "End just before this; \\n is a line break.",
    placeholder: "none",
    parse: (input) => [input.replaceAll("\\n", "\n")],
  },
  timeout: {
    label: "Time limit",
    hint: "End after this many seconds.",
    placeholder: "none",
    parse: createPositiveNumberParser(3600),
  },
  allow: {
    label: "Allow",
    hint: "A pattern for tokens: ^[^eE]*$ bans the e.",
    placeholder: "all",
    parse: (input) => input,
  },
};

/** Matches `words:number`, up to a comma or a space. */
const BIAS_ENTRY = /\s*(,|[^,]+?)\s*:\s*([-+−]?\d*\.?\d+)\s*(?:,|\s|$)/gy;

/**
 * Return the value of each non-empty option in `input`, and an error for each invalid one.
 * @param {Record<string, string>} input
 */
export function parseOptions(input) {
  /** @type {Record<string, any>} */
  const values = {};
  /** @type {Record<string, string>} */
  const errors = {};
  for (const [key, { parse }] of Object.entries(OPTIONS)) {
    try {
      if (input[key]) values[key] = parse(input[key]);
    } catch (error) {
      errors[key] = /** @type {Error} */ (error).message;
    }
  }
  return { values, errors };
}

/**
 * @param {number} min
 * @param {number} max
 */
function createIntegerParser(min, max) {
  return (/** @type {string} */ input) => {
    const value = Number(input);
    if (/^\s*\d+\s*$/.test(input) && value >= min && value <= max) return value;
    throw new Error(`Use a whole number from ${min} to ${max.toLocaleString("en")}.`);
  };
}

/** @param {number} max */
function createPositiveNumberParser(max) {
  return (/** @type {string} */ input) => {
    const value = Number(input);
    if (value > 0 && value <= max) return value;
    throw new Error(`Use a number above 0 and up to ${max}, such as 0.5.`);
  };
}

/** @param {string} input */
function parseBias(input) {
  const entries = [...input.matchAll(BIAS_ENTRY)];
  const remainder = input.slice(entries.map(([matchedText]) => matchedText).join("").length);
  const [invalidEntry] = remainder.trim().split(/(?<=.),/);
  if (invalidEntry) throw new Error(`“${invalidEntry}” needs a colon and a number, as in Priya:5.`);
  return Object.fromEntries(
    entries.map(([, words, amount]) => [formatBiasKey(words), Number(amount.replace("−", "-"))]),
  );
}

/**
 * Return the key for the `bias` option. A leading space selects a word instead of a token.
 * @param {string} words With _ first, a token that begins with a space.
 */
function formatBiasKey(words) {
  return /^[\p{L}\p{N}]/u.test(words) ? ` ${words}` : words.replace(/^_/, "▁");
}
