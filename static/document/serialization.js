// The serialized form of a document, in a file and in the browser. See docs/documents.md.

import { decodeText } from "./encodings.js";

/**
 * @import {Contents, VectorClock} from "./contents.js"
 *
 * @typedef {{id: string, updated: number, contents: Contents}} LibraryEntry
 */

const FORMAT = "playground-document";
const LIBRARY_FORMAT = "playground-library";
const VERSION = 2;
const LIBRARY_VERSION = 1;
/** The largest time that a `Date` can hold, in ms. */
const MAX_TIMESTAMP = 8.64e15;
const NOT_TEXT = "It is not UTF-8 text. Save it with the UTF-8 encoding, and import it again.";

/** @param {Contents} contents */
export function serializeHeader({ title, titleClock, notes, notesClock, head, history, movedAt }) {
  const [renamedAt, notedAt] = [titleClock, notesClock].map((clock) =>
    Math.max(0, ...Object.values(clock)),
  );
  const times = { movedAt, renamedAt, notedAt, titleClock, notesClock };
  return { format: FORMAT, version: VERSION, title, notes, head, history, ...times };
}

/** @param {Contents} contents */
export function serializeDocument(contents) {
  return { ...serializeHeader(contents), steps: contents.steps };
}

/** @param {LibraryEntry[]} documents */
export function serializeLibrary(documents) {
  const saved = documents.map(({ contents, ...metadata }) => ({
    ...metadata,
    ...serializeDocument(contents),
  }));
  return { format: LIBRARY_FORMAT, version: LIBRARY_VERSION, documents: saved };
}

/**
 * Validate every field of `saved` that the page relies on. The error names the invalid one.
 * @param {any} saved
 * @returns {Contents}
 */
export function parseDocument(saved) {
  if (saved?.format !== FORMAT) throw new Error("It is not a Playground document.");
  checkVersion(saved, VERSION);
  const { title, head, steps, history, movedAt = 0, renamedAt = 0, notedAt = 0 } = saved;
  const notes = saved.version === 1 ? "" : saved.notes;
  checkCondition(typeof title === "string", "its title is missing");
  checkCondition(typeof notes === "string", "its notes are missing");
  checkCondition(Array.isArray(steps) && steps.length > 0, "it has no steps");
  checkCondition(isIndex(head, steps.length), "its current step does not exist");
  const isStack = (/** @type {any} */ stack) =>
    Array.isArray(stack) && stack.every((index) => isIndex(index, steps.length));
  checkCondition(
    history === undefined || [history?.undo, history?.redo].every(isStack),
    "its history names a step that does not exist",
  );
  const { titleClock = createClock(renamedAt), notesClock = createClock(notedAt) } = saved;
  const times = [titleClock, notesClock].flatMap((clock) => Object.values(clock ?? [null]));
  checkCondition(
    [movedAt, ...times].every((time) => isIndex(time, MAX_TIMESTAMP)),
    "its times are not whole numbers",
  );
  const root = steps[0];
  checkCondition(
    root?.parent === null && root.text === "" && !root.tokens,
    "step 0 is not an empty root",
  );

  const lengths = [0];
  for (let index = 1; index < steps.length; index++) {
    const { parent, at, removed, text, tokens, kept = 0 } = steps[index] ?? {};
    checkCondition(isIndex(parent, index), `step ${index} has no parent before it`);
    checkCondition(typeof text === "string", `step ${index} has no text`);
    const limit = lengths[parent] + 1;
    checkCondition(
      isIndex(at, limit) && isIndex(removed, limit - at),
      `step ${index} is outside its text`,
    );
    checkCondition(
      tokens === undefined || (areTokensValid(tokens, text) && isIndex(kept, text.length + 1)),
      `the tokens of step ${index} do not fit its text`,
    );
    lengths.push(lengths[parent] - removed + text.length);
  }
  return { title, notes, head, steps, history, movedAt, titleClock, notesClock };
}

/**
 * Create a clock for a field that has only a timestamp. Different timestamps give concurrent
 * clocks, since the later version need not descend from the earlier.
 * @param {number} time
 * @returns {VectorClock}
 */
function createClock(time) {
  return time ? { [`t${time}`]: time } : {};
}

/**
 * @param {any} saved
 * @returns {LibraryEntry[]}
 */
function parseLibrary(saved) {
  checkVersion(saved, LIBRARY_VERSION);
  checkCondition(Array.isArray(saved.documents), "it has no documents");
  return /** @type {any[]} */ (saved.documents).map((document, index) => {
    const { id, updated } = document ?? {};
    const hasMetadata =
      typeof id === "string" && /^\w[\w-]{0,63}$/.test(id) && isIndex(updated, MAX_TIMESTAMP);
    checkCondition(hasMetadata, `document ${index + 1} has no id or date`);
    try {
      return { id, updated, contents: parseDocument(document) };
    } catch (cause) {
      throw new Error(`Document ${index + 1}: ${/** @type {Error} */ (cause).message}`, { cause });
    }
  });
}

/**
 * @param {{version: any}} saved
 * @param {number} latestVersion
 */
function checkVersion({ version }, latestVersion) {
  if (version > latestVersion) {
    throw new Error(
      `It was saved by a newer Playground (format ${version}; this one reads ${latestVersion}).`,
    );
  }
  checkCondition(Number.isInteger(version) && version >= 1, "its format version is missing");
}

/**
 * Read an exported document or library.
 * @param {File} file
 * @returns {Promise<Contents | LibraryEntry[]>}
 */
export async function readJsonFile(file) {
  const text = decodeText(new Uint8Array(await file.arrayBuffer()));
  if (text === null) throw new Error(NOT_TEXT);
  const saved = runWithErrorMessage(
    () => JSON.parse(text),
    "It is damaged: its JSON cannot be read.",
  );
  return saved?.format === LIBRARY_FORMAT ? parseLibrary(saved) : parseDocument(saved);
}

/**
 * @param {any} tokens
 * @param {string} text
 */
function areTokensValid(tokens, text) {
  const { ends, logprobs, mixOf, leaders, mixes, recalled } = tokens ?? {};
  return (
    [ends, logprobs, mixOf, leaders, mixes].every(Array.isArray) &&
    (recalled === undefined || Array.isArray(recalled)) &&
    mixes.every(isMix) &&
    (ends.at(-1) ?? 0) === text.length &&
    /** @type {number[]} */ (ends).every(
      (end, i) =>
        Number.isInteger(end) &&
        end > (ends[i - 1] ?? 0) &&
        Number.isFinite(logprobs[i]) &&
        (!recalled || Number.isFinite(recalled[i])) &&
        isIndex(mixOf[i], mixes.length) &&
        isIndex(leaders[i], mixes[mixOf[i]].models.length),
    )
  );
}

/** @param {any} mix */
function isMix(mix) {
  const isWeightedModel = (/** @type {any} */ pair) =>
    Array.isArray(pair) && Number.isFinite(pair[0]) && typeof pair[1] === "string";
  return (
    ["mixture", "product"].includes(mix?.blend) &&
    Array.isArray(mix.models) &&
    mix.models.every(isWeightedModel) &&
    (mix.base === undefined || mix.base === mix.models[0]?.[1])
  );
}

/**
 * @param {any} value
 * @param {number} limit
 */
function isIndex(value, limit) {
  return Number.isInteger(value) && value >= 0 && value < limit;
}

/**
 * @param {boolean} condition
 * @param {string} reason
 */
function checkCondition(condition, reason) {
  if (!condition) throw new Error(`It is damaged: ${reason}.`);
}

/**
 * Run `action`, and rethrow its error with `message`.
 * @template T
 * @param {() => T} action
 * @param {string} message
 */
function runWithErrorMessage(action, message) {
  try {
    return action();
  } catch (cause) {
    throw new Error(message, { cause });
  }
}
