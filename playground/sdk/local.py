"""`Playground`: in-process models and their engine, which the CLI and the server also use."""

import functools
import logging
import os
import weakref
from collections.abc import Generator, Mapping, Sequence
from typing import Any

from playground.backends.cpu.runner import CpuModelRunner
from playground.engine.engine import Engine
from playground.engine.job import Job, Work
from playground.models.draft import Draft
from playground.models.formats.source import ImportOptions, ModelSource
from playground.models.loader import ModelLoader
from playground.models.model import Model
from playground.models.network_loader import NetworkLoader
from playground.models.registry import LiveRegistry, PinnedRegistry
from playground.models.sources import find_models
from playground.models.voice_store import VoiceStore
from playground.protocol.errors import BadModel, UnknownModel
from playground.protocol.events import Event, Failed, Finished, Tokens
from playground.protocol.limits import Limits
from playground.protocol.options import Compute, Precision
from playground.protocol.parsing import parse_options
from playground.protocol.replies import ModelInfo
from playground.runtime import atomic_files, paths
from playground.runtime.threads import NativeQueue
from playground.sdk.commands import find_command
from playground.sdk.interface import Interface
from playground.sdk.session import Channel
from playground.tasks.session_store import PreparedCommand, SessionStore
from playground.tasks.task import Task


def load(
    *sources: str | os.PathLike[str],
    precision: Precision = "auto",
    cache_size: int | None = None,
    limits: Limits | None = None,
    import_options: ImportOptions | None = None,
    device: str = "cpu",
    draft: str | os.PathLike[str] | None = None,
) -> Playground:
    """Load `sources`: names, directories or checkpoints. By default, load all installed models."""
    arguments = [os.fspath(source) for source in sources]
    directories = find_models(arguments, import_options or ImportOptions())
    compute = Compute(precision, device, os.fspath(draft) if draft else None)
    return Playground(directories, compute, cache_size, limits, skip_broken=not sources)


class Playground(Interface):
    def __init__(
        self,
        directories: Sequence[ModelSource],
        compute: Compute = Compute(),  # noqa: B008 (it is frozen)
        cache_size: int | None = None,
        limits: Limits | None = None,
        skip_broken: bool = False,
    ) -> None:
        atomic_files.remove_stale_staging(paths.get_user_models_directory())
        self._loader = ModelLoader(NetworkLoader(compute.precision, compute.device))
        models = self._load_models(directories, skip_broken and len(directories) > 1)
        if not models:
            raise BadModel("There is no model to run. Name one, or add one with: playground import")
        self._draft = self._load_draft(compute.draft, models) if compute.draft else None
        for model in models:
            self._attach_draft(model)
        self.registry = LiveRegistry(models, limits or Limits())
        self._sessions = SessionStore(self.registry)
        self.engine = Engine(CpuModelRunner(), cache_size)
        self._close = weakref.finalize(self, self.engine.close)

    def close(self) -> None:
        self._close()

    def models(self) -> list[ModelInfo]:
        return [model.info for model in self.registry.models.values()]

    def load_model(self, directory: ModelSource) -> Model:
        """Load `directory`, on any thread. The model is not registered until `put_model`."""
        return self._loader.load(directory, self.registry.models.values())

    def put_model(self, model: Model) -> None:
        """Register `model`, replacing any of the same name. Running requests keep the old one."""
        self._attach_draft(model)
        previous = self.registry.models.get(model.name)
        self.registry.put_model(model)
        self._evict_states(previous)

    def remove_model(self, name: str) -> None:
        previous = self.registry.models.get(name)
        self.registry.remove_model(name)
        self._evict_states(previous)

    def uses_network(self, network: object) -> bool:
        """Return whether a registered model uses `network`, including through an instant voice."""
        return any(model.network is network for model in self.registry.models.values())

    def create_task(self, command: str, fields: Mapping[str, Any]) -> Task[Any]:
        """Validate a `command` that uses no session, and tokenize its text."""
        entry = find_command(command)
        assert entry.task
        return entry.task()(PinnedRegistry(self.registry), parse_options(entry.options, fields))

    def prepare_command(
        self, command: str, fields: Mapping[str, Any], sessions: SessionStore
    ) -> PreparedCommand:
        """Validate any `command`. `sessions` is the requesting client's session store."""
        entry = find_command(command)
        if entry.voice_method:
            return PreparedCommand(reply=self.change_voices(command, fields))
        if entry.session_method and (not entry.task or fields.get("session") is not None):
            return entry.session_method(sessions)(fields)
        return PreparedCommand(self.create_task(command, fields))

    def change_voices(
        self, command: str, fields: Mapping[str, Any], served_only: bool = False
    ) -> Any:
        """Run a `command` that creates or deletes a voice, on the caller's thread.

        With `served_only`, the command cannot access voices that are not in the registry.
        """
        voices = VoiceStore(
            self.registry, self._loader, self.put_model, self.remove_model, served_only
        )
        get_method = find_command(command).voice_method
        assert get_method
        return get_method(voices)(fields)

    def stream_events(
        self, command: str, fields: Mapping[str, Any], streaming: bool
    ) -> Generator[Tokens | Finished]:
        return self._run_command(self._sessions, command, fields, streaming)

    def _open_session_channel(self) -> Channel:
        return Channel(functools.partial(self._run_command, SessionStore(self.registry)))

    def _run_command(
        self, sessions: SessionStore, command: str, fields: Mapping[str, Any], streaming: bool
    ) -> Generator[Tokens | Finished]:
        prepared = self.prepare_command(command, fields, sessions)
        if prepared.task:
            yield from self.run_task(prepared.task, streaming)
        else:
            yield Finished(prepared.reply)

    def run_task(self, task: Task[Any], streaming: bool) -> Generator[Tokens | Finished]:
        while not task.is_prepared:
            task.prepare_step()
        inbox: NativeQueue[Event] = NativeQueue()
        job = Job(self.engine, task.run, inbox.put, streaming)
        job.start()
        try:
            while isinstance(event := inbox.get(), Tokens):
                yield event
        finally:
            job.cancel()
        if isinstance(event, Failed):
            raise event.error
        yield event

    def _evict_states(self, model: Model | None) -> None:
        """Evict the states of `model` from the prefix cache, on the engine's thread."""
        if model and not self.uses_network(model.network):

            def evict_network(job: Job) -> Work[None]:
                job.engine.prefix_cache.evict_network(model.network)
                yield from ()

            Job(self.engine, evict_network, lambda _: None).start()

    def _load_models(self, directories: Sequence[ModelSource], skip_broken: bool) -> list[Model]:
        models: dict[ModelSource, Model] = {}
        bases_first = sorted(directories, key=lambda source: source.base_reference is not None)
        for directory in bases_first:
            try:
                models[directory] = self._loader.load(directory, models.values())
            except (BadModel, UnknownModel) as error:
                if not skip_broken:
                    raise
                logging.getLogger("playground").warning("Skipping %s: %s", directory.name, error)
        return [models[directory] for directory in directories if directory in models]

    def _load_draft(self, source: str, models: list[Model]) -> Model:
        # Quantizing a draft model cannot change the output, so use the faster "auto" precision.
        loader = self._loader.networks
        if loader.precision == "float32":
            loader = NetworkLoader("auto", loader.device)
        directory = find_models([source], ImportOptions())[0]
        draft = Model(directory.network_source, loader)
        vocabularies = {model.tokenizer.vocabulary_hash for model in models}
        if draft.tokenizer.vocabulary_hash not in vocabularies or draft.network.is_seq2seq:
            raise BadModel(
                f"The draft {draft.name} must be causal, and share a model's vocabulary."
            )
        return draft

    def _attach_draft(self, model: Model) -> None:
        draft = self._draft
        if draft and draft.tokenizer.vocabulary_hash == model.tokenizer.vocabulary_hash:
            is_usable = draft.name != model.name and not model.network.is_seq2seq
            model.draft = Draft(draft.network) if is_usable else None
