"""A beam search that computes next-byte probabilities from a token-level model.

A byte string has several tokenizations, and each `Hypothesis` is one of them: the model state after
its complete tokens, and the vocabulary trie's node for the remaining bytes. A byte's probability is
the probability mass under its child node, summed over the hypotheses.
"""

import copy
import functools
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from playground.backends.runner import Logits, NgramIndex, RunnerSequence
from playground.backends.sequence_state import ModelSequenceState
from playground.engine.job import Job, Work
from playground.engine.token_ensemble import TokenEnsemble
from playground.engine.tokenized_text import TokenizedText
from playground.protocol.options import Sampling
from playground.sampling.penalties import compute_penalty_exemptions, compute_repetition_penalties
from playground.sampling.sampler import FAVOURED_BIAS
from playground.tokenization import markup
from playground.tokenization.tokenizer import Tokenizer

Array = NDArray[Any]
Doubles = NDArray[np.float64]
END, SYMBOL_COUNT = 256, 257  # The symbols are the 256 byte values and END, the end of the text.
# Row indexes in weight and probability arrays: RAW is the model's distribution, and TEMPERED is the
# distribution after the temperature and penalties.
RAW, TEMPERED = 0, 1
BEAM_WIDTH, MIN_HYPOTHESIS_MASS = 6, 1e-3
_MIN_TEMP = 0.1  # At a lower temperature, all but the highest probability would underflow.


class _Node(NamedTuple):
    """A trie node: the tokens `keys[start:end]`, which extend one prefix of `depth` bytes."""

    start: int
    end: int
    depth: int


class Trie:
    def __init__(self, tokenizer: Tokenizer) -> None:
        spellings, token_bytes = tokenizer.spellings, tokenizer.spellings.token_bytes
        special_ids = tokenizer.suppressed_ids | tokenizer.end_ids
        ids = sorted(
            (i for i, data in enumerate(token_bytes) if data and i not in special_ids),
            key=token_bytes.__getitem__,
        )
        self.keys, self.ids = [token_bytes[i] for i in ids], np.array(ids)
        self.end_ids = list(tokenizer.end_ids)
        self.markers = [
            i for i, m in spellings.markers.items() if m in (markup.CAPITAL, markup.UPPER)
        ]
        self.root = _Node(0, len(ids), 0)
        self.list_children = functools.cache(self._list_children)
        # Maps uppercase letters to lowercase, and newline and tab to space, if no token contains
        # them. Every other symbol maps to itself.
        self.byte_alias = np.arange(SYMBOL_COUNT)
        vocabulary_bytes = set(b"".join(self.keys))
        for byte, alias in zip(
            b"\n\tABCDEFGHIJKLMNOPQRSTUVWXYZ", b"  abcdefghijklmnopqrstuvwxyz", strict=True
        ):
            if byte not in vocabulary_bytes and alias in vocabulary_bytes:
                self.byte_alias[byte] = alias

    def _list_children(self, node: _Node) -> tuple[Array, Array]:
        """Return each possible next byte, and the offset of its tokens from `node.start`."""
        next_bytes = [key[node.depth] for key in self.keys[node.start : node.end]]
        return np.unique(next_bytes, return_index=True)

    def follow_byte(self, node: _Node, byte: int) -> tuple[range, _Node]:
        """Return the tokens of `node` that end with `byte`, and the node of the longer ones."""
        symbols, offsets = self.list_children(node)
        position = int(np.searchsorted(symbols, byte))
        if position == len(symbols) or symbols[position] != byte:
            return range(0), _Node(0, 0, 0)
        start = longer = node.start + int(offsets[position])
        end = node.start + int(offsets[position + 1]) if position + 1 < len(offsets) else node.end
        while longer < end and len(self.keys[longer]) == node.depth + 1:
            longer += 1
        return range(start, longer), _Node(longer, end, node.depth + 1)


get_trie = functools.lru_cache(32)(Trie)


@dataclass
class Hypothesis:
    state: ModelSequenceState
    recent_ids: tuple[int, ...]  # Up to 256 latest generated token ids, for the penalties.
    token_count: int  # The number of complete tokens after the prompt.
    weights: Doubles  # The RAW and TEMPERED joint probabilities of the complete tokens.
    node: _Node
    ngram_index: NgramIndex | None
    # Next-token probabilities, shape [2, len(trie.ids)]. None until the forward pass.
    probs: Any = None
    end_probs: Any = 0

    def compute_masses(self) -> Doubles:
        if self.probs is None or not self.node.depth:
            return self.weights
        masses: Doubles = self.weights * self.probs[:, self.node.start : self.node.end].sum(axis=1)
        return masses


class ByteBeam:
    def __init__(
        self,
        ensemble: TokenEnsemble,
        state: ModelSequenceState,
        context: TokenizedText,
        ngram_index: NgramIndex | None,
    ) -> None:
        """`ensemble` has one model, whose `state` has computed all but its last token."""
        self.trie, self._context = get_trie(ensemble.tokenizer), context
        self.hypotheses = [Hypothesis(state, (), 0, np.ones(2), self.trie.root, ngram_index)]
        self._blend = ensemble.blend
        self._penalty_exemptions = compute_penalty_exemptions(
            ensemble.tokenizer, ngram_index is not None
        )
        # The temperature and penalties of the TEMPERED row.
        self.options = Sampling(temp=1, repetition_penalty=0)
        self.favoured_ids: list[int] = []

    def fork(self) -> Self:
        other = copy.copy(self)
        other.hypotheses = [replace(hypothesis) for hypothesis in self.hypotheses]
        return other

    @property
    def token_count(self) -> int:
        """The number of complete and partial tokens in the most probable hypothesis."""
        best = self.hypotheses[0]
        return best.token_count + bool(best.node.depth)

    def predict_next_byte(self, job: Job, is_healing: bool = False) -> Work[Doubles]:
        """Return probabilities of shape [2, SYMBOL_COUNT], indexed through `trie.byte_alias`."""
        masses, engine = np.zeros((2, SYMBOL_COUNT)), job.engine
        while unevaluated := [item for item in self.hypotheses if item.probs is None]:
            for hypothesis in unevaluated:
                # Fork `state` before modifying it, since forked beams share it.
                hypothesis.state = state = hypothesis.state.fork()
                if state.remaining_steps < 1:
                    yield from self._context.slide_window(job, state, self._context.tokenizer)
            yield None
            sequences = [RunnerSequence([item.state], item.ngram_index) for item in unevaluated]
            predictions = engine.runner.predict(self._blend, sequences, is_healing)
            for hypothesis, logits in zip(unevaluated, predictions, strict=True):
                self._set_next_token_probs(hypothesis, logits)
        for hypothesis in self.hypotheses:
            node, weights = hypothesis.node, hypothesis.weights
            symbols, offsets = self.trie.list_children(node)
            probs = hypothesis.probs[:, node.start : node.end]
            masses[:, symbols] += weights[:, None] * np.add.reduceat(probs, offsets, axis=1)
            if not node.depth:
                masses[:, END] += weights * hypothesis.end_probs
        totals = masses.sum(axis=1, keepdims=True)
        masses /= np.maximum(totals, 1e-300)
        return masses if totals[TEMPERED] > 0 else masses[[RAW, RAW]]

    def feed_byte(self, byte: int, generated: bool) -> bool:
        """Advance by `byte`, after `predict_next_byte`. Return False if no hypothesis allows it."""
        candidates = []
        for hypothesis in self.hypotheses:
            complete, longer = self.trie.follow_byte(hypothesis.node, self.trie.byte_alias[byte])
            if longer.start < longer.end:
                candidates.append(replace(hypothesis, node=longer))
            for position in complete:
                token, probs = int(self.trie.ids[position]), hypothesis.probs[:, position]
                candidates.append(self._extend_hypothesis(hypothesis, token, probs, generated))
        masses = np.array([hypothesis.compute_masses() for hypothesis in candidates]).reshape(-1, 2)
        totals = masses.sum(axis=0)
        if not totals[RAW] > 0:
            return False
        for hypothesis, mass in zip(candidates, masses, strict=True):
            # If all TEMPERED weights have underflowed, reset them to the RAW weights.
            scale = hypothesis.weights / np.maximum(totals, 1e-300)
            hypothesis.weights = scale if totals[TEMPERED] > 1e-100 else scale[[RAW, RAW]]
            mass /= np.maximum(totals, 1e-300)
        mass_fractions = masses.max(axis=1)
        order = np.argsort(-masses.sum(axis=1), kind="stable")[:BEAM_WIDTH]
        self.hypotheses = [candidates[i] for i in order if mass_fractions[i] >= MIN_HYPOTHESIS_MASS]
        return True

    def _extend_hypothesis(
        self, parent: Hypothesis, token: int, probs: Doubles, generated: bool
    ) -> Hypothesis:
        state = parent.state.fork()
        state.token_ids.append(token)
        recent_ids = (*parent.recent_ids[-255:], token) if generated else ()
        if ngram_index := parent.ngram_index and parent.ngram_index.fork():
            ngram_index.extend([token])
        weights, token_count = parent.weights * probs, parent.token_count + 1
        return Hypothesis(state, recent_ids, token_count, weights, self.trie.root, ngram_index)

    def _set_next_token_probs(self, hypothesis: Hypothesis, rows: Logits) -> None:
        trie, logits = self.trie, rows.astype(np.float64)
        options = self.options
        for token, count in Counter(hypothesis.recent_ids).items():
            logits[TEMPERED, token] -= options.presence_penalty + count * options.frequency_penalty
        penalties = compute_repetition_penalties(options.repetition_penalty)
        for token, penalty in zip(reversed(hypothesis.recent_ids), penalties, strict=False):
            logits[TEMPERED, token] += 0 if self._penalty_exemptions[token] else penalty
        logits[TEMPERED, self.favoured_ids] += FAVOURED_BIAS
        logits[TEMPERED] /= max(options.temp, _MIN_TEMP)
        # A case marker has no bytes, so it starts another hypothesis at the same position.
        markers = [] if hypothesis.state.token_ids[-1] in trie.markers else trie.markers
        logits = logits.take(
            np.concatenate([trie.ids, np.array(trie.end_ids + markers, int)]), axis=1
        )
        probs = np.exp(logits - logits.max(axis=1, keepdims=True))
        probs /= probs.sum(axis=1, keepdims=True)
        hypothesis.probs, end_probs, marker_probs = np.split(
            probs, np.cumsum([len(trie.ids), len(trie.end_ids)]), axis=1
        )
        hypothesis.end_probs = end_probs.sum(axis=1)
        for marker, marker_prob in zip(markers, marker_probs.T, strict=True):
            if (hypothesis.weights * marker_prob).max() >= MIN_HYPOTHESIS_MASS:
                self.hypotheses.append(
                    self._extend_hypothesis(
                        hypothesis, marker, marker_prob, bool(hypothesis.recent_ids)
                    )
                )
