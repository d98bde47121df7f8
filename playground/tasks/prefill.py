"""Prefills a prompt into the prefix cache, ahead of a generation."""

from playground.engine.job import Job, Work
from playground.models.registry import ModelRegistry
from playground.protocol.options import PrefillOptions
from playground.protocol.replies import Prefilled
from playground.tasks import memory
from playground.tasks.ensembles import create_ensemble
from playground.tasks.task import Task


class Prefill(Task[PrefillOptions]):
    def __init__(self, registry: ModelRegistry, options: PrefillOptions) -> None:
        super().__init__(registry, options)
        registry.limits.check("prompt", len(options.prompt), param="prompt")
        self._ensemble = create_ensemble(registry, options, allow_seq2seq=True)
        self._context = self._ensemble.create_context(options.prompt, options.heal)
        self.charge_memory(memory.estimate_sequence_bytes(self._ensemble, self._context))

    def run(self, job: Job) -> Work[Prefilled]:
        job.set_timeout(self.options.timeout)
        counts = yield from self._ensemble.prefill_part(job, self._context, self.options.max_tokens)
        return Prefilled(*counts)
