"""Measures directing and rewriting: a blind sheet for a reader to grade, and the speeds.

`write` fills DIRECTORY with sheet.md, an empty grades.csv and key.json. Give a reader who has not
seen the key the first two, and then run `score`. Run `speed` on an idle machine.
"""

import csv
import json
import random
import statistics
import time
import tomllib
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click

import playground
from benchmarks.table import Table, measure_seconds

SCENES = tomllib.loads(Path(__file__).with_name("sense_scenes.toml").read_text("utf-8"))["scene"]
STORY = Path(__file__).with_name("story.txt").read_text("utf-8")
STYLES = {
    None: "the story's own",
    "austen": "Jane Austen's",
    "holmes": "that of the Sherlock Holmes stories",
    "fairytale": "that of old fairy tales",
    "scripture": "the King James Bible's",
    "shakespeare": "Shakespeare's",
}
SAMPLING = {"temp": 0.5, "min_p": 0.05, "repetition_penalty": 0.3, "heal": True}
QUESTIONS = ("usable", "keep", "follows", "style")
TARGETS = {  # Minimum percentages, by condition and question.
    "direction": {"usable": 85, "keep": 30, "follows": 85, "style": 65},
    "direction and voice": {"usable": 70, "follows": 75, "style": 85},
    "neither": {"usable": 60, "style": 80},
    "rewrite": {"usable": 85, "style": 80},
}
INSTRUCTIONS = """# Sheet

Grade each item as a strict fiction editor would. Put 1 or 0 in each column of its row in
grades.csv. An item's text is between ⟦ and ⟧, and it may stop before the event or scene is over.
Each item names the style that the writer asked for. Do not count that style itself as a fault.

A continuation goes straight after its scene.

- usable: you would keep it, or its first sentences, with light edits. It makes sense in the scene.
- keep: you would keep all of it as it is.
- follows: the scene's event happens in it, or clearly begins to.
- style: it is in the style that the item names. For the story's own style, stock phrases fail.

A rewrite replaces the original words in its scene.

- usable: it keeps their meaning, and fits the grammar on both sides. An empty one fails.
- keep: you would keep it as it is.
- follows: it does as the item's note says. With no note, its wording differs from the original.
- style: as above.
"""

base_option = click.option("--base", default="hf:HuggingFaceTB/SmolLM3-3B", show_default=True)
small_option = click.option("--small", is_flag=True, help="Use the small voices, not the adapters.")
directory_argument = click.argument("directory", type=click.Path(file_okay=False, path_type=Path))


@click.group(help=__doc__)
def main():
    pass


def write_item(loaded, scene, condition, name_suffix, seed):
    """Return the key's entry for one condition of `scene`, with the text that the model wrote."""
    options, rewrite = {"base": loaded.models()[0].name, "seed": seed}, scene["rewrite"]
    voice = {"direction and voice": scene["voice"], "rewrite": rewrite.get("voice")}.get(condition)
    options["models"] = [(1, voice + name_suffix)] if voice else []
    if condition == "rewrite":
        prefix, suffix = scene["text"].split(rewrite["text"])
        options |= {"direction": rewrite.get("direction"), "samples": 3}
        candidates = loaded.rewrite(rewrite["text"], prefix, suffix, **options).candidates
        text = candidates[0].text if candidates else ""
    else:
        options |= SAMPLING | {"direction": None if condition == "neither" else scene["direction"]}
        text = loaded.generate(scene["text"], n=40, finish_sentence=True, **options).text
    return {"condition": condition, "voice": voice, "text": text}


def format_item(item_id, item, scene):
    heading, rewrite = "a continuation", scene["rewrite"]
    if item["condition"] == "rewrite":
        heading = f"a rewrite of “{rewrite['text']}”. Note: {rewrite.get('direction', 'none')}"
    return f"### Item {item_id}: {heading}. Style: {STYLES[item['voice']]}\n\n⟦{item['text']}⟧\n"


@main.command("write")
@directory_argument
@base_option
@small_option
@click.option("--seed", default=1)
def write_sheet(directory, base, small, seed):
    name_suffix = "" if small else "-135m"
    voices = [voice + name_suffix for voice in STYLES if voice]
    with playground.load(base, *voices) as loaded, ThreadPoolExecutor(5) as pool:
        futures = {
            (index, condition): pool.submit(
                write_item, loaded, scene, condition, name_suffix, seed + index
            )
            for condition in TARGETS
            for index, scene in enumerate(SCENES)
        }
        items = {key: future.result() for key, future in futures.items()}
    rng, sheet, key = random.Random(seed), [INSTRUCTIONS], {}
    for index, scene in enumerate(SCENES):
        sheet.append(f"## Scene {index + 1}\n\n⟦{scene['text']}⟧\n\nEvent: {scene['direction']}\n")
        for condition in rng.sample(list(TARGETS), len(TARGETS)):
            item = key[item_id := len(key) + 1] = items[index, condition]
            sheet.append(format_item(item_id, item, scene))
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "sheet.md").write_text("\n".join(sheet), "utf-8")
    (directory / "key.json").write_text(json.dumps(key, indent=1), "utf-8")
    rows = [",".join(["item", *QUESTIONS]), *(f"{item_id},,,," for item_id in key)]
    (directory / "grades.csv").write_text("\n".join(rows) + "\n", "utf-8")


@main.command("score")
@directory_argument
def score_sheet(directory):
    key = json.loads((directory / "key.json").read_text("utf-8"))
    lines = (directory / "grades.csv").read_text("utf-8-sig").splitlines()
    rows, grades = {row["item"]: row for row in csv.DictReader(lines)}, defaultdict(list)
    for item_id, item in key.items():
        for question in QUESTIONS:
            if (grade := rows.get(item_id, {}).get(question)) not in ("0", "1"):
                raise click.ClickException(f"Item {item_id} needs 0 or 1 for {question}.")
            grades[item["condition"], question].append(int(grade))
    table = Table()
    for (condition, question), values in sorted(grades.items()):
        label, detail = f"{condition}: {question}, %", f"{sum(values)} of {len(values)}"
        if target := TARGETS[condition].get(question):
            table.check_minimum(label, 100 * sum(values) / len(values), target, detail)
        else:
            table.record(label, 100 * sum(values) / len(values), detail)
    table.exit_with_status()


def measure_decode_rate(loaded, prompt, **options):
    """Return the tokens a second after the first, over the steps in which any direction applied."""
    end_bias = dict.fromkeys(list_end_pieces(loaded), -100)
    tokens = loaded.stream(prompt, n=24, seed=1, bias=end_bias, **SAMPLING, **options)
    times = [time.perf_counter() for token in tokens if token.direction != 0]
    return (len(times) - 1) / (times[-1] - times[0])


def list_end_pieces(loaded):
    tokenizer = loaded.registry.default_model.tokenizer
    return [tokenizer.pieces[token_id] for token_id in tokenizer.end_ids]


def measure_first_word(loaded, prompt, **options):
    """Return the seconds until a stream's second token, which shows that a word has ended."""
    return measure_seconds(lambda: list(loaded.stream(prompt, n=2, **SAMPLING, **options)))


@main.command("speed")
@base_option
@small_option
@click.option("--rounds", default=3)
def measure_speeds(base, small, rounds):
    voice, table = "austen" if small else "austen-135m", Table()
    chapter = " ".join(STORY.split(" ")[:1000]).rpartition(". ")[0] + "."
    with playground.load(base, voice) as loaded:
        name, rates, delays = loaded.models()[0].name, defaultdict(list), defaultdict(list)
        contenders = {
            "alone": {"models": name},
            "as a base": {"base": name},
            "a direction": {"base": name, "direction": SCENES[0]["direction"]},
            "a voice": {"base": name, "models": voice},
        }
        for _ in range(rounds):
            for label, options in contenders.items():
                rates[label].append(measure_decode_rate(loaded, chapter, **options))
        for scene in SCENES[1 : 1 + rounds]:
            chapter += " " + scene["text"].partition(". ")[0] + "."
            options = contenders["a voice"]
            pause = measure_seconds(lambda: loaded.prefill(chapter, heal=True, **options))  # noqa: B023 (it is called at once)
            delays["pause"].append(pause)
            delays["none"].append(measure_first_word(loaded, chapter, **options))
            options = options | {"direction": scene["direction"]}
            delays["new"].append(measure_first_word(loaded, chapter, **options))
    rate = {label: statistics.median(values) for label, values in rates.items()}
    delay = {label: statistics.median(values) for label, values in delays.items()}
    table.record("tokens a second of the model alone, with no chat rows", rate["alone"])
    table.record("share of that rate as a base", rate["as a base"] / rate["alone"])
    for label, target in (("a direction", 0.6), ("a voice", 0.85)):
        detail = f"{rate[label] / rate['alone']:.2f} of the model alone"
        share = rate[label] / rate["as a base"]
        table.check_minimum(f"share of the base's rate with {label}", share, target, detail)
    table.record("seconds to read ahead after a typed sentence", delay["pause"])
    table.check_maximum("seconds to the first word", delay["none"], 1)
    table.check_maximum("seconds to the first word, with a new direction", delay["new"], 2)
    table.exit_with_status()


if __name__ == "__main__":
    main()
