"""Implements the commands that create and delete the user's instant voices."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from playground.models import hub
from playground.models.formats import voice_directory
from playground.models.formats.source import ImportOptions
from playground.models.loader import ModelLoader
from playground.models.model import Model
from playground.models.names import validate_name
from playground.models.registry import LiveRegistry
from playground.models.sources import list_bundled_models, open_base
from playground.protocol.errors import BadRequest, Exists
from playground.protocol.options import DeleteVoiceOptions, VoiceOptions
from playground.protocol.parsing import parse_options
from playground.protocol.replies import Deleted, ModelInfo
from playground.runtime import paths


class VoiceStore:
    def __init__(
        self,
        registry: LiveRegistry,
        loader: ModelLoader,
        put_model: Callable[[Model], None],
        remove_model: Callable[[str], None],
        served_only: bool,
    ) -> None:
        self._registry, self._loader, self._served_only = registry, loader, served_only
        self._put_model, self._remove_model = put_model, remove_model

    def make_voice(self, fields: Mapping[str, Any]) -> ModelInfo:
        """Create and serve a voice. Files are written last, so a failed load leaves none."""
        options, limits = parse_options(VoiceOptions, fields), self._registry.limits
        name = validate_name(options.name)
        text = voice_directory.validate_text(options.text, limits)
        if name.casefold() in map(str.casefold, self._registry.models):
            raise Exists(f"The name {name} is taken. Choose another.")
        voice_directory.check_name_and_storage(name, text, limits)
        base = self._resolve_base(options.base)
        path = paths.get_user_models_directory() / name
        voice = base.create_voice(name, path, text, options.description)
        manifest = voice_directory.VoiceManifest(base=base.locator, description=options.description)
        voice_directory.write_voice(name, manifest, text)
        self._put_model(voice)
        return voice.info

    def delete_voice(self, fields: Mapping[str, Any]) -> Deleted:
        voices = voice_directory.list_user_voices()
        served = {name: path for name, path in voices.items() if self._is_served(path)}
        name = parse_options(DeleteVoiceOptions, fields).name
        path = voice_directory.find_voice(name, served if self._served_only else voices)
        voice_directory.remove_voice(path)
        if path.name in served:
            self._remove_model(path.name)
        return Deleted(path.name)

    def _is_served(self, path: Path) -> bool:
        """Return whether the served model named like `path` was loaded from `path`."""
        model = self._registry.models.get(path.name)
        return model is not None and model.voice_directory == path.resolve()

    def _resolve_base(self, name: str) -> Model:
        """Return the loaded or bundled model `name`. A request cannot name a path or a download."""
        served = self._registry.models
        if name not in served and name not in self._registry.loading:
            for model in served.values():
                if model.voice_base and model.voice_base.name == name:
                    return model.voice_base
            user_path = paths.get_user_models_directory() / name
            is_bundled = name in list_bundled_models() and not user_path.exists()
            if is_bundled or name == hub.PREFIX + hub.BUNDLED_BASE:
                return self._loader.load_base(open_base(name, ImportOptions(), may_fetch=False))
        base = self._registry.get_model(name)
        if base.info.base:
            raise BadRequest(voice_directory.format_base_error(name, base.info.base))
        return base
