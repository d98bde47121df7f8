"""Trains the gates of recall and of instant voices.

Each MODEL is NAME:PASSAGES, and predicts that many passages to learn from.
BOOKS is a directory of long English texts. The models may have read them, so each book's names and
some of its words are replaced, as they would be new in a writer's own story.
"""

import random
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import click
import numpy as np
import torch
from torch import nn

import playground
from playground.backends.cpu.kernels import recall
from playground.backends.cpu.kernels.native import Floats
from playground.backends.cpu.kernels.ngrams import INDEX, MAX_MATCHES, NAME_LIKE
from playground.backends.cpu.kernels.pointers import cast_record
from playground.backends.cpu.kernels.recall import (
    COMPONENT_COUNT,
    FEATURE_COUNT,
    GATE_ROWS,
    TOTALS,
    UNIGRAM_ROW,
    VOTES,
)
from playground.backends.cpu.kernels.thread_pool import ThreadPool, build_program, create_call
from playground.backends.cpu.kernels.vectors import LANES, store
from playground.backends.cpu.network import CpuNetwork
from playground.backends.cpu.ngram_index import GATES_PATH, CpuNgramIndex, compute_token_flags
from playground.backends.network import MAX_ROWS
from playground.models.model import Model
from playground.protocol.parsing import parse_model_weight
from playground.text_files.reader import read_paths

_PASSAGE_TOKENS = 1000  # The network also reads up to this many earlier tokens.
_EARLIER_CHARACTERS = (0, 0, 0, 2_000, 8_000, 8_000, 30_000, 200_000)
_VOICE_CHARACTERS = (2_000, 10_000, 50_000, 200_000, 200_000, 1_000_000)
_STEP_COUNT, _BATCH_SIZE, _LEARNING_RATE = 3000, 1024, 0.02


def gather_and_mix(
    task: int,
    scratch: Floats,
    source: int,
    history: int,
    probs: Floats,
    work: Floats,
    gate: Floats,
    out: Floats,
    unigrams: Floats,
) -> None:
    index = cast_record(history, INDEX)
    recall.compute_network_features(index, probs, work)
    recall.compute_features(source, index, index.length, probs, work)
    for i in range(0, index.padded_vocab_size, LANES):
        store(
            unigrams,
            i,
            recall.compute_unigram_weights(recall.get_unigram_counts(source, work), probs, i),
        )
    recall.mix_components(gate, 1.0, source, work, probs, out)


def replace_rare_words(text: str, rng: random.Random) -> str:
    counts = Counter(re.findall("[A-Za-z]+", text))
    names = [
        word
        for word in counts
        if word.istitle() and len(word) > 3 and 10 * counts[word.lower()] < counts[word]
    ]
    syllables = [first + vowel for first in "bdfghjklmnprstvz" for vowel in "aeiou"]
    replacements = {
        name: ("".join(rng.choices(syllables, k=rng.randint(1, 3))) + rng.choice("lnrsa")).title()
        for name in names
    }
    words = [word for word, _ in counts.most_common() if word.islower() and len(word) > 3][300:]
    replacements |= zip(rng.sample(words[:1500], 100), rng.sample(words[1500:], 100), strict=True)
    return re.sub("[A-Za-z]+", lambda word: replacements.get(word[0], word[0]), text)


def predict_tokens(pool: ThreadPool, model: Model, ids: list[int], start: int) -> Iterator[Floats]:
    """Yield the network's probabilities for each token of `ids` from `start` on."""
    network = model.network
    assert isinstance(network, CpuNetwork)
    cache, inputs = network.create_cache(), ids[max(start - _PASSAGE_TOKENS, 0) : -1]
    for offset in range(0, len(inputs), MAX_ROWS):
        chunk = np.array([inputs[offset : offset + MAX_ROWS]], np.int32)
        network.forward(pool, [cache], chunk, with_logits=True)
        probs = torch.from_numpy(network.logits[: chunk.size]).softmax(1).numpy()
        yield from probs[max(len(inputs) - offset - (len(ids) - start), 0) :]


def collect_examples(
    pool: ThreadPool, model: Model, book: str, rng: random.Random, recall_gate: Floats | None
) -> Floats:
    """Return a row for each token of a passage: features, component weights, and their totals.

    The rows are for recall or, if `recall_gate` is given, for a voice built from the earlier text.
    """
    tokenizer, cut = model.tokenizer, rng.randrange(len(book) // 2, len(book) - 10_000)
    earlier = book[max(cut - rng.choice(_EARLIER_CHARACTERS), 0) : cut]
    start = max(len(tokenizer.encode(earlier)), 1)
    ids = tokenizer.encode(earlier + book[cut : cut + 8000])[: start + _PASSAGE_TOKENS]
    name_like = compute_token_flags(tokenizer)[NAME_LIKE]
    history = CpuNgramIndex(
        tokenizer, (), earlier=CpuNgramIndex(tokenizer, ids[:start]), spare_capacity=len(ids)
    )
    sources = [history]
    if recall_gate is not None:
        text = book[: cut - len(earlier)][-rng.choice(_VOICE_CHARACTERS) :] or earlier[:2000]
        voice = CpuNgramIndex(tokenizer, tokenizer.encode(text))
        sources = rng.choice([[voice], [history, voice]])

    vocab_size, rows = len(name_like), []
    gate = np.zeros((GATE_ROWS, LANES), np.float32) if recall_gate is None else recall_gate
    work = np.zeros(UNIGRAM_ROW + vocab_size, np.float32)
    mixed, unigrams = np.zeros((2, vocab_size), np.float32)
    for target, probs in zip(ids[start:], predict_tokens(pool, model, ids, start), strict=True):
        for source in sources:
            network_prob = probs[target]
            arguments = (source.address, history.address, probs, work, gate, mixed, unigrams)
            pool.run(build_program([create_call(gather_and_mix, 1, *arguments)]))
            probs = mixed
        list_count = COMPONENT_COUNT - recall.NAMES
        votes = work[VOTES:][: 2 * list_count * MAX_MATCHES].reshape(list_count, MAX_MATCHES, 2)
        is_match = np.arange(MAX_MATCHES) < work[recall.MATCH_COUNTS :][:list_count, None]
        vote_weights = (votes[..., 1] * is_match * (votes[..., 0] == target)).sum(axis=1)
        network = network_prob * (1 - name_like[target]), network_prob * name_like[target]
        weights = *network, unigrams[target], *vote_weights
        rows.append([*work[:FEATURE_COUNT], *weights, *work[TOTALS:][:COMPONENT_COUNT]])
        history.extend([target])
    return np.array(rows, np.float32)


def train_gate(rows: Floats) -> Floats:
    """Fit the gate by maximum likelihood of the mixture in `recall.mix_components`."""
    features, weights, totals = torch.split(
        torch.from_numpy(rows), [FEATURE_COUNT, COMPONENT_COUNT, COMPONENT_COUNT], 1
    )
    mean, deviation = features.mean(0), features.std(0) + 0.1
    divisors = totals.clamp(min=1e-12).index_fill(1, torch.arange(recall.UNIGRAMS), 1)
    weights, totals = weights / divisors, totals / divisors
    torch.manual_seed(0)
    hidden, output = nn.Linear(FEATURE_COUNT, LANES), nn.Linear(LANES, COMPONENT_COUNT)
    max_scores = torch.full((COMPONENT_COUNT,), 20.0)
    max_scores[recall.NETWORK_NAMES] = 0
    output.bias.data[1:] = -2  # Initially, the network has most of the mixture weight.
    optimizer = torch.optim.AdamW([*hidden.parameters(), *output.parameters()], _LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, _STEP_COUNT)
    for _ in range(_STEP_COUNT):
        batch = torch.randint(len(rows), (_BATCH_SIZE,))
        scores = output(hidden((features[batch] - mean) / deviation).relu())
        mixture_weights = (scores - scores[:, :1]).clamp(max=max_scores).exp()
        probs = (mixture_weights * weights[batch]).sum(1) / (mixture_weights * totals[batch]).sum(1)
        loss = -(probs + 1e-30).log().mean()
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        first = hidden.weight / deviation  # The kernel does not standardise its features.
        last = torch.vstack([output.bias, output.weight.T])
        padding = (0, LANES - COMPONENT_COUNT)
        layers = [hidden.bias - first @ mean, first.T, nn.functional.pad(last, padding)]
        return torch.vstack(layers).numpy()


@click.command(help=__doc__)
@click.argument("books", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("models", nargs=-1, required=True)
def main(books: Path, models: tuple[str, ...]) -> None:
    rng, pool = random.Random(0), ThreadPool()
    texts = (read_paths([path]) for path in sorted(books.iterdir()))
    masked_books = [replace_rare_words(text, rng) for text in texts if len(text) > 290_000]
    model_passage_counts = [
        (int(count), playground.load(name).registry.default_model)
        for count, name in map(parse_model_weight, models)
    ]
    gates: list[Floats] = []
    for is_voice in (False, True):
        rows = [
            collect_examples(
                pool, model, rng.choice(masked_books), rng, gates[0] if is_voice else None
            )
            for passage_count, model in model_passage_counts
            for _ in range(passage_count)
        ]
        gates.append(train_gate(np.concatenate(rows)))
    np.save(GATES_PATH, np.stack(gates))


if __name__ == "__main__":
    main()
