"""Counts the tokens that are read twice while two writers take turns with the page's requests.

MODELS are blended with equal weights. The default is SmolLM2-135M.
"""

import math
import random
import statistics
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import click

import playground
from benchmarks.table import Table
from playground.engine.prefix_cache import MIN_CACHED_TOKENS
from playground.engine.window import get_min_stride
from playground.protocol.events import Tokens

WORDS = Path(__file__).with_name("story.txt").read_text("utf-8").split(" ")
# The page's defaults. Its `rate` is 12, and any rate decodes one token at a time.
PAGE_OPTIONS = {
    "n": 60,
    "heal": True,
    "finish_sentence": True,
    "prompt_window": 4096,
    "recall": 1,
    "temp": 0.85,
    "repetition_penalty": 0.9,
    "min_p": 0.05,
    "rate": 10_000,
    "alternatives": 1,
}
NOTES = "Priya keeps the lighthouse. Her brother Tomas owes money to the harbour master. " * 2
EDITS = {  # With the most characters from the start of the text, or from its end.
    "no edit": 0,
    "an edit before the window": 500,
    "an edit of the last Write": 100,
    "typing at the end": 0,
    "an edit of the last paragraphs": 800,
}
_PROBED_POSITION = 100  # After the notes and before any edit, so only a new window reads it.


class TokenCounter:
    """Wraps a `ModelRunner`. A token is repeated if it was computed after the same tokens."""

    def __init__(self, runner):
        self._runner, self._prefix_hashes = runner, set()
        self.counts = Counter()  # Of "prefilled" and "repeated" tokens, and of "windows" read.

    def __getattr__(self, name):
        return getattr(self._runner, name)

    def prefill_in_parts(self, state, max_token_count):
        start = state.computed_count
        yield from self._runner.prefill_in_parts(state, max_token_count)
        self.counts["prefilled"] += state.computed_count - start
        repeated_count = self._record_tokens(state, start)
        is_new_window = start <= _PROBED_POSITION < state.computed_count
        self.counts["windows"] += is_new_window
        # Window starts are chosen by token hash, so two windows may begin with the same few tokens.
        if not (is_new_window and repeated_count < MIN_CACHED_TOKENS):
            self.counts["repeated"] += repeated_count

    def decode(self, sequences, *arguments):
        with self._record_batch(sequences):
            return self._runner.decode(sequences, *arguments)

    def predict(self, blend, sequences, *arguments):
        with self._record_batch(sequences):
            return self._runner.predict(blend, sequences, *arguments)

    @contextmanager
    def _record_batch(self, sequences):
        starts = {state: state.computed_count for item in sequences for state in item.states}
        yield
        for state, start in starts.items():
            self._record_tokens(state, start)

    def _record_tokens(self, state, start):
        """Record the computed tokens from `start`, and return how many are repeated."""
        ends = range(start + 1, state.computed_count + 1)
        hashes = {hash((state.network, state.token_ids[:end].tobytes())) for end in ends}
        repeated_count = len(hashes & self._prefix_hashes)
        self._prefix_hashes |= hashes
        return repeated_count


class Writer:
    def __init__(self, loaded, word_count, seed, options):
        self._loaded, self._rng, self.options = loaded, random.Random(seed), options
        self.text = self._prompt = self._draw_words(word_count)

    def edit(self, offset):
        """Replace the word after `offset` with up to three others."""
        start = self.text.rfind(" ", 0, offset) + 1
        end = self.text.find(" ", start) % (len(self.text) + 1)
        self.text = self.text[:start] + self._draw_words(self._rng.randint(1, 3)) + self.text[end:]

    def write(self):
        self._prompt = self.text
        self.again()

    def again(self):
        self.text = self._prompt + self._generate(self._rng.randrange(10**9))

    def stop_writing(self):
        self._prompt = self.text
        self.text += self._generate(self._rng.randrange(10**9), self.options["n"] // 2)

    def branch(self):
        self._prompt, seed = self.text, self._rng.randrange(10**9)
        with ThreadPoolExecutor(3) as pool:
            self.text += self._rng.choice(list(pool.map(self._generate, range(seed, seed + 3))))

    def take_turn(self, index):
        """Make the small edit and the requests of turn `index`, and return the edit's name."""
        name, distance = list(EDITS.items())[index % len(EDITS)]
        if name == "typing at the end":
            self.text += " " + self._draw_words(5)
        elif name == "an edit before the window":
            self.edit(self._rng.randrange(distance))
        elif distance:
            self.edit(len(self.text) - self._rng.randrange(distance))
        [self.write, self.write, self.branch, self.stop_writing][index % 4]()
        if index % 4 == 1:
            self.again()
        return name

    def _draw_words(self, count):
        return " ".join(self._rng.choices(WORDS, k=count))

    def _generate(self, seed, max_token_count=None):
        """Return the streamed text. After `max_token_count`, cancel the request, as Stop does."""
        task = self._loaded.create_task(
            "generate", {**self.options, "prompt": self._prompt, "seed": seed}
        )
        texts = []
        with closing(self._loaded.run_task(task, streaming=True)) as events:
            for event in events:
                texts += (
                    [token.token for token in event.tokens] if isinstance(event, Tokens) else []
                )
                if max_token_count and len(texts) >= max_token_count:
                    break
        return "".join(texts[:max_token_count])


def simulate_writers(loaded, word_count, turn_count, **options):
    """Return the edit and the counts of each later turn, and the most windows that slides explain.

    The counts are for all the models of `loaded` together. The first turns read the texts.
    """
    counter = loaded.engine.runner = TokenCounter(loaded.engine.runner)
    options = PAGE_OPTIONS | {"models": [[1, name] for name in loaded.registry.models]} | options
    writers = [
        Writer(loaded, word_count, seed, options | {"notes": notes})
        for seed, notes in enumerate([None, NOTES])
    ]
    initial_texts, turns = [writer.text for writer in writers], []
    for index in range(1 + turn_count):
        for writer in writers:
            counter.counts = Counter()
            edit_name = writer.take_turn(index)
            turns += [(edit_name, counter.counts)] if index else []

    max_slide_count = 0
    for model in loaded.registry.models.values():
        window = min(model.network.window or math.inf, options["prompt_window"])
        for writer, text in zip(writers, initial_texts, strict=True):
            growth = len(model.tokenizer.encode(writer.text)) - len(model.tokenizer.encode(text))
            max_slide_count += math.ceil(growth / get_min_stride(window))
    return turns, max_slide_count


@click.command(help=__doc__)
@click.argument("models", nargs=-1)
def main(models):
    with playground.load(*models or ["hf:HuggingFaceTB/SmolLM2-135M"]) as loaded:
        turns, max_slide_count = simulate_writers(loaded, word_count=6000, turn_count=30)
        cache = loaded.engine.prefix_cache
    table, total = Table(), sum((counts for _, counts in turns), Counter())
    table.check_maximum("tokens read again after the same tokens", total["repeated"], 0)
    table.check_maximum("windows read from their start", total["windows"], max_slide_count)
    for edit_name in EDITS:
        read = [c["prefilled"] for name, c in turns if name == edit_name and not c["windows"]]
        table.record(f"tokens read after {edit_name}", statistics.mean(read), f"most {max(read)}")
    table.record("prefix cache, MB", cache.size >> 20, f"of {cache.capacity >> 20}")
    table.exit_with_status()


if __name__ == "__main__":
    main()
