"""The loaded models by name. A running server adds, replaces and removes models."""

from collections.abc import Iterable

from playground.models.model import Model
from playground.protocol.errors import UnknownModel
from playground.protocol.limits import Limits
from playground.runtime.threads import create_native_lock


class ModelRegistry:
    def __init__(self, models: Iterable[Model], limits: Limits) -> None:
        self.models, self.limits = {model.name: model for model in models}, limits

    @property
    def default_model(self) -> Model:
        if not self.models:
            raise UnknownModel("There is no model left to run.")
        return next(iter(self.models.values()))

    def get_model(self, name: str) -> Model:
        if name not in self.models:
            known = ", ".join(self.models)
            raise UnknownModel(f"Unknown model {name[:200]!r}. The models are: {known}.")
        return self.models[name]


class ModelLoading(UnknownModel):
    """The caller should wait until the model `name` has loaded, and then retry."""

    def __init__(self, name: str) -> None:
        super().__init__(f"The model {name!r} is being loaded.")
        self.name = name


class LiveRegistry(ModelRegistry):
    """The models that a new request may use."""

    loading: frozenset[str] = frozenset()
    _lock = create_native_lock()  # Any thread may create a voice.

    def get_model(self, name: str) -> Model:
        if name in self.loading:
            raise ModelLoading(name)
        return super().get_model(name)

    def put_model(self, model: Model) -> None:
        # Copy on write, since other threads may be iterating over the dict.
        with self._lock:
            self.models = self.models | {model.name: model}

    def remove_model(self, name: str) -> None:
        with self._lock:
            self.models = {other: model for other, model in self.models.items() if other != name}


class PinnedRegistry(ModelRegistry):
    """A view for one request or session, which pins each model at its first lookup."""

    def __init__(self, live: ModelRegistry, pinned: dict[str, Model] | None = None) -> None:
        self._live, self._pinned = live, dict(pinned or {})
        self.limits = live.limits

    @property
    def models(self) -> dict[str, Model]:  # type: ignore[override]
        return self._live.models | self._pinned

    def get_model(self, name: str) -> Model:
        if name not in self._pinned:
            self._pinned[name] = self._live.get_model(name)
        return self._pinned[name]

    def copy(self) -> PinnedRegistry:
        return PinnedRegistry(self._live, self._pinned)
