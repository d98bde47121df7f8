"""A voice as an offset on a base's logits: its log-probability minus its reference's."""

import math
from array import array

import numpy as np

from playground.backends.runner import Logits
from playground.engine.tokenized_text import TokenizedText
from playground.engine.window import WindowPolicy
from playground.models.model import Model
from playground.tokenization.token_map import get_token_map
from playground.tokenization.tokenizer import Tokenizer

# A voice supplies only a style, so it starts from at most this many tokens of the text. With 512,
# its attention adds 3% to each step of a 3 B base.
VOICE_PROMPT_TOKENS = 128
_TEXT_STRIDE = 4000  # In characters. Only the last two to three strides of a text are tokenized.
_MAX_OFFSET = 7  # The clamp on a token's absolute offset, in nats.
# A chat model's style dominates its logits, so offsets on it are scaled up. A small network
# differs less from its reference than an adapter does.
_ADAPTER_GAIN, _NETWORK_GAIN = 1.5, 2.5
# A small network favors the same words in any context, and the base then copies them in a loop. So
# its offset on each of the last `LOOP_TOKENS` tokens is capped, in nats.
LOOP_TOKENS, _MAX_REPEAT_OFFSET = 40, 0.5
_FLOOR_MARGIN = 3  # Nats below the uniform log-probability.


class VoiceOffset:
    def __init__(self, voice: Model, reference: Model, base_tokenizer: Tokenizer) -> None:
        self.voice, self.reference = voice, reference
        self.token_map = get_token_map(base_tokenizer, voice.tokenizer)
        self.vocab_size = len(voice.tokenizer.pieces)
        gain = _NETWORK_GAIN if voice.network.adapter is None else _ADAPTER_GAIN
        self._gain = gain if base_tokenizer.chat_template else 1

    def build_prompt(self, context: TokenizedText, generated_ids: array[int]) -> array[int]:
        """Return the ids that the voice and its reference read."""
        tokenizer = self.voice.tokenizer
        if tokenizer == context.tokenizer and not context.is_chat_prompt:
            ids = context.ids
        else:
            text = context.text.removesuffix(context.decoder.healed_prefix)
            start = max(len(text) // _TEXT_STRIDE - 2, 0) * _TEXT_STRIDE
            prompt_ids = tokenizer.encode_prompt(text[start:].rstrip("\n"), heal=False).ids
            line_break_count = min(len(text) - len(text.rstrip("\n")), 2)
            ids = array("i", prompt_ids + self.token_map.encode_text("\n" * line_break_count))
        ids = ids + array("i", self.token_map.convert_ids(generated_ids))
        windows = (model.network.window or math.inf for model in (self.voice, self.reference))
        window = int(min(VOICE_PROMPT_TOKENS, *windows))
        return WindowPolicy(len(tokenizer.start_ids)).truncate(ids, window, False)

    def compute_offset(
        self, voice_logprobs: Logits, reference_logprobs: Logits, recent_ids: array[int]
    ) -> Logits:
        """Return an offset per base token, taken from the first voice token of its text."""
        # The ratio of two tiny probabilities is noise. So both logprobs are clamped, and a token
        # gains at most the voice's logprob above `uniform`.
        uniform = -math.log(self.vocab_size)
        floor = uniform - _FLOOR_MARGIN
        offset = np.maximum(voice_logprobs, floor) - np.maximum(reference_logprobs, floor)
        offset = np.minimum(offset, np.maximum(voice_logprobs - uniform, 0))
        offset = np.clip(self._gain * offset, -_MAX_OFFSET, _MAX_OFFSET)
        mapped: Logits = np.append(offset, np.float32(0)).take(self.token_map.first_ids)
        if self.voice.network.adapter is None:
            repeated = list(recent_ids[-LOOP_TOKENS:])
            mapped[repeated] = np.minimum(mapped[repeated], _MAX_REPEAT_OFFSET)
        return mapped
