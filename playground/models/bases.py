"""The bases that a server offers, their estimated memory and speed, and the stored default."""

import functools
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import msgspec

from playground.architectures.registry import TRANSFORMER_CONFIGS
from playground.models import hub
from playground.models.formats.gguf.file import GgufFile
from playground.models.formats.json_files import read_json
from playground.models.formats.source import ImportOptions, NetworkSource
from playground.models.formats.transformer_source import get_default_precision
from playground.models.formats.transformers_directory import TransformersDirectory
from playground.models.model import Model
from playground.models.sources import open_base
from playground.models.versions import get_user_model_path
from playground.protocol.errors import PlaygroundError
from playground.protocol.options import Precision
from playground.runtime import atomic_files, paths
from playground.runtime.memory_bandwidth import measure_read_bandwidth
lazy from playground.backends.cpu.kernels.thread_pool import get_thread_count
lazy from playground.backends.cpu.transformer_packing import BYTES_PER_WEIGHT

_MIN_PARAMETERS = 50_000_000  # A smaller model is offered only if it has a chat template.
_OVERHEAD_FRACTION = 0.25  # KV caches, work buffers and voices, relative to the weights.
_BANDWIDTH_EFFICIENCY = 0.6  # The fraction of measured bandwidth that one decode stream achieves.
log = logging.getLogger("playground")


class Base(msgspec.Struct, frozen=True):
    id: str  # OWNER/NAME or OWNER/NAME/FILE.gguf on the Hub, or else a served model's name.
    description: str
    parameters: int
    has_chat_template: bool
    download_bytes: int = 0  # A constant, so that reporting it needs no network request.
    gguf_bytes: int | None = None

    @property
    def name(self) -> str:
        """The model's name in the registry."""
        return self.id.rpartition("/")[2].removesuffix(hub.GGUF_SUFFIX)

    @property
    def is_on_hub(self) -> bool:
        return "/" in self.id

    def estimate_model_bytes(self, precision: Precision) -> int:
        return int(self._estimate_weight_bytes(precision) * (1 + _OVERHEAD_FRACTION))

    def estimate_tokens_per_second(self, precision: Precision) -> float:
        """On the CPU, each token reads all the weights from memory."""
        bandwidth = measure_read_bandwidth(get_thread_count())
        return _BANDWIDTH_EFFICIENCY * bandwidth / self._estimate_weight_bytes(precision)

    def _estimate_weight_bytes(self, precision: Precision) -> float:
        if precision == "auto":
            precision = get_default_precision(self.parameters)
            return max(self.parameters * BYTES_PER_WEIGHT[precision], self.gguf_bytes or 0)
        return self.parameters * BYTES_PER_WEIGHT[precision]


RECOMMENDED = Base(
    "HuggingFaceTB/SmolLM3-3B",
    "Keeps to your story, and does what you say happens next.",
    3_075_098_624,
    has_chat_template=True,
    download_bytes=6_167_529_071,
)
VOICE_BASE = Base(
    hub.BUNDLED_BASE,
    "Keeps a scene's names and manner, but rarely its sense.",
    134_515_008,
    has_chat_template=False,
    download_bytes=272_437_465,
)
CATALOG = (
    RECOMMENDED,
    Base(
        "HuggingFaceTB/SmolLM2-1.7B-Instruct",
        "Faster, but it often ignores a direction.",
        1_711_376_384,
        has_chat_template=True,
        download_bytes=3_426_155_020,
    ),
    Base(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "For trying the controls on any machine. It rarely makes sense.",
        134_515_008,
        has_chat_template=True,
        download_bytes=272_437_573,
    ),
    VOICE_BASE,
)


class _DefaultBase(msgspec.Struct):
    format: Literal[1]
    base: str  # The default's `Base.id`.


def is_offered_as_base(model: Model) -> bool:
    """Return whether `model` is a general causal model, and not a voice."""
    if model.network.is_seq2seq or model.network.adapter is not None or model.voice_ngrams:
        return False
    return model.tokenizer.chat_template is not None or model.parameters >= _MIN_PARAMETERS


def list_bases(served: list[Model]) -> list[Base]:
    """Return the catalog, then the bases in Hugging Face's cache, then the other `served` ones."""
    repositories = set(hub.list_cached_repositories()) - {base.id for base in CATALOG}
    cached = [_describe_snapshot(name, hub.find_snapshot(name)) for name in sorted(repositories)]
    by_name: dict[str, Base] = {}
    for base in [*CATALOG, *filter(None, cached), *map(_describe_served_model, served)]:
        by_name.setdefault(base.name, base)
    return list(by_name.values())


def save_default_base(base: Base) -> None:
    try:
        atomic_files.write_file(_get_default_path(), msgspec.json.encode(_DefaultBase(1, base.id)))
    except OSError as error:
        log.warning("%s is the default base only until a restart: %s", base.name, error)


def read_default_base() -> Base | None:
    """Return the stored default. Only its `id` and `name` are valid."""
    try:
        if _get_default_path().exists():
            return Base(read_json(_get_default_path(), _DefaultBase).base, "", 0, False)
    except PlaygroundError as error:
        log.warning("Skipping the default base: %s", error)
    return None


def open_cached_base(base: Base, options: ImportOptions) -> NetworkSource:
    return open_base(hub.PREFIX + base.id, ImportOptions(max_length=options.max_length), False)


def _get_default_path() -> Path:
    return paths.get_user_models_directory() / "default-base.json"


@functools.cache
def _describe_snapshot(repository: str, snapshot: Path | None) -> Base | None:
    """Return None unless `snapshot` is a text generator that the kernels implement."""
    with suppress(PlaygroundError, OSError):
        if snapshot and (GgufFile.matches_path(snapshot) or _is_native_generator(snapshot)):
            gguf_bytes = snapshot.stat().st_size if snapshot.is_file() else None
            source = (GgufFile if gguf_bytes else TransformersDirectory)(snapshot, repository, None)
            has_template = source.tokenizer.chat_template is not None
            description = "In this machine's Hugging Face cache."
            return Base(repository, description, source.parameters, has_template, 0, gguf_bytes)
    return None


def _is_native_generator(snapshot: Path) -> bool:
    config = read_json(snapshot / hub.CONFIG, dict[str, Any])
    heads = ("CausalLM", "LMHeadModel", "ConditionalGeneration")
    has_head = any(head in str(config.get("architectures")) for head in heads)
    return has_head and str(config.get("model_type")) in TRANSFORMER_CONFIGS


def _describe_served_model(model: Model) -> Base:
    path, has_template = get_user_model_path(model.name), model.tokenizer.chat_template is not None
    gguf_bytes = path.stat().st_size if path.is_file() else None
    return Base(model.name, model.info.description, model.parameters, has_template, 0, gguf_bytes)
