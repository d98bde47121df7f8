"""Upper bounds on the memory usage of tasks, which a server reserves against its limits.

tests/tasks/test_memory.py compares these estimates with measured peaks.
"""

import msgspec

from playground.backends.runner import MAX_STEPS
from playground.engine.ensemble import Ensemble
from playground.engine.tokenized_text import TokenizedText
from playground.protocol.options import Request
from playground.tasks.generation_loop import Settings

BYTES_PER_TOKEN = 160  # A token's id and text, as Python objects in lists and as JSON.
_BYTES_PER_CHARACTER = 24  # Covers all copies of a text, at up to 4 bytes per character.
_BYTES_PER_JSON_BYTE = 8  # The memory of parsed options, per byte of their JSON.
_BYTES_PER_TASK = 128 << 10  # Covers stack frames, kernel tables and other small objects.
# Bytes per `Token` record including its JSON copies, and per entry of `Token.members`.
_BYTES_PER_RECORD, _BYTES_PER_MEMBER = 800, 150
_JSON_COPIES = 3
# The ratio of peak memory while building a `WordTrie` to its packed `nbytes`.
_TRIE_BUILD_FACTOR = 30
_BYTES_PER_BANNED_CHARACTER = 500
# llguidance's native heap usage: per grammar, and per character of its source.
_BYTES_PER_GRAMMAR, _BYTES_PER_GRAMMAR_CHARACTER = 256 << 10, 200


def estimate_request_bytes(options: Request) -> int:
    return _BYTES_PER_TASK + _BYTES_PER_JSON_BYTE * len(msgspec.json.encode(options))


def estimate_text_bytes(character_count: int, token_count: int) -> int:
    return character_count * _BYTES_PER_CHARACTER + token_count * BYTES_PER_TOKEN


def estimate_sequence_bytes(
    ensemble: Ensemble,
    context: TokenizedText,
    sequence_count: int = 1,
    new_token_count: int = 0,
    new_text: str = "",
) -> int:
    """Estimate the bytes of sequences of `context`, `new_text` and `new_token_count` tokens."""
    token_count = len(context.ids) + len(new_text.encode()) // 3
    id_bytes = 8 * sequence_count * len(ensemble.models) * (token_count + new_token_count)
    text_bytes = estimate_text_bytes(len(context.text) + len(new_text), token_count)
    cache_bytes = ensemble.estimate_memory(token_count, sequence_count, new_token_count)
    return cache_bytes + id_bytes + text_bytes


def estimate_logprob_bytes(ensemble: Ensemble, position_count: int) -> int:
    """Estimate the bytes of the logprob tables for `position_count` positions."""
    row_count, column_count = ensemble.blend.table_shape
    return 8 * position_count * row_count * column_count


def estimate_record_bytes(ensemble: Ensemble, token_count: int) -> int:
    """Estimate the bytes of `token_count` `Token` records, with their alternatives and members."""
    members = ensemble.models if ensemble.blend.alternative_count else []
    member_bytes = sum(_BYTES_PER_MEMBER + _JSON_COPIES * len(m.name.encode()) for m in members)
    return token_count * (1 + ensemble.blend.alternative_count) * (_BYTES_PER_RECORD + member_bytes)


def estimate_sampling_bytes(settings: Settings, sample_count: int, max_tokens: int) -> int:
    """Estimate the bytes of `sample_count` sampling states, with one decode slice's records."""
    ensemble = settings.ensemble
    # Each sample has masked copies of the bias, and token counts. Steering allocates a second set
    # of logprob tables.
    size = 3 * settings.sampler.bias.nbytes + 2 * estimate_logprob_bytes(ensemble, MAX_STEPS)
    size += _estimate_grammar_bytes(settings)
    size += estimate_record_bytes(ensemble, min(max_tokens, MAX_STEPS))
    trie = settings.sampler.words
    return sample_count * size + (_TRIE_BUILD_FACTOR * trie.nbytes if trie else 0)


def get_table_allocations(settings: Settings) -> dict[object, int]:
    """Return the size in bytes of each table in `settings`. Shared tables have equal keys."""
    tables = [value for value in vars(settings.sampler).values() if hasattr(value, "nbytes")]
    banned = tuple(settings.options.banned)
    return {id(table): table.nbytes for table in tables} | {
        id(settings.ensemble): 16 << 10,
        id(settings.grammar): _estimate_grammar_bytes(settings),
        banned: _BYTES_PER_BANNED_CHARACTER * sum(map(len, banned)),
    }


def estimate_generation_bytes(settings: Settings, sample_count: int, max_tokens: int) -> int:
    """Estimate the bytes of a `GenerationLoop`, excluding its sequences and output."""
    table_bytes = sum(get_table_allocations(settings).values())
    return table_bytes + estimate_sampling_bytes(settings, sample_count, max_tokens)


def _estimate_grammar_bytes(settings: Settings) -> int:
    if not settings.grammar:
        return 0
    return _BYTES_PER_GRAMMAR + _BYTES_PER_GRAMMAR_CHARACTER * len(settings.grammar.rule)
