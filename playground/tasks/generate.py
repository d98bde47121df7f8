"""Continues a prompt."""

from collections.abc import Mapping
from typing import Any

from playground.engine.ensemble import Ensemble
from playground.engine.job import Job, Work
from playground.engine.tokenized_text import TokenizedText
from playground.models.registry import ModelRegistry
from playground.protocol.options import SENTENCE_TOKENS, GenerateOptions
from playground.protocol.parsing import merge_options
from playground.protocol.replies import Generated
from playground.tasks import memory
from playground.tasks.ensembles import create_ensemble
from playground.tasks.generation_loop import GenerationLoop, Settings, resolve_seed
from playground.tasks.ranking import rank_samples
from playground.tasks.suffix import SuffixLoop, create_suffix_settings, get_suffix
from playground.tasks.task import Task


class Generate(Task[GenerateOptions]):
    sends_end = False  # See `GenerationLoop.sends_end`.

    def __init__(
        self,
        registry: ModelRegistry,
        options: GenerateOptions,
        context: TokenizedText | None = None,
    ) -> None:
        """`context`, if given, replaces the prompt."""
        super().__init__(registry, options)
        registry.limits.check("prompt", len(options.prompt), param="prompt")
        registry.limits.check("prompt", len(options.suffix or ""), param="suffix")
        self.n = registry.limits.get_max_sample_length(options.n, options.samples)
        self.seed = resolve_seed(options)
        ensemble = create_ensemble(registry, options, allow_seq2seq=True)
        self.settings = self._create_settings(options, ensemble)
        network = ensemble.primary_model.network
        if network.is_seq2seq and network.window:  # A decoder's window cannot slide.
            self.n = min(self.n, network.window - 1)
        self.context = context or ensemble.create_context(options.prompt, options.heal)
        self._charge_generation(self.settings)

    def prepare_steering(self, changes: Mapping[str, Any]) -> Settings:
        options = merge_options(self.options, changes)
        ensemble = create_ensemble(self.registry, options, True, replacing=self.settings.ensemble)
        settings = self._create_settings(options, ensemble)
        self.options = options
        self._charge_generation(settings)
        return settings

    def run(self, job: Job) -> Work[Generated]:
        return self.build_reply(job, (yield from self.run_loop(job)))

    def run_loop(self, job: Job) -> Work[GenerationLoop]:
        options, limits, n = self.options, self.registry.limits, self.n
        if options.alternatives and not job.streaming:
            records_per_step = options.samples * (1 + options.alternatives)
            limits.check("records", (options.n or 1) * records_per_step, param="alternatives")
            n = min(n, limits.records // records_per_step)
        job.set_timeout(options.timeout)
        loop_class = SuffixLoop if get_suffix(options) else GenerationLoop
        loop = loop_class(self.settings, self.context, self.seed, range(options.samples), n)
        loop.needs_records |= options.rank
        loop.sends_end, loop.keeps_records = self.sends_end, options.alternatives > 0
        yield from loop.run(job)
        return loop

    def build_reply(self, job: Job, loop: GenerationLoop) -> Generated:
        ranking = rank_samples(loop.context.text, loop.completions) if self.options.rank else None
        reply = Generated.from_samples(
            self.options.prompt,
            [completion.text for completion in loop.completions],
            [completion.finish for completion in loop.completions],
            self.seed,
            sum(completion.token_count for completion in loop.completions),
            loop.unsent_records if self.options.alternatives and not job.streaming else None,
            loop.is_truncated(),
            None if job.streaming else ranking,  # A stream's samples keep their indexes.
        )
        reply.ranking = ranking
        return reply

    def _create_settings(self, options: GenerateOptions, ensemble: Ensemble) -> Settings:
        create = create_suffix_settings if get_suffix(options) else Settings.from_options
        return create(self.registry.limits, options, ensemble)

    def _charge_generation(self, settings: Settings, new_text: str = "") -> None:
        options, ensemble = self.options, settings.ensemble
        max_tokens = self.n + SENTENCE_TOKENS * settings.options.finish_sentence
        self.charge_memory(
            memory.estimate_sequence_bytes(
                ensemble, self.context, options.samples, max_tokens, new_text
            ),
            memory.estimate_generation_bytes(settings, options.samples, max_tokens),
        )
        token_count = max_tokens * options.samples
        self.output_bytes = token_count * memory.BYTES_PER_TOKEN
        if options.alternatives:
            max_recorded = self.registry.limits.records // (1 + options.alternatives)
            recorded_count = min(token_count, max_recorded)
            self.output_bytes += memory.estimate_record_bytes(ensemble, recorded_count)
