"""Maps the tokens of one vocabulary to those of another."""

import functools
import re
from collections.abc import Iterable

import numpy as np

from playground.tokenization.tokenizer import Tokenizer

_ANCHORS = "a.0"  # Candidate prefixes. Encoding uses the first that does not merge with the text.


class TokenMap:
    """Maps each token by its text alone, so appending a token never changes earlier target ids."""

    def __init__(self, source: Tokenizer, target: Tokenizer) -> None:
        self._source, self._target = source, target
        self.is_identity = source.vocabulary_hash == target.vocabulary_hash
        self._converted: dict[int, list[int]] = {}
        # For each source token, the longest target token that is its prefix, or else -1.
        self.first_ids = np.arange(len(source.pieces))
        if not self.is_identity:
            self.first_ids[:] = self._list_first_ids()

    def convert_ids(self, ids: Iterable[int]) -> list[int]:
        """Return the target ids for `ids`. Partial characters and control tokens map to none."""
        if self.is_identity:
            return list(ids)
        return [target_id for token_id in ids for target_id in self._convert_id(token_id)]

    def encode_text(self, text: str) -> list[int]:
        """Return the target ids of `text` inside a longer text."""
        # Inside a longer text, most tokenizers encode each line break as a separate token.
        return [i for part in re.split("(\n)", text) if part for i in self._encode_part(part)]

    def _convert_id(self, token_id: int) -> list[int]:
        if token_id not in self._converted:
            self._converted[token_id] = self.encode_text(self._source.spellings.texts[token_id])
        return self._converted[token_id]

    def _encode_part(self, text: str) -> list[int]:
        for anchor in _ANCHORS:
            anchor_ids, ids = self._target.encode(anchor), self._target.encode(anchor + text)
            if ids[: len(anchor_ids)] == anchor_ids:
                return ids[len(anchor_ids) :]
        return self._target.encode(text)[len(self._target.start_ids) :]

    def _list_first_ids(self) -> list[int]:
        target, first_ids = self._target, []
        ids_by_text = {text: i for i, text in enumerate(target.spellings.texts) if text}
        for token_id in target.suppressed_ids:
            ids_by_text.pop(target.spellings.texts[token_id], None)
        is_lower_case = bool(target.spellings.markers)  # `target` encodes case with markers.
        for text in self._source.spellings.texts:
            prefix = text.lower() if is_lower_case else text
            while prefix and prefix not in ids_by_text:
                prefix = prefix[:-1]
            first_ids.append(ids_by_text.get(prefix, -1))
        return first_ids


get_token_map = functools.lru_cache(32)(TokenMap)
