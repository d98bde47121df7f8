"""Detects a checkpoint that is mispaired or backwards, and names the likely cause.

A working model predicts ordinary text better than the same tokens reversed or shuffled. That test
needs an English vocabulary. For other languages the only evidence is the file's name and, with
SentencePiece, whether the embeddings encode which pieces begin a word.
"""

import itertools
import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from playground.models.formats.fastai.checkpoint import Checkpoint, describe_backwards_model
from playground.tokenization.spellings import SPACE
from playground.tokenization.tokenizer import Tokenizer
lazy from playground.backends.cpu.packing import compute_exact_logprobs

type Doubles = NDArray[np.float64]
type Ids = NDArray[np.int32]

_SAMPLE = Path(__file__).with_name("sample.txt")
_COMMON_PIECE_COUNT, _MIN_COVERAGE = 2000, 0.6  # English vocabularies cover 80% of `_SAMPLE`.
_PREFIX_LENGTH, _MAX_BATCH_TOKENS = 80, 640
# Thresholds on the logprob gain over reversed or shuffled text, in nats per token. The comments
# give the gains measured on barely trained models.
_DECISIVE_GAIN = 1.5
_MIN_SHUFFLE_GAIN = 0.06  # Correct vocabulary: over 0.1. Wrong vocabulary: about 0.
_MIN_ENCODER_GAIN = 0.3  # Tied decoder: 0.5 or more. Untied decoder: 0.2.
_MAX_BACKWARDS_GAIN = -0.25  # Forward model: 0.5 or more. Backwards model: -0.5 or less.
_BACKWARDS_NAME = re.compile(r"(?<![a-z])bwd(?![a-z])", re.IGNORECASE)  # As in lstm_bwd.pth.

_TESTED_IDS = slice(30, 3000)  # Lower ids are similar in all vocabularies; higher ids are rare.
_MIN_CLASS_SIZE, _COMPONENT_COUNT = 50, 16
_MIN_Z_SCORE = 8  # The z-score is 45 or more with the correct vocabulary, and under 5 otherwise.
_MIN_MUTUAL_INFORMATION = 0.1  # In nats. A model above this threshold has learned word boundaries.

_WRONG_VOCABULARY = (
    "was probably trained with another tokenizer or word list of the same size, or with its pieces "
    "in another order, and would write nonsense. Give the right one with --tokenizer or --vocab."
)
_UNTIED_ENCODER = (
    "is an encoder whose embedding predicts nothing, so it was probably trained with "
    "tie_weights=False, or with another vocabulary. Save the whole language model with learn.save."
)


def find_mismatch(checkpoint: Checkpoint, tokenizer: Tokenizer, name: str) -> str | None:
    """Return an error message without its subject if the checkpoint `name` is unusable, or None."""
    sample = " ".join(_SAMPLE.read_text("utf-8").split())
    is_paired = not checkpoint.text.pieces  # An export holds its own vocabulary.
    common = {piece.strip(SPACE).lower() for piece in tokenizer.pieces[:_COMMON_PIECE_COUNT]}
    if np.mean([word in common for word in re.findall(r"\b[a-z]{3,}", sample)]) < _MIN_COVERAGE:
        if _BACKWARDS_NAME.search(name):
            return describe_backwards_model("its name has fastai's suffix, bwd")
        is_wrong = is_paired and _contradicts_word_starts(checkpoint, tokenizer.pieces)
        return _WRONG_VOCABULARY if is_wrong else None

    ids = np.array(tokenizer.encode(sample), np.int32)
    if min(_measure_gains(checkpoint, ids[:_PREFIX_LENGTH])) > _DECISIVE_GAIN:
        return None
    reversal_gain, shuffle_gain = _measure_gains(checkpoint, ids)
    if reversal_gain < _MAX_BACKWARDS_GAIN:
        return describe_backwards_model("it predicts a sample text better in reverse")
    if not checkpoint.has_decoder and reversal_gain < _MIN_ENCODER_GAIN:
        return _UNTIED_ENCODER
    if is_paired and shuffle_gain < _MIN_SHUFFLE_GAIN:
        return "predicts a sample text no better than a shuffled one. It " + _WRONG_VOCABULARY
    return None


def _measure_gains(checkpoint: Checkpoint, ids: Ids) -> tuple[float, float]:
    """Return the per-token logprob gains of `ids` over reversed `ids` and over shuffled `ids`.

    Only the rarest 30% of `ids` are shuffled, since all vocabularies give the most frequent words
    similar ids.
    """
    rare = np.flatnonzero(ids > np.quantile(ids, 0.7))
    sequences = np.stack([ids, ids[::-1], *[ids] * 6])
    sequences[2:, rare] = np.random.default_rng(0).permuted(sequences[2:, rare], axis=1)
    totals = []
    for rows in itertools.batched(sequences, max(_MAX_BATCH_TOKENS // len(ids), 1), strict=False):
        targets = np.stack(rows).T[1:]
        logprobs = compute_exact_logprobs(checkpoint.config, checkpoint.tensors, np.stack(rows))
        totals += [*logprobs[range(targets.size), targets.ravel()].reshape(targets.shape).sum(0)]
    original, reverse, *shuffled = totals
    chance_level = np.mean(shuffled) + 2 * np.std(shuffled)
    return (original - reverse) / len(ids), (original - chance_level) / max(len(rare), 1)


def _contradicts_word_starts(checkpoint: Checkpoint, pieces: list[str]) -> bool:
    """Return whether trained embeddings fail to predict which of `pieces` contain a space."""
    has_space = np.array([SPACE in piece for piece in pieces[_TESTED_IDS]], np.float64)
    if not _MIN_CLASS_SIZE <= has_space.sum() <= len(has_space) - _MIN_CLASS_SIZE:
        return False
    target = _remove_frequency_trend(has_space)
    for name in ("embedding", "decoder.weight")[: 1 if checkpoint.config.tied else 2]:
        rows = _remove_frequency_trend(checkpoint.tensors[name][_TESTED_IDS].astype(np.float64))
        rows /= np.linalg.norm(rows, axis=1, keepdims=True) + 1e-30
        components, singular_values, _ = np.linalg.svd(rows, full_matrices=False)
        # Under the null hypothesis, `terms.sum()` is chi-squared with `len(terms)` degrees of
        # freedom.
        terms = np.square(target @ components[:, :_COMPONENT_COUNT]) / (target.var() + 1e-30)
        if (terms.sum() - len(terms)) / np.sqrt(2 * len(terms)) > _MIN_Z_SCORE:
            return False
    # Random unit rows have no singular value above the Marchenko-Pastur bound.
    bound = 1 + np.sqrt(len(rows) / rows.shape[1])
    has_structure = bool(np.count_nonzero(singular_values > 1.25 * bound) >= 3)
    return has_structure and _estimate_mutual_information(checkpoint) > _MIN_MUTUAL_INFORMATION


def _remove_frequency_trend(rows: Doubles) -> Doubles:
    """Subtract from each row the mean of its neighbours, which have a similar frequency."""
    blocks = np.array_split(rows, len(rows) // 30)
    return np.concatenate([block - block.mean(axis=0) for block in blocks])


def _estimate_mutual_information(checkpoint: Checkpoint) -> float:
    """Return the mutual information of context and next token, on Zipf-distributed ids."""
    exponents = np.random.default_rng(0).uniform(0.3, 1, (4, 65))
    ids = (checkpoint.config.vocab_size**exponents).astype(np.int32)
    logprobs = compute_exact_logprobs(checkpoint.config, checkpoint.tensors, ids)
    probabilities = np.exp(logprobs)
    marginal = np.log(probabilities.mean(axis=0) + 1e-30)
    return float((probabilities * (logprobs - marginal)).sum(axis=1).mean())
