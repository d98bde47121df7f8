"""Extractive question answering: each answer is a span of the question's context."""

import math
from collections.abc import Sequence

from playground.engine.job import Job, Work, run_batched
from playground.models.registry import ModelRegistry
from playground.protocol.errors import BadRequest, attribute_errors_to
from playground.protocol.options import AnswerOptions, Question, Sampling
from playground.protocol.replies import Answer, Answered, Token
from playground.tasks import memory
from playground.tasks.completion import Completion
from playground.tasks.ensembles import create_ensemble
from playground.tasks.generation_loop import GenerationLoop, Settings
from playground.tasks.task import Task

_MAX_TOKENS = 48
_PROMPT = "Context: {context}\nQuestion: {question}\nAnswer:"
_INSTRUCTION = "{context}\n\nAnswer from the text above: {question}"


class AnswerQuestions(Task[AnswerOptions]):
    def __init__(self, registry: ModelRegistry, options: AnswerOptions) -> None:
        super().__init__(registry, options)
        registry.limits.check("samples", len(options.input), param="input")
        registry.limits.check(
            "prompt", sum(len(q.question + q.context) for q in options.input), param="input"
        )
        self._model_name = options.model_name or registry.default_model.name
        with attribute_errors_to("model_name"):
            registry.get_model(self._model_name)
        greedy = Sampling(models=[(1, self._model_name)], temp=0, repetition_penalty=0)
        settings = Settings.from_options(
            registry.limits, greedy, create_ensemble(registry, greedy, allow_seq2seq=True)
        )
        self._loops = [_SpanLoop(settings, question) for question in options.input]
        sequence_bytes = sum(
            memory.estimate_sequence_bytes(settings.ensemble, loop.context, 1, _MAX_TOKENS)
            for loop in self._loops
        )
        generation_bytes = memory.estimate_generation_bytes(settings, len(self._loops), _MAX_TOKENS)
        # Double `sequence_bytes`, since each `_SpanLoop` also stores its context's ids and offsets.
        self.charge_memory(2 * sequence_bytes, generation_bytes)

    def run(self, job: Job) -> Work[Answered]:
        yield from run_batched([loop.run(job) for loop in self._loops])
        answers = [loop.get_answer() for loop in self._loops]
        truncated = any(loop.is_truncated() for loop in self._loops)
        return Answered(self.options.request_id, self._model_name, answers, truncated)


class _SpanLoop(GenerationLoop):
    """Generates only a contiguous span of the context's tokens, made of whole words."""

    needs_records = True
    applies_bans = False  # An answer only quotes the caller's text.

    def __init__(self, settings: Settings, question: Question) -> None:
        tokenizer, network = settings.ensemble.tokenizer, settings.ensemble.primary_model.network
        prompt = (_INSTRUCTION if network.is_seq2seq else _PROMPT).format(
            context=question.context, question=question.question
        )
        super().__init__(settings, settings.ensemble.create_context(prompt), 0, [0], _MAX_TOKENS)
        # Prepend a space, so that the first word is tokenized like the other words.
        self._text = text = " " + question.context
        tokens = zip(*tokenizer.encode_with_offsets(text), strict=True)
        # Exclude end tokens, which would end the answer, and the BOS token, which has no text.
        text_tokens = [
            (i, span)
            for i, span in tokens
            if i not in tokenizer.end_ids and (span[1] or i not in tokenizer.suppressed_ids)
        ]
        self._ids, self._spans = [i for i, _ in text_tokens], [span for _, span in text_tokens]
        starts = [i for i, (start, _) in enumerate(self._spans) if not _splits_word(text, start)]
        self._matches_by_length = [starts]  # The result of `_find_matches` for each token count.
        if not question.context.strip() or not starts:
            raise BadRequest.for_option("input", "a context is empty.")
        punctuation_ids = [i for piece in ".," if (i := tokenizer.get_piece_id(piece)) is not None]
        self._stop_ids = frozenset(
            tokenizer.end_ids | tokenizer.line_break_ids | {*punctuation_ids}
        )

    def _find_matches(self, completion: Completion) -> list[int]:
        """Return the context's token indexes at which the generated ids occur."""
        ids, matches = completion.ids, self._matches_by_length
        for length in range(len(matches), len(ids) + 1):
            matches.append([i for i in matches[-1] if self._ids[i : i + length] == ids[:length]])
        return matches[len(ids)]

    def _get_character_span(self, start: int, token_count: int) -> tuple[int, int]:
        return self._spans[start][0], self._spans[start + token_count - 1][1]

    def is_end_token(self, completion: Completion, ids: tuple[int, ...], token: Token) -> bool:
        return ids[0] in self._get_span_end_ids(completion)

    def _get_span_end_ids(self, completion: Completion) -> frozenset[int]:
        for start in self._find_matches(completion) if completion.token_count else ():
            first, last = self._get_character_span(start, completion.token_count)
            if any(map(str.isalnum, self._text[first:last])) and not _splits_word(self._text, last):
                # Punctuation inside a number or a name, as in 3.5, is part of the answer.
                is_inside_word = self._text[last + 1 : last + 2].isalnum()
                continuing_ids = self._get_next_ids(completion) if is_inside_word else ()
                return self._stop_ids.difference(continuing_ids)
        return frozenset() if self._get_next_ids(completion) else self._stop_ids

    def _get_next_ids(self, completion: Completion) -> list[int]:
        indexes = (start + completion.token_count for start in self._find_matches(completion))
        return [self._ids[index] for index in indexes if index < len(self._ids)]

    def get_allowed_ids(self, completion: Completion) -> Sequence[int]:
        return [*self._get_next_ids(completion), *self._get_span_end_ids(completion)]

    def get_answer(self) -> Answer:
        (completion,) = self.completions
        first, last = self._get_character_span(
            self._find_matches(completion)[0], completion.token_count
        )
        text = self._text[first:last]
        start = max(first + len(text) - len(text.lstrip()) - 1, 0)
        score = math.exp(completion.logprob / completion.token_count)
        return Answer(text.strip(), start, start + len(text.strip()), score)


def _splits_word(text: str, offset: int) -> bool:
    return text[offset - 1 : offset].isalnum() and text[offset : offset + 1].isalnum()
