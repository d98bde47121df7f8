"""Measures whether each voice keeps its style after other prose, and still uses that prose.

Each voice continues prompts from the PROSE files and from this directory's present_day.txt. A
classifier trained on the voices' books and on PROSE then labels each continuation's style.
"""

import math
import re
import statistics
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click

import playground
from benchmarks.style_classifier import WORD, StyleClassifier
from benchmarks.table import Table
from playground.text_files.reader import read_paths

PRESENT_DAY = Path(__file__).with_name("present_day.txt")
TOKEN_COUNT = 80
PROMPT_LENGTH, SEQUEL_LENGTH = 1500, 320  # Characters. The sequel is what really follows a prompt.
SCENE_LENGTH = 750  # The last characters of a prompt.
WEIGHTS = (0, 0.25, 0.5, 0.75, 1)
FILES = click.Path(exists=True, path_type=Path)


def select_excerpts(text, count):
    """Return `count` evenly spaced prompts that end at a sentence, each with its sequel."""
    ends = [match.end() for match in re.finditer(r'[a-z][.?!]["”]?(?=\s+["“]?[A-Z])', text)]
    ends = [end for end in ends if PROMPT_LENGTH <= end <= len(text) - SEQUEL_LENGTH]
    selected_ends = [ends[index * len(ends) // count] for index in range(count)]
    return [
        (text[end - PROMPT_LENGTH : end].split(" ", 1)[1], text[end : end + SEQUEL_LENGTH])
        for end in selected_ends
    ]


def generate_continuations(loaded, prompts, samples, **options):
    """Return (prompt, continuation) pairs, generated with the default options."""

    def continue_prompt(seed, prompt):
        reply = loaded.generate(prompt, n=TOKEN_COUNT, samples=samples, seed=seed, **options)
        return [(prompt, text) for text in reply.predictions or [reply.text]]

    with ThreadPoolExecutor(8) as pool:  # Concurrent requests run as one batch.
        return [
            pair
            for pairs in pool.map(continue_prompt, range(len(prompts)), prompts)
            for pair in pairs
        ]


def compute_bits_saved(loaded, model, pairs):
    """Return the mean bits that a sequel's true prompt saves over an unrelated prompt."""

    def compute_bits(prompt, sequel):
        tokens = loaded.score(prompt + sequel, models=model).tokens
        return -sum(token.logprob for token in tokens if token.start >= len(prompt)) / math.log(2)

    others = pairs[len(pairs) // 2 :] + pairs[: len(pairs) // 2]
    return statistics.mean(
        compute_bits(other, sequel) - compute_bits(prompt, sequel)
        for (prompt, sequel), (other, _) in zip(pairs, others, strict=True)
    )


def compute_name_reuse(classifier, continuations):
    """Return the percentage of `continuations` that contain a name from their prompt."""
    return 100 * statistics.mean(
        not classifier.find_names(prompt).isdisjoint(WORD.findall(text.lower()))
        for prompt, text in continuations
    )


def compute_word_reuse(classifier, continuations):
    """Return the percentage that reuse an uncommon word, not a name, from their prompt's end."""
    return 100 * statistics.mean(
        bool(
            classifier.find_uncommon_words(prompt[-SCENE_LENGTH:])
            & classifier.find_uncommon_words(text)
        )
        for prompt, text in continuations
    )


@click.command(help=__doc__)
@click.argument("prose", nargs=-1, required=True, type=FILES)
@click.option(
    "--voice",
    "voices",
    type=(str, FILES),
    multiple=True,
    required=True,
    metavar="MODEL BOOKS",
    help="A model, and the books whose style it should have. Repeatable.",
)
@click.option("--base", help="Also blend this model with each voice, at five weights.")
@click.option("--prompts", default=30, show_default=True, help="Prompts from each source.")
@click.option("--samples", default=4, show_default=True, help="Continuations of each prompt.")
@click.option(
    "--each",
    "min_percentage",
    default=70,
    show_default=True,
    help="The target for each voice, in %.",
)
@click.option("--mean", default=80, show_default=True, help="The target for their mean, in %.")
@click.option("--recall", default=0.0, show_default=True, help="The recall to write with.")
@click.option("--show", default=0, help="Print this many continuations by each voice.")
def main(prose, voices, base, prompts, samples, min_percentage, mean, recall, show):
    table, other_prose = Table(), read_paths(prose)
    books = {source: read_paths([path]) for source, path in voices}
    classifier = StyleClassifier(books | {"": other_prose})
    sources = {"PROSE": other_prose, "present-day": read_paths([PRESENT_DAY])}
    pairs = {label: select_excerpts(text, prompts) for label, text in sources.items()}
    starts = {label: [prompt for prompt, _ in excerpts] for label, excerpts in pairs.items()}
    percentages = {label: [] for label in sources}

    for source in books:
        with playground.load(source, *filter(None, [base])) as loaded:
            name = loaded.models()[0].name
            held_out_texts = [chunk[:SEQUEL_LENGTH] for chunk in classifier.held_out[source]]
            table.record(
                f"{name}: its real books are recognised, %",
                classifier.compute_percentage(held_out_texts, source),
            )
            for label in sources:
                continuations = generate_continuations(
                    loaded, starts[label], samples, models=name, recall=recall
                )
                percentage = classifier.compute_percentage(
                    [text for _, text in continuations], source
                )
                percentages[label].append(percentage)
                name_reuse = compute_name_reuse(classifier, continuations)
                naming = f"{name_reuse:.0f}% name someone from the prompt"
                table.check_minimum(
                    f"{name}: heard after {label}, %", percentage, min_percentage, naming
                )
                real = f"{compute_word_reuse(classifier, pairs[label]):.0f}% of the real sequels"
                in_scene = compute_word_reuse(classifier, continuations)
                table.record(f"{name}: keeps to the scene of {label}, %", in_scene, real)
                for prompt, text in (
                    continuations[:: len(continuations) // show][:show] if show else []
                ):
                    print(f"    …{prompt[-80:]!r}\n    {text!r}")
            saved = compute_bits_saved(loaded, name, pairs["PROSE"])
            table.record(f"{name}: bits that the prompt saves on its sequel", saved)
            for weight in WEIGHTS if base else []:
                blend = {name: weight, loaded.models()[1].name: 1 - weight}
                continuations = generate_continuations(
                    loaded, starts["PROSE"], samples, models=blend, recall=recall
                )
                percentage = classifier.compute_percentage(
                    [text for _, text in continuations], source
                )
                table.record(f"{name}: heard at a weight of {weight:.0%}, %", percentage)

    for label, values in percentages.items():
        table.check_minimum(f"All voices: heard after {label}, %", statistics.mean(values), mean)
    table.exit_with_status()


if __name__ == "__main__":
    main()
