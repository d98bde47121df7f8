"""Checkpoints that fastai saved, and fastai's reference logprobs for them."""

import json
from pathlib import Path

from playground.models.formats.source import ImportOptions
from playground.models.sources import find_models

DIRECTORY = Path(__file__).parent / "reference"
CHECKPOINTS = {
    "lstm_austen": DIRECTORY / "fastai1/models/lstm_austen.pth",
    "lstm_holmes": DIRECTORY / "fastai1/models/lstm_holmes.pth",
    "txl_holmes": DIRECTORY / "fastai1/models/txl_holmes.pth",
    "lstm": DIRECTORY / "fastai2/models/lstm.pth",
}
_EXPECTED = [json.loads((DIRECTORY / f"fastai{n}/expected.json").read_bytes()) for n in (1, 2)]
SCORES = {name: rows for expected in _EXPECTED for name, rows in expected["scores"].items()}
BLENDS = _EXPECTED[0]["blends"]
LONG_TEXT = SCORES["txl_holmes"][-1]["text"]
BOTH = [[1, "lstm_austen"], [2, "txl_holmes"]]

# The most common checkpoint types. Each has expected.json in its project's directory.
COMMON = {
    "fastai1-words-models-lm": DIRECTORY / "fastai1-words/models/lm.pth",
    "fastai1-qrnn-models-lm": DIRECTORY / "fastai1-qrnn/models/lm.pth",
    "export": DIRECTORY / "fastai2-words/export.pkl",
}
COMMON_SCORES = {
    name: json.loads(
        (DIRECTORY / path.relative_to(DIRECTORY).parts[0] / "expected.json").read_bytes()
    )
    for name, path in COMMON.items()
}


def find_checkpoints():
    return find_models(list(map(str, CHECKPOINTS.values())), ImportOptions())
