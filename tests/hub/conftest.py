import functools

import pytest
from huggingface_hub import constants

import playground
from playground.models import hub
from tests.hub.fake_hub import FakeHub


@pytest.fixture(scope="module")
def load():
    """A memoized `playground.load`, whose instances are closed after the module."""
    loaded = []

    @functools.cache
    def load_cached_playground(*sources, **options):
        loaded.append(playground.load(*sources, **options))
        return loaded[-1]

    yield load_cached_playground
    for playground_instance in loaded:
        playground_instance.close()


@pytest.fixture
def remote(llama, tmp_path, monkeypatch):
    with FakeHub(llama) as server:
        server.files[hub.CHAT_TEMPLATE] = b"{{ messages[0].content }}"
        url_template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield server
