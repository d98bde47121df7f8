"""Training examples: prompts and their target completions."""

from collections.abc import Iterable
from pathlib import Path

import msgspec

from playground.protocol.errors import BadRequest
from playground.text_files.reader import read_json_columns
from playground.tokenization.normalization import normalize

_MAX_PROMPT_LENGTH, _MAX_COMPLETION_LENGTH = 2000, 1000  # In characters. Attention is quadratic.


class Example(msgspec.Struct, frozen=True, order=True):
    prompt: str  # Excluded from the loss.
    completion: str  # Starts with the whitespace that separates it from the prompt.


def read_examples(path: Path, encoding: str) -> tuple[Example, ...]:
    prompts, completions = read_json_columns(path, ["prompt", "completion"], encoding)
    examples = tuple(
        _truncate_example(normalize(prompt), normalize(completion))
        for prompt, completion in zip(prompts, completions, strict=True)
        if prompt.strip() and completion.strip()
    )
    if not examples:
        raise BadRequest(f"{path} has no line with both a prompt and a completion.")
    return examples


def _truncate_example(prompt: str, completion: str) -> Example:
    """Truncate both strings, and move the trailing whitespace of `prompt` to `completion`."""
    trimmed_prompt = prompt.rstrip()
    completion = prompt[len(trimmed_prompt) :] + completion.rstrip()
    return Example(trimmed_prompt[-_MAX_PROMPT_LENGTH:], completion[:_MAX_COMPLETION_LENGTH])


def group_by_prefix(examples: Iterable[Example], max_size: int) -> list[list[Example]]:
    """Group up to `max_size` examples whose prompts are successive prefixes, to share one row."""
    groups: list[list[Example]] = []
    for example in sorted(examples):
        has_capacity = groups and len(groups[-1]) < max_size
        if has_capacity and example.prompt.startswith(groups[-1][-1].prompt):
            groups[-1].append(example)
        else:
            groups.append([example])
    return groups
