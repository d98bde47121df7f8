// Formats a generation as code that reproduces it over HTTP.

import { mustFinishWord } from "./generation.js";

/** @import {Generation} from "./generation.js" */

/** Snippets get shared, so they read the API key from this environment variable. */
const API_KEY_VARIABLE = "PLAYGROUND_API_KEY";
/** Linux takes 128 KB in one argument, and a character can need three bytes. */
const MAX_ARGUMENT_LENGTH = 40_000;

/**
 * Return the request's fields. `rate` and `timeout` do not affect the text, and `n` is the
 * number of tokens received if the page ended the generation.
 * @param {Generation} generation
 */
function getRequestEntries({
  request: { rate: _rate, timeout: _timeout, ...request },
  finish,
  tokenCount,
}) {
  const wasStopped = ["cancelled", "timeout", "error", ""].includes(finish);
  const hasFinishedWord = mustFinishWord(request) && tokenCount > request.n;
  const length = (wasStopped || hasFinishedWord) && { n: tokenCount, finish_sentence: null };
  const isSet = (/** @type {[string, unknown]} */ [, value]) =>
    ![undefined, "null", "{}"].includes(JSON.stringify(value));
  return Object.entries({ ...request, prompt: request.prompt.toWellFormed(), ...length }).filter(
    isSet,
  );
}

/**
 * @param {[string, unknown][]} body
 * @param {(value: unknown) => string} formatLiteral
 */
function formatObject(body, formatLiteral) {
  return `{\n${body.map(([key, value]) => `    "${key}": ${formatLiteral(value)}`).join(",\n")}\n}`;
}

/**
 * @param {Generation} generation
 * @param {string} url
 * @param {boolean} needsKey
 */
export function formatAsCurl(generation, url, needsKey) {
  const quoteForShell = (/** @type {string} */ text) => `'${text.replaceAll("'", "'\\''")}'`;
  const body = formatObject(getRequestEntries(generation), (value) => JSON.stringify(value));
  return [
    `curl -sS ${quoteForShell(url)}`,
    "-H 'Content-Type: application/json'",
    ...(needsKey ? [`-H "Authorization: Bearer $${API_KEY_VARIABLE}"`] : []),
    body.length > MAX_ARGUMENT_LENGTH
      ? `-d @- <<'JSON'\n${body}\nJSON`
      : `-d ${quoteForShell(body)}`,
  ].join(" \\\n  ");
}

/**
 * @param {Generation} generation
 * @param {string} url
 * @param {boolean} needsKey
 */
export function formatAsPython(generation, url, needsKey) {
  const formatLiteral = (/** @type {unknown} */ value) =>
    typeof value === "boolean" ? (value ? "True" : "False") : JSON.stringify(value);
  const bearer = `f"Bearer {os.environ['${API_KEY_VARIABLE}']}".encode()`;
  const authorize = `request.add_header("Authorization", ${bearer})\n`;
  return `import json${needsKey ? "\nimport os" : ""}
from urllib.request import Request, urlopen

options = ${formatObject(getRequestEntries(generation), formatLiteral)}
request = Request(
    ${formatLiteral(url)},
    data=json.dumps(options).encode(),
    headers={"Content-Type": "application/json"},
)
${needsKey ? authorize : ""}with urlopen(request) as reply:
    print(json.load(reply)["prediction"])
`;
}
