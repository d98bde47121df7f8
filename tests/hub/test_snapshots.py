"""Snapshots in Hugging Face's cache that other programs have written to."""

from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import constants
from huggingface_hub.errors import EntryNotFoundError

import playground
from playground.models import hub
from playground.protocol.errors import BadModel, UnknownModel

REPOSITORY = "owner/model"
REQUIRED_FILES = [hub.CONFIG, "model.safetensors", hub.TOKENIZER]
OPTIONAL_FILES = [hub.TOKENIZER_CONFIG, hub.GENERATION_CONFIG, hub.CHAT_TEMPLATE]


def fetch_files(names, **options):
    """Fetch one file at a time, as transformers does, and return the snapshot."""
    paths = [huggingface_hub.hf_hub_download(REPOSITORY, name, **options) for name in names]
    return Path(paths[0]).parent


@pytest.mark.parametrize("missing", REQUIRED_FILES + OPTIONAL_FILES)
def test_partial_snapshot_is_completed(remote, missing):
    fetch_files(name for name in REQUIRED_FILES + OPTIONAL_FILES if name != missing)
    assert not hub.is_downloaded(REPOSITORY)
    assert (hub.download(REPOSITORY) / missing).read_bytes() == remote.files[missing]
    assert hub.is_downloaded(REPOSITORY)


def test_file_absent_from_repository_is_not_requested_again(remote):
    del remote.files[hub.CHAT_TEMPLATE]
    snapshot = fetch_files(REQUIRED_FILES + OPTIONAL_FILES[:2])
    with pytest.raises(EntryNotFoundError):
        fetch_files([hub.CHAT_TEMPLATE])
    remote.requests.clear()
    assert (hub.download(REPOSITORY), remote.requests) == (snapshot, [])


def test_partial_snapshot_is_rejected_offline(remote, monkeypatch):
    snapshot = fetch_files(REQUIRED_FILES[:2])
    with pytest.raises(BadModel, match="no tokenizer"):
        playground.load(snapshot)
    fetch_files([hub.TOKENIZER])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UnknownModel, match=r"unreachable.* lacks tokenizer_config\.json"):
        hub.download(REPOSITORY)


def test_complete_snapshot_is_used_after_main_revision_changes(remote):
    snapshot = hub.download(REPOSITORY)
    remote.revision = "2" * 40
    fetch_files([hub.CONFIG])
    remote.revision = "3" * 40
    fetch_files(REQUIRED_FILES + OPTIONAL_FILES, revision="other-branch")
    remote.requests.clear()
    assert (hub.download(REPOSITORY), remote.requests) == (snapshot, [])
    assert hub.get_repository(snapshot) == REPOSITORY

    remote.revision = "2" * 40
    assert fetch_files(REQUIRED_FILES + OPTIONAL_FILES) == hub.download(REPOSITORY) != snapshot


def test_download_accepts_a_timeout_that_exceeds_the_range_of_poll(remote, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    assert (hub.download(REPOSITORY) / hub.CONFIG).is_file()


def test_snapshot_with_unresolved_chat_template_is_usable_offline(remote, monkeypatch):
    snapshot = fetch_files(REQUIRED_FILES + OPTIONAL_FILES[:2])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert hub.is_usable_offline(REPOSITORY)
    assert hub.download(REPOSITORY) == snapshot
