// Starts and tracks the requests behind Write, Again, Alternatives, Branch, Compare and Rewrite.

import { expandToWords } from "../document/text.js";
import { slicePassage } from "../document/tokens.js";
import { Signal } from "../signal.js";
import { createAlternativeInsertionPoint, findReplacedEnd } from "./alternative.js";
import { parseOptions } from "./options.js";
import { Rewrite, getHeadRewriteTarget } from "./rewrite.js";
import { fetchRanking, startRuns } from "./runs.js";
import {
  Steering,
  createRandomSeed,
  getOutputKey,
  getSamplingOptions,
  getValidationError,
} from "./steering.js";
import { getMixOptions, getVoiceName, listComparedMixes } from "./voices.js";

/**
 * @import {WrittenStep} from "../document/contents.js"
 * @import {Mix, TokenRecord} from "../document/tokens.js"
 * @import {Candidate, Generation, InsertionPoint, RequestError} from "./generation.js"
 * @import {RewriteTarget} from "./rewrite.js"
 * @import {Run, RunConfig} from "./runs.js"
 */

const DEFAULT_BRANCH_COUNT = 3;
/** Candidates are displayed side by side, so they must be short. */
const MAX_CANDIDATE_TOKENS = 200;

export class GenerationController {
  changed = new Signal();
  /** The latest generations, running or finished. @type {Run[]} */
  runs = [];
  /** The rewrite that is running, or whose candidates are displayed. @type {Rewrite | null} */
  rewrite = null;
  /** The type of the displayed candidates. @type {"" | "branch" | "compare" | "rewrite"} */
  candidateType = "";
  /** The indexes of the `candidates` to keep, best first. @type {number[] | null} */
  ranking = null;
  /** Whether the branches' `ranking` has been requested, and has not arrived. */
  isRanking = false;
  /** The generation that last changed the text. @type {Generation | null} */
  lastGeneration = null;
  /** Why the last request was not sent, or a rewrite failed. @type {RequestError | null} */
  requestError = null;
  /** The text that the latest alternative replaced, until the next edit or request. */
  replacedText = "";

  #services;
  #connection;
  #ensemble;
  #settings;
  #context;
  #direction;
  #readAhead;
  #tree;
  #steering;
  /** The `getOutputKey` of the last request. */
  #lastOutputKey;
  #rewriteDirection = "";

  /** @param {import("../main.js").Services} services */
  constructor(services) {
    const { connection, store, ensemble, settings, context, direction, readAhead } = services;
    this.#services = services;
    this.#direction = direction;
    this.#readAhead = readAhead;
    this.#connection = connection;
    this.#ensemble = ensemble;
    this.#settings = settings;
    this.#context = context;
    this.#tree = store.tree;
    this.#steering = new Steering(ensemble);
    this.#lastOutputKey = this.#outputKey;
    for (const { changed } of [settings, ensemble]) changed.listen(() => this.#applySettings());
    connection.changed.listen(() => this.#resumeRuns());
    let { remoteChangeCount } = store.tree;
    store.changed.listen(() => {
      const { tree, isDeleted } = store;
      const isOutdated =
        tree !== this.#tree || tree.remoteChangeCount !== remoteChangeCount || isDeleted;
      if (tree !== this.#tree) this.lastGeneration = null;
      [this.#tree, remoteChangeCount] = [tree, tree.remoteChangeCount];
      if (isOutdated) this.dismiss();
    });
  }

  get isPaused() {
    return this.runs.some(({ generation }) => generation.isPaused);
  }

  get isRunning() {
    return this.rewrite?.isRunning ?? this.runs.some(({ generation }) => !generation.finish);
  }

  /** @type {{label: string, candidate: Candidate}[]} */
  get candidates() {
    if (this.rewrite) {
      return this.rewrite.candidates.map((candidate, index) => ({
        label: `Rewrite ${index + 1}`,
        candidate,
      }));
    }
    const runs = this.candidateType ? this.runs : [];
    return runs.map(({ label, generation }) => ({ label, candidate: generation }));
  }

  get canRegenerate() {
    return Boolean(this.candidateType || this.#tree.steps[this.#tree.head].tokens);
  }

  get error() {
    return this.requestError ?? this.runs.find((run) => run.generation.error)?.generation.error;
  }

  generateAtCursor() {
    this.#startRuns("", [{ label: "" }]);
  }

  /** Replace the candidates, or else generate a sibling of the last continuation or rewrite. */
  regenerate() {
    const isUnchanged = this.#lastOutputKey === this.#outputKey;
    if (isUnchanged && this.#ensemble.values.temp === 0) {
      const message = "At temperature 0 the words are always the same. Raise it to get others.";
      this.requestError = { code: "again", message };
      return this.changed.emit();
    }
    if (isUnchanged) this.#advanceSeed();
    if (this.candidateType === "branch") return this.generateBranches();
    if (this.candidateType === "compare") return this.compareModels();
    const target = this.rewrite?.target ?? getHeadRewriteTarget(this.#tree);
    if (target) {
      this.#tree.selection = { anchor: target.span.from, focus: target.span.to };
      this.#startRewrite(target);
      return;
    }
    this.#startRuns("", [{ label: "" }], () => {
      const { steps, head, text } = this.#tree;
      const step = /** @type {WrittenStep} */ (steps[head]);
      const following = text.slice(step.at + step.text.length);
      return { step: { ...step, ...slicePassage(step, step.kept ?? 0) }, following };
    });
  }

  /**
   * Replace the text from `offset` with `record`, and continue generating, on a new branch.
   * @param {number} offset
   * @param {TokenRecord} record
   * @param {Mix} mix The mix that proposed `record`.
   */
  chooseAlternative(offset, record, mix) {
    this.#startRuns("", [{ label: "" }], () => {
      const span = { from: offset, to: findReplacedEnd(this.#tree, offset) };
      this.replacedText = this.#tree.text.slice(span.from, span.to);
      return createAlternativeInsertionPoint(this.#tree, span, record, mix);
    });
  }

  generateBranches() {
    const length = this.#options.branches ?? DEFAULT_BRANCH_COUNT;
    const configs = Array.from({ length }, (_, index) => ({
      label: `Branch ${index + 1}`,
      seedOffset: index,
    }));
    this.#startRuns("branch", configs);
  }

  /** Generate with the mix, and with its parts. */
  compareModels() {
    const { mix, voices } = this.#ensemble;
    const others = listComparedMixes(mix, voices).map(({ label, mix }) => ({
      label,
      fixedMix: mix,
    }));
    if (!others.length && this.#ensemble.hasActiveModel) {
      this.dismiss();
      this.requestError = { code: "compare", message: "To compare, raise a voice in the mixer." };
      return this.changed.emit();
    }
    const { models } = getMixOptions(mix);
    const label = models.length === 1 ? getVoiceName(models[0][1]) : "The blend";
    this.#startRuns("compare", [{ label }, ...others]);
  }

  /** @param {string} direction How to rewrite it. It may be blank. */
  rewriteSelection(direction) {
    const { text, cursor, selected, head } = this.#tree;
    const span = expandToWords(text, { from: cursor - selected.length, to: cursor });
    this.#rewriteDirection = direction.trim();
    this.#startRewrite({ span, parent: head, original: text.slice(span.from, span.to) });
  }

  /** Apply the current direction to the running generations. */
  steerDirection() {
    for (const { generation } of this.runs) generation.steerDirection(this.#direction.getOption());
  }

  /**
   * Put `candidate` in the text, where it keeps streaming if it has not finished.
   * @param {Candidate} candidate
   */
  pickCandidate(candidate) {
    this.#closeCandidates();
    for (const { generation } of this.runs) if (generation !== candidate) generation.stop();
    // In the text, a card of Compare follows the mixer's next change.
    this.runs = this.runs
      .filter(({ generation }) => generation === candidate)
      .map(({ label, generation }) => ({ label, generation }));
    this.lastGeneration = this.runs[0]?.generation ?? null;
    candidate.checkout();
    this.changed.emit();
  }

  stop() {
    if (this.rewrite?.isRunning) this.dismiss();
    for (const { generation } of this.runs) generation.stop();
  }

  /** Stop, and close the candidates. Generated text stays in the tree. */
  dismiss() {
    if (!this.runs.length && !this.requestError && !this.rewrite) return;
    this.rewrite?.stop();
    this.#closeCandidates();
    this.stop();
    this.runs = [];
    [this.requestError, this.replacedText] = [null, ""];
    this.changed.emit();
  }

  /**
   * Make the step at `index` the head.
   * @param {number | null} index
   */
  checkout(index) {
    if (index === null) return;
    this.dismiss();
    this.#tree.checkout(index);
  }

  /** @param {"undo" | "redo"} direction */
  traverseHistory(direction) {
    this.dismiss();
    this.#tree.traverseHistory(direction);
  }

  /** The values of the text options that are set. */
  get #options() {
    return parseOptions(this.#settings.values.options).values;
  }

  get #outputKey() {
    return getOutputKey(this.#settings.values, [this.#tree.notes, this.#direction.text]);
  }

  /** Move a fixed seed past those just used, which would repeat the same text. */
  #advanceSeed() {
    const { seed } = this.#options;
    if (seed === undefined) return;
    const nextSeed = seed + (this.candidateType === "branch" ? this.runs.length : 1);
    this.#settings.update({
      options: { ...this.#settings.values.options, seed: String(nextSeed) },
    });
  }

  /**
   * @param {GenerationController["candidateType"]} candidateType
   * @param {RunConfig[]} configs
   * @param {() => InsertionPoint} createInsertionPoint
   */
  #startRuns(
    candidateType,
    configs,
    createInsertionPoint = () => this.#context.getCursorInsertionPoint(),
  ) {
    this.dismiss();
    this.requestError = getValidationError(this.#ensemble);
    if (this.requestError) return this.changed.emit();
    const { n: length } = this.#settings.values;
    const n = candidateType
      ? Math.min(length || MAX_CANDIDATE_TOKENS, MAX_CANDIDATE_TOKENS)
      : length;
    const { seed = createRandomSeed(), stop, timeout } = this.#options;
    const options = this.#steering.captureOptions();
    this.#lastOutputKey = this.#outputKey;
    this.candidateType = candidateType;
    this.runs = startRuns(
      this.#services,
      configs,
      { n, seed, stop, timeout, ...options },
      createInsertionPoint,
      (generation) => this.#handleProgress(generation),
    );
    if (!candidateType) this.pickCandidate(this.runs[0].generation);
    this.changed.emit();
  }

  /** @param {Generation} generation */
  #handleProgress({ finish, index, completedDirection }) {
    if (finish && index !== null) this.#direction.markCompleted(index, completedDirection);
    // A restart clears `finish` within the same task.
    if (finish) queueMicrotask(() => this.#rankBranches());
    this.changed.emit();
  }

  /** Request the `ranking` once, when every branch has finished without an error. */
  async #rankBranches() {
    const { runs, candidateType, ranking, isRanking } = this;
    const isComplete = runs.every(
      ({ generation }) =>
        generation.finish && generation.finish !== "error" && !generation.isInterrupted,
    );
    if (candidateType !== "branch" || ranking || isRanking || !isComplete) return;
    this.isRanking = true;
    this.changed.emit();
    // If the request fails, the branches stay unranked. A lost connection has its own notice.
    const reply = await fetchRanking(this.#connection, runs).catch(() => null);
    if (runs !== this.runs) return;
    [this.ranking, this.isRanking] = [reply, false];
    this.changed.emit();
  }

  #closeCandidates() {
    [this.rewrite, this.candidateType] = [null, ""];
    [this.ranking, this.isRanking] = [null, false];
  }

  /** @param {RewriteTarget} target */
  async #startRewrite(target) {
    this.dismiss();
    this.requestError = getValidationError(this.#ensemble);
    if (this.#ensemble.isSeq2Seq()) {
      this.requestError ??= {
        code: "rewrite",
        message: "This model cannot rewrite. Choose another.",
      };
    }
    if (this.requestError) return this.changed.emit();
    this.#lastOutputKey = this.#outputKey;
    const {
      seed = createRandomSeed(),
      stop,
      timeout,
      branches = DEFAULT_BRANCH_COUNT,
    } = this.#options;
    const rewrite = new Rewrite(
      this.#connection,
      this.#context,
      this.#ensemble,
      this.#tree,
      target,
    );
    [this.rewrite, this.candidateType] = [rewrite, "rewrite"];
    this.changed.emit();
    try {
      this.#readAhead.cancel();
      const options = { ...getSamplingOptions(this.#ensemble.values), seed, stop, timeout };
      await rewrite.run(options, this.#rewriteDirection, branches);
    } catch (error) {
      this.dismiss();
      const { message, option } = /** @type {Error & RequestError} */ (error);
      this.requestError = { code: "rewrite", message, option };
    }
    this.changed.emit();
  }

  /** Resume paused and interrupted runs. An edit dismisses a run, so these are still valid. */
  #resumeRuns() {
    if (this.#connection.state !== "open" || !this.#ensemble.hasActiveModel) return;
    for (const { generation } of this.runs) {
      if (generation.isInterrupted || generation.isPaused) generation.resume();
    }
  }

  /** Steer the runs to the current settings, and clear the errors of finished requests. */
  #applySettings() {
    if (!this.requestError && !this.runs.length) return;
    const wasValidationError = ["silent", "option"].includes(this.requestError?.code ?? "");
    this.requestError = wasValidationError ? getValidationError(this.#ensemble) : null;
    for (const { generation } of this.runs) {
      if (generation.finish && !generation.isInterrupted) generation.error = null;
      if (!this.#ensemble.hasActiveModel) generation.pause();
    }
    if (this.#ensemble.hasActiveModel) this.#steering.steerRuns(this.runs);
    this.#resumeRuns();
    this.changed.emit();
  }
}
