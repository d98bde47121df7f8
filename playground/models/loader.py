"""Loads models from disk. Instant voices share their base, which is loaded only once."""

import weakref
from collections.abc import Iterable

from playground.models.formats.source import ImportOptions, ModelSource, NetworkSource
from playground.models.model import Model
from playground.models.network_loader import NetworkLoader
from playground.models.sources import get_reference, open_base


class ModelLoader:
    """All methods are thread-safe."""

    def __init__(self, networks: NetworkLoader) -> None:
        self.networks = networks
        # Bases that are not served, by reference. Each stays loaded while a voice uses it.
        self._unserved = weakref.WeakValueDictionary[str, Model]()

    def load(self, source: ModelSource, served: Iterable[Model]) -> Model:
        """Load `source`. An instant voice reuses its base if that is among the `served` models."""
        if source.base_reference is None:
            model = Model(source.network_source, self.networks)
            model.locator = get_reference(source.network_source)
            if model.network.adapter is not None:
                without_adapter = model.without_adapter()
                model.load_reference = lambda _: without_adapter
            elif model.info.reference:
                model.load_reference = _ReferenceLoader(self, model.info.reference)
            return model
        served = list(served)
        base = self.find_base(source.base_reference, served) or self.load_base(
            source.network_source
        )
        text, description = source.read_voice_text(), source.card.description
        for model in served:  # The directory watcher also reports a voice that was just created.
            is_same = model.voice_base is base and model.voice_text == text
            if is_same and (model.name, model.info.description) == (source.name, description):
                model.voice_directory = source.path.resolve()
                return model
        return base.create_voice(source.name, source.path, text, description)

    def find_base(self, reference: str, served: Iterable[Model]) -> Model | None:
        """Return the loaded model whose name or reference is `reference`."""
        for model in served:
            if not model.voice_text and reference in (model.name, model.locator):
                return model
        return self._unserved.get(reference)

    def load_base(self, source: NetworkSource) -> Model:
        if not (base := self._unserved.get(get_reference(source))):
            base = self._unserved[get_reference(source)] = self.load(source, ())
        return base


class _ReferenceLoader:
    """Finds a voice's reference when it is first needed, and keeps it loaded if it is unserved."""

    def __init__(self, loader: ModelLoader, reference: str) -> None:
        self._loader, self._reference = loader, reference

    def __call__(self, served: Iterable[Model]) -> Model:
        self._model = self._loader.find_base(self._reference, served) or self._loader.load_base(
            open_base(self._reference, ImportOptions(), may_fetch=False)
        )
        return self._model
