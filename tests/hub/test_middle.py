"""Fill-in-the-middle, with a tiny model trained to predict the letter between two others."""

import random
import string

import pytest
import tokenizers
import torch
import transformers

import playground
from playground.protocol.errors import BadRequest
from playground.protocol.options import InfillOptions
from playground.tasks.infill import Infill

MARKERS = ["<|endoftext|>", "<fim_prefix>", "<fim_suffix>", "<fim_middle>"]
LETTERS = string.ascii_lowercase[:7]


def get_middle_letter(before, after):
    """Return the letter midway between `before` and `after`, which depends on both arguments."""
    return LETTERS[(LETTERS.index(before) + LETTERS.index(after)) // 2]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    pieces = {piece: number for number, piece in enumerate([*MARKERS, *LETTERS])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(pieces, []))
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(MARKERS)
    torch.manual_seed(0)
    generator, no_dropout = random.Random(0), {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    config = transformers.GPT2Config(
        vocab_size=len(pieces),
        n_positions=32,
        n_embd=48,
        n_layer=2,
        n_head=4,
        eos_token_id=0,
        bos_token_id=0,
        **no_dropout,
    )
    model = transformers.GPT2LMHeadModel(config)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(400):
        rows = []
        for before, after in (generator.choices(LETTERS, k=2) for _ in range(64)):
            a, b, between = (
                pieces[letter] for letter in (before, after, get_middle_letter(before, after))
            )
            rows.append([*generator.choice([[1, a, 2, b, 3], [1, 2, b, 3, a]]), between, 0])
        ids = torch.tensor(rows)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(ids).logits[:, 4:6].mT, ids[:, 5:]).backward()
        optimizer.step()
    path = tmp_path_factory.mktemp("middle")
    model.save_pretrained(path)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=MARKERS[0]
    ).save_pretrained(path)
    return path


@pytest.mark.parametrize("mode", [None, "psm", "spm"])
def test_fim_conditions_on_prefix_and_suffix(load, directory, mode):
    for before, after in ("ag", "ac", "ge", "cg"):
        reply = load(directory).infill(before, after, mode, n=4, samples=3, seed=1)
        assert (reply.candidates[0].text, reply.truncated) == (
            get_middle_letter(before, after),
            False,
        )


def test_fim_prompt_is_truncated_to_window(load, directory):
    served = load(directory, import_options=playground.ImportOptions(max_length=16))
    reply = served.infill("ggggga", "caaaaa", n=11, seed=1)
    assert (reply.candidates[0].text, reply.truncated) == ("b", True)


@pytest.mark.parametrize("n", [0, 31, 100])
def test_large_n_preserves_prefix_and_suffix(load, directory, n):
    reply = load(directory).infill("c", "g", n=n, samples=1, temp=0)
    assert (reply.candidates[0].text, reply.truncated) == ("e", False)


def test_notes_and_prompt_window_preserve_fim_markers(load, directory):
    registry = load(directory).registry
    options = InfillOptions(prefix="a" * 20, suffix="b" * 20, n=1, notes="gg", prompt_window=16)
    ids = Infill(registry, options)._loop.context.ids
    prompt = "".join(registry.default_model.tokenizer.pieces[i] for i in ids)
    assert prompt == f"gg<fim_prefix>{'a' * 7}<fim_suffix>{'b' * 6}<fim_middle>"


def test_mode_is_rejected_without_fim_tokens(fast):
    with pytest.raises(BadRequest, match="mode"):
        fast.infill("a", "b", "spm")
