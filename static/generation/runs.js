// Starts and ranks a set of generations. Each is a separate request, so that it can stop alone.

import { Generation } from "./generation.js";
import { detectQuoteStyle } from "./quotes.js";
import { mustFinishSentence } from "./text-boundaries.js";
import { getMixOptions } from "./voices.js";

/**
 * @import {Mix} from "../document/tokens.js"
 *
 * @typedef {{label: string, fixedMix?: Mix, seedOffset?: number}} RunConfig
 * @typedef {RunConfig & {generation: Generation}} Run One of the generations started together.
 */

/** The tokens beyond `n` that may finish a word. The limit matters for scripts without spaces. */
const MAX_WORD_TOKENS = 8;

/**
 * Start one generation for each of `configs`.
 * @param {import("../main.js").Services} services
 * @param {RunConfig[]} configs
 * @param {{n: number, seed: number} & Record<string, unknown>} options
 * @param {() => import("./generation.js").InsertionPoint} createInsertionPoint
 * @param {(generation: Generation) => void} onChange
 * @returns {Run[]}
 */
export function startRuns(services, configs, options, createInsertionPoint, onChange) {
  const { connection, store, ensemble, context, direction, readAhead } = services;
  const { tree } = store;
  const { mix, limits } = ensemble;
  const quoteStyle = detectQuoteStyle(tree.text);
  const maxExtraTokens = Math.max(Math.min(MAX_WORD_TOKENS, limits.n - options.n), 0);
  return configs.map((config) => {
    const insertionPoint = createInsertionPoint();
    const { step, following } = insertionPoint;
    const fields = {
      ...context.getPromptFields(insertionPoint),
      direction: direction.getOption(step.parent === tree.head ? undefined : tree.head),
    };
    const request = { ...fields, ...options, seed: options.seed + (config.seedOffset ?? 0) };
    const before = tree.text.slice(0, step.at) + step.text;
    const rules = {
      prefilled: mix.base ? readAhead.prefill({ ...fields, ...getMixOptions(mix) }) : null,
      finishesSentence: mustFinishSentence(connection, before, following),
      maxExtraTokens,
      quoteStyle,
    };
    /** @type {Generation} */
    const generation = new Generation(
      connection,
      tree,
      insertionPoint,
      request,
      config.fixedMix ?? mix,
      rules,
      () => onChange(generation),
    );
    return { ...config, generation };
  });
}

/**
 * Return the indexes of the `runs` that the server finds distinct and unbroken, best first.
 * @param {import("../api/connection.js").Connection} connection
 * @param {Run[]} runs They have finished, and share one prompt.
 * @returns {Promise<number[]>}
 */
export async function fetchRanking(connection, runs) {
  const candidates = runs.map(({ generation: { step } }) => ({
    text: step.text,
    logprob: step.tokens.logprobs.reduce((sum, logprob) => sum + logprob, 0),
    token_count: step.tokens.logprobs.length,
  }));
  const { prompt } = runs[0].generation.request;
  return (await connection.fetchReply("rank", { prompt, candidates })).ranking;
}
