"""The tokens that a chat template puts around the messages that a task fills in."""

import functools
from array import array

import numpy as np
from msgspec.structs import replace

from playground.protocol.errors import BadRequest
from playground.tokenization.chat import Message
from playground.tokenization.tokenizer import Tokenizer

SLOT = "\ufdd2"  # The content of a message that the caller of `ChatFrame` supplies.
_MAX_CHARACTERS = 20_000
# The date is fixed, since it would otherwise change a seed's text and invalidate cached prefixes.
_VARIABLES = {"enable_thinking": False, "fixed_time": 1_750_000_000}


class ChatFrame:
    """`segments` are the ids before, between and after the slots. The reply follows the last."""

    def __init__(self, tokenizer: Tokenizer, messages: tuple[Message, ...]) -> None:
        template, self.tokenizer = tokenizer.chat_template, tokenizer
        assert template
        parts = replace(template, variables=template.variables | _VARIABLES).render(
            messages, tokenizer.control_tokens, _MAX_CHARACTERS
        )
        groups: list[list[str]] = [[]]
        for before, *after in (part.split(SLOT) for part in parts):
            groups[-1].append(before)
            groups += ([text] for text in after)
        if len(groups) != 1 + sum(message.content == SLOT for message in messages):
            raise BadRequest("The model's chat template omits or repeats a message.")
        self.segments = [array("i", tokenizer.encode_chat(group)) for group in groups]
        self._control_ids = [tokenizer.get_piece_id(name) for name in tokenizer.control_tokens]

    def encode_text(self, text: str) -> array[int]:
        """Return the ids of part of a message. The name of a control token stays text."""
        return array("i", self.tokenizer.encode_chat([text]))

    def escape_ids(self, ids: array[int]) -> array[int]:
        """Convert the ids of a plain text to those of a message, which has no control token."""
        escaped, texts = ids[:], self.tokenizer.spellings.texts
        control_ids = [token_id for token_id in self._control_ids if token_id is not None]
        for index in np.flatnonzero(np.isin(ids, control_ids))[::-1]:
            escaped[index : index + 1] = self.encode_text(texts[ids[index]])
        return escaped


_get_chat_frame = functools.lru_cache(32)(ChatFrame)


def get_frame_with_examples(
    tokenizer: Tokenizer,
    examples: tuple[Message, ...],
    messages: tuple[Message, ...],
    window: int | None,
) -> ChatFrame:
    """Return the frame of `messages`, after `examples` if those fit a quarter of `window`."""
    frame = _get_chat_frame(tokenizer, examples + messages)
    fits = not window or 4 * len(frame.segments[0]) <= window
    return frame if fits else _get_chat_frame(tokenizer, messages)
