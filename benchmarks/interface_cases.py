"""The requests that `benchmarks.interfaces` times: one for each command and major option."""

import itertools
import random
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

BASE = "SmolLM2-135M-Instruct"
VOICES = ("austen", "holmes", "shakespeare", "general")
_STORY_WORDS = Path(__file__).with_name("story.txt").read_text(encoding="utf-8").split()
_DIRECTION = "The lights go out."


class Case(NamedTuple):
    name: str
    command: str  # A command of the SDK, or "session", "voice" or "chat".
    unit: str
    small_size: int
    large_size: int
    build_fields: Callable[[int], dict]
    on_openai: bool = False  # Whether /v1/completions has the same options.


def create_text(word_count):
    """Return a passage that starts with its size, so that two sizes share no cached prefix."""
    words = itertools.islice(itertools.cycle(_STORY_WORDS), word_count)
    return f"{word_count}. {' '.join(words)}"


def _create_words(count):
    rng = random.Random(count)
    return ["".join(rng.choices("aeioubdklmnrst", k=7)) for _ in range(count)]


def _create_schema(property_count):
    value = {"type": "string", "pattern": "^[a-z]{8}$"}
    names = _create_words(property_count)
    return {"type": "object", "properties": dict.fromkeys(names, value), "required": names}


def _create_tools(count):
    functions = ({"name": name, "parameters": _create_schema(2)} for name in _create_words(count))
    return [{"type": "function", "function": function} for function in functions]


def _create_messages(turn_count):
    roles = itertools.cycle(("user", "assistant"))
    texts = [f"{turn_count}. {create_text(5)}"] * (turn_count * 2 + 1)
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def _generate(**fields):
    return {"prompt": "It was", "n": 32, "seed": 1} | fields


def _generate_on_base(word_count, **fields):
    return _generate(prompt=create_text(word_count), base=BASE, n=8) | fields


def _chat(**fields):
    return {"model": BASE, "messages": _create_messages(0), "max_tokens": 8, "seed": 1} | fields


def _fill(slot_count):
    template = " and ".join(f"${{slot{index}}}" for index in range(slot_count))
    return {"template": f"It was {template}.", "n": 4, "seed": 1}


def _infill(word_count):
    return {"prefix": create_text(word_count), "suffix": " and went home.", "n": 8, "seed": 1}


def _rewrite(word_count):
    return {"text": create_text(word_count), "base": BASE, "samples": 1, "seed": 1}


def _select_voices(count):
    return [[1, voice] for voice in VOICES[:count]]


# fmt: off
CASES = [
    Case("prompt", "generate", "words", 10, 20_000,
         lambda size: _generate(prompt=create_text(size)), True),
    Case("n", "generate", "tokens", 8, 2000, lambda size: _generate(n=size), True),
    Case("samples", "generate", "samples", 2, 64, lambda size: _generate(samples=size), True),
    Case("alternatives", "generate", "tokens", 8, 1000,
         lambda size: _generate(n=size, alternatives=10), True),
    Case("ban", "generate", "words", 2, 120,
         lambda size: _generate(ban=_create_words(size)), True),
    Case("bias", "generate", "words", 2, 120,
         lambda size: _generate(bias=dict.fromkeys(_create_words(size), 1))),
    Case("stop", "generate", "strings", 1, 64,
         lambda size: _generate(stop=_create_words(size)), True),
    Case("regex", "generate", "tokens", 8, 1000,
         lambda size: _generate(regex=f"([a-z]+ ){{{size}}}", n=size), True),
    Case("json_schema", "generate", "properties", 2, 600,
         lambda size: _generate(json_schema=_create_schema(size)), True),
    Case("recall", "generate", "words", 10, 20_000,
         lambda size: _generate(prompt=create_text(size + 1), recall=1), True),
    Case("notes", "generate", "words", 10, 3000,
         lambda size: _generate(notes=create_text(size), recall=1)),
    Case("blend of 3", "generate", "tokens", 8, 400,
         lambda size: _generate(models=_select_voices(3), n=size), True),
    Case("blend by bytes", "generate", "tokens", 4, 32,
         lambda size: _generate(models=[[1, "austen"], [1, BASE]], n=size), True),
    Case("suffix", "generate", "words", 5, 4000, lambda size: _generate(suffix=create_text(size))),
    Case("rank", "generate", "samples", 2, 64, lambda size: _generate(samples=size, rank=True)),
    Case("base", "generate", "words", 10, 400,
         lambda size: _generate_on_base(size, models=_select_voices(1)), True),
    Case("direction", "generate", "words", 10, 400,
         lambda size: _generate_on_base(size + 1, direction=_DIRECTION), True),
    Case("score", "score", "words", 10, 2000, lambda size: {"text": create_text(size)}),
    Case("score with alternatives", "score", "words", 10, 1000,
         lambda size: {"text": create_text(size), "alternatives": 10}),
    Case("fit", "fit", "words", 10, 1000,
         lambda size: {"text": create_text(size), "models": VOICES[:2]}),
    Case("fill", "fill", "slots", 2, 128, _fill),
    Case("fill with choices", "fill", "choices", 2, 200,
         lambda size: _fill(1) | {"slots": {"slot0": _create_words(size)}}),
    Case("infill", "infill", "words", 10, 4000, _infill),
    Case("rewrite", "rewrite", "words", 2, 24, _rewrite),
    Case("prefill", "prefill", "words", 10, 8000, lambda size: {"prompt": create_text(size + 2)}),
    Case("qa", "qa", "words", 10, 8000,
         lambda size: {"input": [{"question": "Who came?", "context": create_text(size)}]}),
    Case("tokenize", "tokenize", "words", 10, 100_000, lambda size: {"text": create_text(size)}),
    Case("detokenize", "detokenize", "ids", 10, 100_000,
         lambda size: {"ids": [300 + index % 5000 for index in range(size)]}),
    Case("sentences", "sentences", "texts", 1, 32,
         lambda size: {"texts": [create_text(300)] * size}),
    Case("session", "session", "words", 10, 8000, lambda size: {"prompt": create_text(size + 3)}),
    Case("instant voice", "voice", "words", 500, 100_000, lambda size: {"text": create_text(size)}),
    Case("chat", "chat", "turns", 1, 24, lambda size: _chat(messages=_create_messages(size))),
    Case("tools", "chat", "tools", 1, 8,
         lambda size: _chat(tools=_create_tools(size), tool_choice="required")),
]
# fmt: on
