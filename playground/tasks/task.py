"""The contract between a task and the interfaces that run it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from playground.engine.job import Job, Work
from playground.models.registry import ModelRegistry
from playground.protocol.options import Request
from playground.tasks.memory import estimate_request_bytes

type Fields = Mapping[str, Any]  # A command's unparsed options.


class Task[Options: Request](ABC):
    """One command's work. The constructor validates and tokenizes on the caller's thread."""

    def __init__(self, registry: ModelRegistry, options: Options) -> None:
        self.registry, self.options = registry, options
        # `memory_bytes` is the task's estimated peak memory.
        self.memory_bytes = self._request_bytes = estimate_request_bytes(options)
        # The additional bytes needed to buffer the whole output for one reply.
        self.output_bytes = 0

    @property
    def is_prepared(self) -> bool:
        """False while `prepare_step` must still be called before `run`."""
        return True

    def prepare_step(self) -> None:
        """Run one short preparation step. It can be retried after it raises `ModelLoading`."""
        raise NotImplementedError

    @abstractmethod
    def run(self, job: Job) -> Work[Any]:
        """Run on the engine's thread, and return the reply."""

    def prepare_steering(self, changes: Mapping[str, Any]) -> Any:
        """Validate `changes` to a running task. Return the argument for `Job.steer`, or None."""
        return None

    def charge_memory(self, *byte_counts: int) -> None:
        """Raise `memory_bytes` to cover the request together with all of `byte_counts`."""
        self.memory_bytes = max(self.memory_bytes, self._request_bytes + sum(byte_counts))
