"""Benchmarks recall and instant voices: prediction, generated text, and speed.

BOOKS are English novels of 220,000 characters or more that are not in the model's training data. A
short model-written present-day story, which nothing was tuned on, is measured too.
"""

import math
import re
import statistics
import time
from collections import Counter
from pathlib import Path

import click

import playground
from benchmarks.table import Table, measure_rates
from playground.text_files.reader import read_paths

STORY = Path(__file__).with_name("second_story.txt")
VOICE_LENGTH, PASSAGE_LENGTH, PROMPT_LENGTH = 200_000, 20_000, 10_000  # Characters.
WORD = re.compile(r"[^\W\d_]+")


def find_names(text):
    """Return the capitalized words that occur in mid-sentence and never in lower case."""
    words = set(WORD.findall(text))
    mid_sentence_words = set(re.findall(r"(?<=[a-z,;] )[A-Z][a-z]{2,}", text))
    names = {name for name in mid_sentence_words if name.lower() not in words}
    return names - {"Mrs", "Miss", "God"}


def find_character_names(text):
    """Return the names that occur beside a speech verb, as a vocative, or after a title."""
    name, title = r"([A-Z]\w+)", "Mr\\.|Mrs\\.|Miss|Aunt|Uncle"
    results = re.findall(
        rf'(?:said|asked|{title}) {name}|{name} (?:said|asked)|, {name}[.?!,]"', text
    )
    return find_names(text) & {name for groups in results for name in groups}


def compute_name_bits(scored, text, names):
    """Return the mean bits of each occurrence of `names` after the first."""
    seen, costs, tokens = set(), [], scored.tokens[1:]
    for word in WORD.finditer(text):
        if word[0] in seen:
            logprobs = (
                token.logprob
                for token in tokens
                if token.start < word.end() and token.end > word.start()
            )
            costs.append(-sum(logprobs) / math.log(2))
        elif word[0] in names:
            seen.add(word[0])
    return statistics.mean(costs)


def select_prompts(text, count):
    """Return `count` prompts that end at a sentence, with half of `text` or PROMPT_LENGTH."""
    ends = [
        match.end()
        for match in re.finditer(r'[.?!]"?(?=\s+["A-Z])', text)
        if match.end() > min(PROMPT_LENGTH, len(text) / 2)
    ]
    return [text[max(end - PROMPT_LENGTH, 0) : end] for end in ends[:: len(ends) // count][:count]]


def extract_ngrams(text, size=9):
    words = WORD.findall(text.lower())
    return {tuple(words[i : i + size]) for i in range(len(words) - size + 1)}


def measure_generation(loaded, model, book, prompts, source=""):
    """Return counts over 80-token continuations. Copying from `source` counts too."""
    results, book_words, source_ngrams = (
        Counter(),
        set(WORD.findall(book.lower())),
        extract_ngrams(source),
    )
    names, characters = find_names(book), find_character_names(book)
    for seed, prompt in enumerate(prompts):
        prompt_names, copyable_ngrams = (
            names & set(WORD.findall(prompt)),
            extract_ngrams(prompt) | source_ngrams,
        )
        reply = loaded.generate(prompt, models=model, recall=1, n=80, samples=5, seed=seed)
        for text in reply.predictions:
            words = WORD.findall(re.sub(r"\w+$", "", text))  # The last word may be cut off.
            # A damaged name shares three letters with a name in the prompt, and is not in the book.
            damaged = [
                word
                for word in words
                if word.lower() not in book_words
                and any(name[:3] == word[:3] for name in prompt_names)
            ]
            results.update(
                continuations=1,
                naming=bool(prompt_names & characters & set(words)),
                copying=bool(extract_ngrams(text) & copyable_ngrams),
                names=sum(word in prompt_names for word in words) + len(damaged),
                damaged=len(damaged),
            )
    return results


def report_generation(table, label, results, with_names=True):
    percent = {key: 100 * results[key] / results["continuations"] for key in ("naming", "copying")}
    table.check_maximum(f"{label}: copy more than 8 words, %", percent["copying"], 10)
    if with_names:
        table.check_minimum(f"{label}: name a character, %", percent["naming"], 60)
        detail = f"{results['damaged']} of {results['names']}"
        table.check_maximum(
            f"{label}: damaged names, %", 100 * results["damaged"] / results["names"], 5, detail
        )


def measure_quality(table, loaded, base, books, prompts):
    savings, voice_savings, costs = [], [], []
    for name, book in books.items():
        earlier, passage = book[:VOICE_LENGTH], book[VOICE_LENGTH : VOICE_LENGTH + PASSAGE_LENGTH]
        start = time.perf_counter()
        loaded.put_model(loaded.registry.get_model(base).with_voice("voice", earlier))
        table.check_maximum(f"{name}: seconds to make a voice", time.perf_counter() - start, 3)
        plain, recalled = (
            loaded.score(passage, models=base, recall=strength) for strength in (0, 1)
        )
        voiced = loaded.score(passage, models="voice", recall=1)
        savings.append(100 * (1 - recalled.bits_per_byte / plain.bits_per_byte))
        voice_savings.append(100 * (1 - voiced.bits_per_byte / plain.bits_per_byte))
        before, after = (
            compute_name_bits(score, passage, find_names(book)) for score in (plain, recalled)
        )
        costs.append(after)
        bits = ", ".join(f"{score.bits_per_byte:.3f}" for score in (plain, recalled, voiced))
        table.record(
            f"{name}: bits for a name", after, f"{before:.1f} without; bits per byte {bits}"
        )
        selected_prompts = select_prompts(passage, prompts)
        report_generation(table, name, measure_generation(loaded, base, book, selected_prompts))
        report_generation(
            table,
            f"{name}, voice",
            measure_generation(loaded, "voice", book, selected_prompts, earlier),
            False,
        )
    if books:
        table.check_minimum("recall saves, %", statistics.mean(savings), 9)
        table.check_minimum("a voice with recall saves, %", statistics.mean(voice_savings), 13.5)
        table.check_maximum("bits for a name that has occurred", max(costs), 11)

    story = STORY.read_text("utf-8")
    plain, recalled = (loaded.score(story, models=base, recall=strength) for strength in (0, 1))
    table.record("story: recall saves, %", 100 * (1 - recalled.bits_per_byte / plain.bits_per_byte))
    table.check_maximum(
        "story: bits for a name", compute_name_bits(recalled, story, find_names(story)), 11
    )
    # The story lacks many common words, so the books' vocabulary is added.
    common = " ".join(books.values()).lower()
    report_generation(
        table,
        "story",
        measure_generation(loaded, base, f"{story} {common}", select_prompts(story, prompts)),
    )


def measure_speed(table, loaded, base, books, rounds):
    """Measure decoding only: each prompt is tokenized once, and then cached."""
    text, model = " ".join(books.values()), loaded.registry.get_model(base)
    voices = [[1, f"voice{i}"] for i in range(4)]
    for i, (_, name) in enumerate(voices):
        loaded.put_model(model.with_voice(name, text[i * VOICE_LENGTH :][:VOICE_LENGTH]))
    for tokens in (1000, 100_000):
        prompt = text[: int(3.7 * tokens)]
        for streams in (1, 16):

            def create_workload(prompt=prompt, streams=streams, **options):
                fields = {"prompt": prompt, "samples": streams, "n": 1000 if streams > 1 else 3000}
                task = loaded.create_task(
                    "generate", {"models": [[1, base]], "seed": 1, **fields, **options}
                )
                return lambda: next(loaded.run_task(task, streaming=False)).reply.generated

            results = measure_rates(
                {
                    "plain": create_workload(),
                    "recall": create_workload(recall=1),
                    "voices": create_workload(models=voices),
                },
                rounds,
            )
            label, plain = f"{streams} after {tokens:,} tokens, × plain", results["plain"]
            table.check_minimum(
                f"recall, {label}", results["recall"] / plain, 0.8, f"{plain:,.0f} plain"
            )
            table.check_minimum(f"four voices, {label}", results["voices"] / plain, 0.7)


@click.command(help=__doc__)
@click.argument("books", nargs=-1, type=click.Path(exists=True, path_type=Path), required=True)
@click.option("--model", default="general", show_default=True)
@click.option("--only", type=click.Choice(["quality", "speed"]))
@click.option("--prompts", default=20, show_default=True, help="For each text; 5 samples of each.")
@click.option("--rounds", default=5, show_default=True)
def main(books, model, only, prompts, rounds):
    table, texts = Table(), {path.name.split(".")[0]: read_paths([path]) for path in books}
    with playground.load(model) as loaded:
        base = loaded.registry.default_model.name
        if only != "speed":
            measure_quality(table, loaded, base, texts, prompts)
        if only != "quality":
            measure_speed(table, loaded, base, texts, rounds)
    table.exit_with_status()


if __name__ == "__main__":
    main()
