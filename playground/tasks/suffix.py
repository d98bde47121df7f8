"""Ends a continuation where the text after the cursor can follow it.

A chat model's prompt also includes the suffix: see `engine/story_prompts.py`.
"""

import re
from collections.abc import Sequence
from functools import cached_property

from msgspec.structs import replace

from playground.engine.ensemble import Ensemble
from playground.engine.tokenized_text import encode_continuation
from playground.protocol.limits import Limits
from playground.protocol.options import GenerateOptions, Sampling
from playground.protocol.replies import Token
from playground.tasks.completion import Completion
from playground.tasks.generation_loop import GenerationLoop, Settings
from playground.tokenization.sentences import TERMINATOR_OR_NEWLINE, TERMINATORS

# The suffix's first 3 or 4 words, used as a stop string.
_OPENING = re.compile(r"\S+(?: \S+){2,3}")
_MAX_OPENING_LENGTH, _MAX_QUOTATION_LENGTH = 80, 2000
_ATTACHED = re.compile(rf"""[{TERMINATORS},;:)\]”’»—]|["'](?!\w)""")  # Takes no leading space.
_WORD = re.compile(r"\w")
_QUOTE = re.compile(r"""(?:["“”«»]|(?<=[,.!?])['’])(\w)?""")  # Group 1 marks an opening quote.


def get_suffix(options: Sampling) -> str:
    """Return the suffix to lead into, or "" if it is blank or a regex or schema is set."""
    suffix = options.suffix or "" if isinstance(options, GenerateOptions) else ""
    return suffix if suffix.strip() and not options.is_constrained else ""


def continues_sentence(suffix: str) -> bool:
    start = suffix.lstrip(" ")
    return start[:1].islower() or bool(_ATTACHED.match(start))


def get_separator(text: str, suffix: str) -> str:
    """Return the space that is missing between `text` and `suffix`, if any."""
    has_space = text[-1:].isspace() or suffix[:1].isspace() or _ATTACHED.match(suffix)
    # Chinese and Japanese have no spaces between words.
    return "" if has_space or suffix[:1] >= "\u2e80" else " "


def create_suffix_settings(limits: Limits, options: Sampling, ensemble: Ensemble) -> Settings:
    suffix = get_suffix(options)
    favoured = get_separator("a", suffix) + suffix if suffix.lstrip(" ")[0].islower() else ""
    settings = Settings.from_options(limits, options, ensemble, favoured)
    opening = _OPENING.match(suffix.lstrip()[:_MAX_OPENING_LENGTH])
    stops = [*options.stops, *([opening[0]] if opening else [])]
    return settings._replace(options=replace(options, stop=stops, finish_sentence=True))


class SuffixLoop(GenerationLoop):
    """Ends with a sentence if the suffix starts one.

    Otherwise it ends before the first token of the suffix, or where the sentence could end.
    """

    needs_records = True

    def get_allowed_ids(self, completion: Completion) -> Sequence[int] | None:
        """Until the text has a word, exclude the suffix's first token, which is likely there."""
        allowed_ids, ensemble = super().get_allowed_ids(completion), self.settings.ensemble
        if not continues_sentence(self._suffix) or _WORD.search(completion.text):
            return allowed_ids
        ids = range(ensemble.blend.vocab_size) if allowed_ids is None else allowed_ids
        excluded_ids = ensemble.encode_targets(self._first_token[0], [])
        return [token_id for token_id in ids if token_id not in excluded_ids] or allowed_ids

    def is_end_token(self, completion: Completion, ids: tuple[int, ...], token: Token) -> bool:
        if super().is_end_token(completion, ids, token):
            return True
        if not (continues_sentence(self._suffix) and _WORD.search(completion.text)):
            return False
        return token.token in self._first_token[1] or bool(TERMINATOR_OR_NEWLINE.match(token.token))

    def get_ending(self, completion: Completion) -> str:
        next_quote = _QUOTE.search(self._suffix[:_MAX_QUOTATION_LENGTH].partition("\n")[0])
        is_closed_by_suffix = next_quote and not next_quote[1]
        marks = "" if is_closed_by_suffix else super().get_ending(completion)
        return marks + get_separator(completion.text + marks, self._suffix)

    @cached_property
    def _suffix(self) -> str:
        return get_suffix(self.settings.options)

    @cached_property
    def _first_token(self) -> tuple[list[int], list[str]]:
        """The id and the text of the suffix's first token, in lists of at most one."""
        tokenizer = self.settings.ensemble.primary_model.tokenizer
        ids, texts = encode_continuation(tokenizer, get_separator("a", self._suffix) + self._suffix)
        return ids[:1], [text for text in texts[:1] if text]
