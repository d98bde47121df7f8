"""Evaluates a module: its bits per byte, and a generated sample."""

import math
from collections.abc import Sequence

import torch
from torch.nn.functional import cross_entropy

from playground.tokenization.detokenizer import IncrementalDetokenizer
from playground.tokenization.tokenizer import Tokenizer
from playground.training.batches import encode_row, split_windows
from playground.training.examples import Example
from playground.training.lead_ins import load_lead_ins
from playground.training.modules import LanguageModule

_LEAD_IN_CHARACTERS = 400


def evaluate_module(
    module: LanguageModule,
    tokenizer: Tokenizer,
    passages: list[str],
    with_lead_ins: bool,
    examples: Sequence[Example] = (),
) -> tuple[float, str]:
    """Return bits per byte and a sample. `with_lead_ins` adds lead-ins to half of `passages`."""
    lead_in_count = len(passages) // 2 if with_lead_ins else 0
    lead_in_examples = [
        Example(lead_in.text[-_LEAD_IN_CHARACTERS:], "\n\n" + passage)
        for lead_in, passage in zip(load_lead_ins(), passages[:lead_in_count], strict=False)
    ]
    score = compute_bits_per_byte(
        module, tokenizer, passages[lead_in_count:], [*lead_in_examples, *examples]
    )
    return score, generate_sample(module, tokenizer) if math.isfinite(score) else ""


@torch.no_grad()
def compute_bits_per_byte(
    module: LanguageModule,
    tokenizer: Tokenizer,
    passages: list[str],
    examples: Sequence[Example] = (),
) -> float:
    """Score `passages`, as `playground score` does, and the completions of `examples`."""
    rows = [encode_row(tokenizer, example.prompt, example.completion) for example in examples]
    byte_count = sum(len(example.completion.encode()) for example in examples)
    for passage in passages:
        _, spans = tokenizer.encode_with_offsets(passage)
        rows.append(encode_row(tokenizer, "", passage))
        # The first token is not scored.
        byte_count += len(passage[spans[0][1] :].encode()) if spans else 0
    device = next(module.parameters()).device
    module.reset()
    nats = 0.0
    for inputs, targets in split_windows(rows, max(len(row.ids) for row in rows)):
        logits = module(inputs.to(device)).flatten(0, 1)
        nats += cross_entropy(logits, targets.to(device).flatten(), reduction="sum").item()
    return nats / math.log(2) / byte_count


@torch.no_grad()
def generate_sample(module: LanguageModule, tokenizer: Tokenizer, token_count: int = 30) -> str:
    """Sample from an empty prompt, at the server's default temperature."""
    prompt = tokenizer.encode_prompt("", heal=False)
    decoder, device = IncrementalDetokenizer(tokenizer, prompt), next(module.parameters()).device
    ids, text = torch.tensor([prompt.ids], device=device), ""
    module.reset()
    for _ in range(token_count):
        logits = module(ids)[:, -1, : len(tokenizer.pieces)]
        logits[:, list(tokenizer.suppressed_ids)] = -math.inf
        ids = torch.multinomial((logits / 0.7).softmax(-1), 1)
        text += decoder.push(int(ids))
    return text + decoder.flush()
