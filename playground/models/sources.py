"""Resolves MODEL arguments (names, directories, files and repositories) to model sources."""

import logging
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from playground.models import hub
from playground.models.formats.adapter_directory import AdapterDirectory
from playground.models.formats.fastai.conversion import ConvertedCheckpoint
from playground.models.formats.gguf.file import GgufFile
from playground.models.formats.model_directory import (
    MANIFEST,
    WEIGHTS,
    ModelDirectory,
    get_directory_name,
)
from playground.models.formats.source import ImportOptions, ModelSource, NetworkSource
from playground.models.formats.transformers_directory import TransformersDirectory
from playground.models.formats.voice_directory import (
    MARKERS,
    VoiceDirectory,
    check_causal_base,
    format_base_error,
)
from playground.models.versions import get_model_name
from playground.protocol.errors import BadModel, UnknownModel
from playground.runtime import paths

# Model formats in order of precedence. `ConvertedCheckpoint` matches any file.
FORMATS: tuple[type[ModelSource], ...] = (
    ModelDirectory,
    VoiceDirectory,
    AdapterDirectory,
    TransformersDirectory,
    GgufFile,
    ConvertedCheckpoint,
)
_NO_BASE = "its base model is not on this machine. To fetch that, name the adapter as a MODEL."
log = logging.getLogger("playground")


def find_models(
    arguments: Sequence[str], options: ImportOptions, skip_broken: bool = False
) -> list[ModelSource]:
    """Open the models that `arguments` name, or all installed models if `arguments` is empty.

    A base model is downloaded only for an adapter or instant voice that is named.
    """
    model_paths = _resolve_unique_names(arguments) if arguments else _list_available_models()
    targets = _select_option_targets(model_paths, options)

    def get_options(name: str) -> ImportOptions:
        return options if name in targets else ImportOptions(max_length=options.max_length)

    def open_model(name: str) -> ModelSource:
        path, open_voice_base = model_paths[name], partial(open_base_for_voice, name)
        return _get_format(path).from_path(path, name, get_options(name), open_voice_base)

    def open_base_for_voice(voice_name: str, reference: str) -> NetworkSource:
        for name, path in model_paths.items():
            if reference in (name, _get_absolute_path(path)):
                return _validate_base(open_model(name))
        return open_base(reference, get_options(voice_name), may_fetch=bool(arguments))

    models = []
    for name in model_paths:
        try:
            model = open_model(name)
            if not arguments:
                _ = model.network_source  # Skips an instant voice whose base is missing.
            models.append(model)
        except (BadModel, UnknownModel) as error:
            if arguments and not (skip_broken and len(model_paths) > 1):
                raise
            log.warning("Skipping %s: %s", name, error)
    return models


def open_installed_model(path: Path, options: ImportOptions) -> ModelSource:
    """Open the model at `path` without downloading anything, since no argument named it."""
    if (model_format := _get_format(path)).needs_download(path):
        raise BadModel(_NO_BASE)
    _select_option_targets({(name := get_model_name(path)): path}, options)
    open_voice_base = partial(open_base, options=options, may_fetch=False)
    return model_format.from_path(path, name, options, open_voice_base)


def find_model(argument: str, options: ImportOptions) -> ModelSource:
    """Open the single model that `argument` names."""
    models = find_models([argument], options)
    if len(models) > 1:
        raise BadModel(f"{argument} holds {len(models)} models. Name one of them.")
    return models[0]


def find_base(argument: str, options: ImportOptions) -> NetworkSource:
    return _validate_base(find_model(argument, options))


def get_reference(model: NetworkSource) -> str:
    """Return the string by which `open_base` finds `model` from any working directory."""
    path = model.original_path or model.path
    installed_path = _list_installed_models().get(model.name)
    if installed_path and installed_path.resolve() == path.resolve():
        return model.name
    repository = hub.get_repository(path)
    return hub.PREFIX + repository if repository else _get_absolute_path(path)


def open_base(reference: str, options: ImportOptions, may_fetch: bool) -> NetworkSource:
    if reference.startswith(hub.PREFIX):
        argument, is_local = reference, hub.is_usable_offline(reference.removeprefix(hub.PREFIX))
    else:
        installed_path = _list_installed_models().get(reference)
        path = installed_path or Path(reference)
        if not (installed_path or (path.is_absolute() and os.path.lexists(path))):
            raise UnknownModel(f"There is no model {reference!r}.")
        argument, is_local = _get_absolute_path(path), not _get_format(path).needs_download(path)
    if not (is_local or may_fetch):
        raise UnknownModel(f"{reference} is not on this machine. To fetch it, name it as a MODEL.")
    return find_base(argument, options)


def list_bundled_models() -> dict[str, Path]:
    return _list_model_directories(paths.BUNDLED_MODELS)


def list_bundled_adapters() -> dict[str, Path]:
    if os.environ.get("PLAYGROUND_ADAPTERS") == "off":
        return {}
    bundled = list_bundled_models()
    return {name: path for name, path in bundled.items() if AdapterDirectory.matches_path(path)}


def resolve_arguments(arguments: Sequence[str]) -> list[dict[str, Path]]:
    """Return each argument's model paths by name. Files with one stem get directory prefixes."""
    resolved = [_resolve_argument(argument) for argument in arguments]
    names_by_file = {
        path.resolve(): name
        for model_paths in resolved
        for name, path in model_paths.items()
        if path.is_file()
    }

    def disambiguate_name(name: str, path: Path) -> str:
        files = [file for file, file_name in names_by_file.items() if file_name == name]
        if not path.is_file() or len(files) < 2:
            return name
        return "-".join([*path.resolve().relative_to(os.path.commonpath(files)).parent.parts, name])

    return [
        {disambiguate_name(name, path): path for name, path in model_paths.items()}
        for model_paths in resolved
    ]


def _get_format(path: Path) -> type[ModelSource]:
    """Return the format of `path`. The default, ModelDirectory, reports the missing manifest."""
    return next((source for source in FORMATS if source.matches_path(path)), ModelDirectory)


def _select_option_targets(model_paths: dict[str, Path], options: ImportOptions) -> list[str]:
    """Return the names of the models that `options` apply to.

    The targets are the fastai checkpoints, or else the user's model directories, or else all
    models.
    """
    formats = {name: _get_format(path) for name, path in model_paths.items()}
    if checkpoints := [name for name in formats if formats[name] is ConvertedCheckpoint]:
        return checkpoints
    if options.tokenizer or options.vocab:
        raise BadModel(
            "--tokenizer and --vocab are for a .pth or .pkl; a model directory has its own."
        )
    bundled = paths.BUNDLED_MODELS.resolve()
    user_names = [name for name, path in model_paths.items() if path.resolve().parent != bundled]
    has_user_directory = any(formats[name] is ModelDirectory for name in user_names)
    return user_names if has_user_directory else list(model_paths)


def _get_absolute_path(path: Path) -> str:
    """Make `path` absolute, resolving only its parent so that a symlink keeps its location."""
    return str(path.parent.resolve() / path.name)


def _validate_base(model: ModelSource) -> NetworkSource:
    if model.base_reference is not None:
        raise BadModel(format_base_error(model.name, model.base_reference))
    check_causal_base(model.name, model.network_source.base_weights.is_seq2seq)
    return model.network_source


def _list_installed_models() -> dict[str, Path]:
    """Return the bundled models and the user's, which override bundled ones of the same name."""
    return list_bundled_models() | _list_model_directories(paths.get_user_models_directory())


def _list_available_models() -> dict[str, Path]:
    """Return the installed models, without disabled adapters and those that need a download."""
    available, enabled_adapters = {}, list_bundled_adapters()
    for name, path in _list_installed_models().items():
        is_bundled = path.parent == paths.BUNDLED_MODELS
        if is_bundled and AdapterDirectory.matches_path(path) and name not in enabled_adapters:
            continue
        try:
            if not _get_format(path).needs_download(path):
                available[name] = path
            elif not is_bundled:
                raise BadModel(_NO_BASE)
        except BadModel as error:
            log.warning("Skipping %s: %s", name, error)
    return available


def _list_model_directories(parent: Path) -> dict[str, Path]:
    """Return the models in `parent`, sorted by format and name, without hidden staging paths."""
    directories = [file.parent for marker in MARKERS for file in sorted(parent.glob(f"*/{marker}"))]
    files = [file for file in sorted(parent.glob(f"*{hub.GGUF_SUFFIX}")) if file.is_file()]
    model_paths = directories + [file for file in files if file.with_suffix("") not in directories]
    return {get_model_name(path): path for path in model_paths if not path.name.startswith(".")}


def _resolve_unique_names(arguments: Sequence[str]) -> dict[str, Path]:
    model_paths: dict[str, Path] = {}
    for resolved in resolve_arguments(arguments):
        for name, path in resolved.items():
            if not model_paths.setdefault(name, path).samefile(path):
                raise BadModel(
                    f"{model_paths[name]} and {path} would both be named {name}. Rename one, "
                    "or give it another name with: playground import CHECKPOINT --name NAME"
                )
    return model_paths


def _resolve_argument(argument: str) -> dict[str, Path]:
    if argument.startswith(hub.PREFIX):
        repository = argument.removeprefix(hub.PREFIX)
        path = hub.download(repository)
        return {path.stem if path.is_file() else repository.split("/")[-1]: path}
    path, installed = paths.expand_user(argument), _list_installed_models()
    if path.is_dir() and (_get_format(path).matches_path(path) or (path / WEIGHTS).exists()):
        return {get_directory_name(path): path}
    if argument in installed:  # Installed names win, since a corpus often has its model's name.
        return {argument: installed[argument]}
    if path.is_file():
        return {path.stem: path}
    if path.is_dir():
        if directories := _list_model_directories(path):
            return directories
        checkpoint = next(path.glob("*.pth"), None)
        hint = f" To use a checkpoint, name the file itself: {checkpoint}" if checkpoint else ""
        raise BadModel(f"{path} has no {MANIFEST}, and no model directories inside it.{hint}")
    names = ", ".join(installed) or "none"
    raise UnknownModel(
        f"There is no model, directory or file {argument!r}. Installed models: {names}."
    )
