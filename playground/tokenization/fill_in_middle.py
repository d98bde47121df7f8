"""Prompts for models that were trained to fill in the middle."""

from playground.tokenization.tokenizer import Tokenizer

# The prefix, suffix and middle markers, followed by any that terminate the middle.
_MARKER_SETS = (
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<fim_pad>", "<file_sep>"),
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>", "<|file_separator|>"),
    ("▁<PRE>", "▁<SUF>", "▁<MID>", "▁<EOT>"),
)


def get_fim_marker_ids(tokenizer: Tokenizer) -> list[int]:
    """Return the ids of the fill-in-the-middle markers, or none if `tokenizer` lacks them."""
    for markers in _MARKER_SETS:
        if None not in (ids := [tokenizer.get_piece_id(piece) for piece in markers])[:3]:
            return [token_id for token_id in ids if token_id is not None]
    return []


def build_fim_prompt(
    tokenizer: Tokenizer, prefix: str, suffix: str, mode: str, max_length: int
) -> tuple[list[int], bool]:
    """Return the ids that follow BOS, and whether they were truncated to `max_length`."""
    start = tokenizer.encode("")
    prefix_id, suffix_id, middle_id, *_ = get_fim_marker_ids(tokenizer)
    prefix_ids, suffix_ids = (tokenizer.encode(text)[len(start) :] for text in (prefix, suffix))
    max_length = max(max_length - len(start) - 3, 0)
    is_truncated = len(prefix_ids) + len(suffix_ids) > max_length
    suffix_ids = suffix_ids[: max(max_length // 2, max_length - len(prefix_ids))]
    prefix_ids = prefix_ids[max(len(prefix_ids) + len(suffix_ids) - max_length, 0) :]
    if mode == "psm":
        return [prefix_id, *prefix_ids, suffix_id, *suffix_ids, middle_id], is_truncated
    return [prefix_id, suffix_id, *suffix_ids, middle_id, *prefix_ids], is_truncated
