import gc
import os
import random
from contextlib import closing
from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import settings

import playground
from playground.backends.cpu.kernels.thread_pool import ThreadPool
from playground.protocol.options import Compute
from playground.runtime import paths
from playground.sdk.local import Playground
from playground.tasks import generation_loop
from tests import references
from tests.serving import Server

# Override any inherited timeout, since a very large value overflows in huggingface_hub.
os.environ["HF_HUB_ETAG_TIMEOUT"] = "600"
# Test processes share the cores, where a pool would wait for its descheduled threads. Only the
# fixtures `fast`, `pool` and `reference_server` use several.
os.environ["PLAYGROUND_THREADS"] = "1"
MULTITHREADED = {"PLAYGROUND_THREADS": "2"}
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# The node id prefixes of the slowest files. They run first, so that the xdist workers finish at
# about the same time.
SLOW_PREFIXES = (
    "tests/test_install.py",
    "tests/backends/",
    "tests/browser/",
    "tests/hub/",
    "tests/server/",
    "tests/training/",
)


def redirect_cache_directory(config):
    """Use pytest's cache, which persists between runs, to avoid recompiling the kernels."""
    os.environ["PLAYGROUND_CACHE"] = str(config.cache.mkdir("playground"))


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(config):
    """Fill the disk cache before the workers start, or each would compile the same kernels."""
    redirect_cache_directory(config)
    with playground.load(
        paths.BUNDLED_MODELS / "austen", *references.CHECKPOINTS.values()
    ) as loaded:
        for model in loaded.models():
            loaded.generate("It was", models=model.name, n=2, seed=0)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.nodeid.startswith(SLOW_PREFIXES))


def pytest_collection_finish():
    gc.freeze()  # Later collections skip the objects of torch, transformers and fastai.


def pytest_sessionfinish():
    gc.unfreeze()  # Otherwise Triton reports leaks at exit.


@pytest.fixture(scope="session", autouse=True)
def private_directories(pytestconfig, tmp_path_factory):
    """Redirect the data and cache directories, for tests and their subprocesses."""
    redirect_cache_directory(pytestconfig)
    os.environ["PLAYGROUND_DATA"] = str(tmp_path_factory.mktemp("data"))
    os.environ.pop("PLAYGROUND_DOCUMENTS", None)
    os.environ["PLAYGROUND_MODELS"] = str(tmp_path_factory.mktemp("models"))
    # Disable the bundled adapters, so that the model list does not depend on the Hugging Face
    # cache.
    os.environ["PLAYGROUND_ADAPTERS"] = "off"


@pytest.fixture(autouse=True)
def repeatable_seeds(monkeypatch):
    """Make the default seed deterministic in this process."""
    monkeypatch.setattr(
        generation_loop, "secrets", SimpleNamespace(randbelow=random.Random(0).randrange)
    )


@pytest.fixture(scope="session")
def server(private_directories):
    """A server process with the bundled models."""
    with Server() as running:
        yield running


@pytest.fixture(scope="session")
def reference_server(private_directories):
    with Server(*references.CHECKPOINTS.values(), env=os.environ | MULTITHREADED) as running:
        yield running


@pytest.fixture(scope="session")
def exact(private_directories):
    with Playground(references.find_checkpoints(), Compute("float32")) as loaded:
        yield loaded


@pytest.fixture(scope="session")
def fast(private_directories):
    with mock.patch.dict(os.environ, MULTITHREADED):
        loaded = Playground(references.find_checkpoints())
    with loaded:
        yield loaded


@pytest.fixture(scope="session")
def pool():
    with mock.patch.dict(os.environ, MULTITHREADED):
        threads = ThreadPool()
    with closing(threads):
        yield threads


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """The directory of a tiny Llama."""
    from tests.hub import tiny  # Imported lazily, since `tiny` imports torch.

    path = tmp_path_factory.mktemp("tiny") / "llama"
    tiny.save_model(path, tiny.make_config("llama"))
    return path
