"""Compares the default precision with float32, at one token per forward pass."""

import numpy as np

from playground.backends.cpu.mixed_precision import Errors
from playground.protocol.options import Compute
from playground.sdk.local import Playground

TOKEN_COUNT, BLOCK_SIZE = 5000, 1000


def _iter_logprob_blocks(served, ids):
    """Yield the logprobs after each of `ids`, in blocks of `BLOCK_SIZE` rows."""
    model = served.registry.default_model
    cache, rows = model.network.create_cache(), []
    for token_id in ids[:-1, None, None]:
        model.network.forward(served.engine.runner.pool, [cache], token_id, with_logits=True)
        logits = model.network.logits[0, : len(model.tokenizer.pieces)].astype(np.float64)
        rows.append(
            (logits - np.log(np.exp(logits - logits.max()).sum()) - logits.max()).astype("f4")
        )
        if len(rows) == BLOCK_SIZE:
            yield np.array(rows)
            rows = []


def measure_accuracy(table, directory, text):
    """Extend a short `text` with the float32 model's output, and compare logprobs on it."""
    with Playground([directory], Compute("float32")) as exact, Playground([directory]) as quantized:
        while len(directory.tokenizer.encode(text)) <= TOKEN_COUNT:
            options = {"n": TOKEN_COUNT, "temp": 1, "repetition_penalty": 0, "seed": len(text)}
            text += " " + exact.generate(**options).text
        ids = np.array(directory.tokenizer.encode(text)[: TOKEN_COUNT + 1], np.int32)
        targets = ids[1:].reshape(-1, BLOCK_SIZE)
        blocks, loss_change = [], 0
        for expected, actual, target_ids in zip(
            _iter_logprob_blocks(exact, ids),
            _iter_logprob_blocks(quantized, ids),
            targets,
            strict=True,
        ):
            blocks.append(Errors.from_logprobs(expected, actual, target_ids))
            loss_change += (expected - actual)[
                np.arange(BLOCK_SIZE), target_ids
            ].sum() / TOKEN_COUNT
    mean, name = Errors(*np.mean(blocks, axis=0)), directory.name
    table.check_maximum(f"{name}: KL divergence, nats a token", mean.divergence, 0.002)
    table.check_maximum(f"{name}: change of perplexity, %", abs(np.expm1(loss_change)) * 100, 0.5)
    table.check_maximum(f"{name}: mean error of the text's log-probabilities", mean.target, 0.03)
    table.check_maximum(f"{name}: mean error of the 20 likeliest", mean.top_20, 0.05)
    detail = "by thousands: " + " ".join(f"{block.divergence:.5f}" for block in blocks)
    table.check_maximum(
        f"{name}: KL divergence of tokens 4,001-5,000", blocks[-1].divergence, 0.002, detail
    )
