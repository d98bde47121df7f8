"""Keeps each document's .json file consistent with its Markdown file.

The caller must hold the directory's file lock. Text editors ignore that lock, so a Markdown file is
replaced only if its SHA-256 still equals `StorageRecord.sha256`.
"""

import codecs
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from playground.documents.document import Document, check_version, replace_lone_surrogates
from playground.documents.errors import InvalidDocument, PreconditionFailed
from playground.documents.files import (
    FileCache,
    compute_sha256,
    list_file_names,
    stage_file,
)
from playground.documents.markdown import choose_file_name, decode_markdown, record_external_edit
from playground.documents.schema import DOCUMENT_VERSION, STORAGE_VERSION, StorageRecord, Timestamp
from playground.runtime.atomic_files import sync_directory

ID_PATTERN = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_-]{0,63}")
_SURROGATE_ESCAPE = re.compile(rb"\\u[dD][89a-fA-F]")
_MAX_CACHED_DOCUMENTS = 4
_STAGED_PREFIX = ".staged-"
_STAGED_MARKDOWN = f"{_STAGED_PREFIX}.markdown"


class _FileHeader(msgspec.Struct):
    format: object = None
    version: object = 0
    updated: Timestamp = 0
    storage: StorageRecord = msgspec.field(default_factory=StorageRecord)


@dataclass(frozen=True)
class Entry:
    """The metadata of one document, which a directory scan reads without parsing its steps."""

    etag: str
    updated: int
    storage: StorageRecord
    markdown: str | None = None  # The Markdown file's name, if it exists and matches the tree.


class DocumentDirectory:
    def __init__(self, path: Path, max_file_size: int) -> None:
        self.path, self._max_file_size = path, max_file_size
        self.entries: dict[str, Entry] = {}
        self.errors: dict[str, Exception] = {}  # Read errors, keyed by file name.
        self._headers = FileCache(_parse_entry)
        self._hashes = FileCache(compute_sha256)
        self._documents: dict[str, Document] = {}  # An LRU cache, keyed by ETag.

    def get_json_path(self, document_id: str) -> Path:
        return self.path / f"{document_id}.json"

    def scan_trees(self) -> None:
        """Read `entries` and `errors` from the .json files."""
        self.entries, self.errors = {}, {}
        for name in list_file_names(self.path, ".json"):
            with self._collect_error(name):
                if entry := self._headers.get_value(self.path / name):
                    document_id = name.removesuffix(".json")
                    if not ID_PATTERN.fullmatch(document_id):
                        raise InvalidDocument("Its name is not a document id. Import it instead.")
                    self.entries[document_id] = entry

    def scan_markdown(self) -> None:
        """Record the Markdown files that were edited, renamed or added since the last scan."""
        self._recover_interrupted_save()
        # Import an unreferenced Markdown file only if every error is a corrupt file. After an I/O
        # or version error, the unreadable .json file may still reference it.
        may_adopt = all(type(error) is InvalidDocument for error in self.errors.values())
        unowned = dict.fromkeys(list_file_names(self.path, ".md"))
        missing = []
        for document_id, entry in list(self.entries.items()):
            if entry.storage.markdown in unowned:
                del unowned[entry.storage.markdown]
                with self._collect_error(entry.storage.markdown):
                    self._reconcile_markdown(document_id, entry.storage.markdown)
            else:
                missing.append(document_id)
        for name in unowned:
            with self._collect_error(name):
                sha256 = self._hash_markdown(name)
                owner = next((i for i in missing if self.entries[i].storage.sha256 == sha256), None)
                if owner:
                    missing.remove(owner)
                if owner or may_adopt:
                    self._reconcile_markdown(owner or create_document_id(), name)

    def load_document(self, document_id: str) -> Document:
        etag = self.entries[document_id].etag
        document = self._documents.get(etag) or Document.from_json(
            self.get_json_path(document_id).read_bytes()
        )
        self._cache_document(etag, document)
        return document

    def save_document(self, document_id: str, document: Document) -> None:
        """Write the .json and Markdown files. The next scan commits or discards a partial save."""
        entry = self.entries.get(document_id)
        old_name = new_name = entry.markdown if entry else None
        if not (entry and new_name and entry.storage.name == document.name):
            new_name = self._choose_markdown_name(document.name, document_id)
        text = replace_lone_surrogates(document.text)
        old_data = data = (self.path / old_name).read_bytes() if old_name else None
        # If `text` is unchanged, keep `old_data` to preserve its encoding and line endings.
        if data is None or not _has_text(data, text):
            data = text.encode()
        storage = StorageRecord(STORAGE_VERSION, document.name, new_name, compute_sha256(data))
        staged_entry = self._stage_tree(document_id, document, storage)
        markdown = self.path / _STAGED_MARKDOWN
        if data is not old_data:
            stage_file(markdown, data)
        if entry and old_name:
            if compute_sha256((self.path / old_name).read_bytes()) != entry.storage.sha256:
                raise PreconditionFailed(f"{old_name} was modified during the save.")
            # Replace the Markdown file before the tree. In the other order, a crash would make the
            # next scan record the stale Markdown text as an external edit.
            if data is not old_data:
                markdown.replace(self.path / old_name)
            markdown = self.path / old_name
        # The scan can miss `target` if a text editor was saving it by an atomic rename.
        if (target := self.path / new_name).exists() and not target.samefile(markdown):
            raise PreconditionFailed(f"{new_name} was created during the save.")
        self._commit_tree(document_id, document, staged_entry)
        if markdown.name != new_name:
            markdown.rename(target)
        sync_directory(self.path)

    def _recover_interrupted_save(self) -> None:
        """Commit a staged tree if its Markdown file was replaced. Delete other staged files."""
        for path in list(self.path.glob(f"{_STAGED_PREFIX}*")):
            document_id = path.name.removeprefix(_STAGED_PREFIX).removesuffix(".tree")
            old_entry = self.entries.get(document_id)
            with suppress(InvalidDocument, FileNotFoundError):
                if (
                    old_entry
                    and old_entry.storage.markdown
                    and (entry := _parse_entry(path.read_bytes()))
                ):
                    sha256 = self._hash_markdown(old_entry.storage.markdown)
                    if sha256 == entry.storage.sha256 != old_entry.storage.sha256:
                        path.replace(self.get_json_path(document_id))
                        self.entries[document_id] = entry
            path.unlink(missing_ok=True)

    def _choose_markdown_name(self, name: str, document_id: str) -> str:
        """Choose a file name for `name` that no other file or document uses."""
        entry = self.entries.get(document_id)
        names = {path.name for path in self.path.iterdir()} - {entry and entry.markdown}
        names |= {e.storage.markdown for i, e in self.entries.items() if i != document_id}
        return choose_file_name(name, names)

    def _reconcile_markdown(self, document_id: str, name: str) -> None:
        """Update or create the tree of `document_id` to match the Markdown file `name`."""
        entry, path = self.entries.get(document_id), self.path / name
        sha256 = self._hash_markdown(name)
        if entry and (entry.storage.markdown, entry.storage.sha256) == (name, sha256):
            self.entries[document_id] = replace(entry, markdown=name)
            return
        data = path.read_bytes()
        text = decode_markdown(data)
        document = self.load_document(document_id) if entry else Document.from_title(path.stem)
        timestamp = min(max(path.stat().st_mtime_ns, 0), time.time_ns()) // 1_000_000
        document = record_external_edit(document, text, timestamp)
        storage = StorageRecord(STORAGE_VERSION, document.name, name, compute_sha256(data))
        self._commit_tree(document_id, document, self._stage_tree(document_id, document, storage))

    def _hash_markdown(self, name: str) -> str:
        if name != replace_lone_surrogates(name):
            raise InvalidDocument("Its name is not valid UTF-8. Rename it.")
        if (self.path / name).stat().st_size > self._max_file_size:
            raise InvalidDocument(f"It is larger than {self._max_file_size:,} bytes.")
        return self._hashes.get_value(self.path / name)

    def _stage_tree(self, document_id: str, document: Document, storage: StorageRecord) -> Entry:
        """Write the .json file under a temporary name, and return the `Entry` to commit."""
        data = document.serialize_to_json(storage)
        stage_file(self.path / f"{_STAGED_PREFIX}{document_id}.tree", data)
        updated = document.header.get("updated", 0)
        return Entry(_compute_etag(data), updated, storage, storage.markdown)

    def _commit_tree(self, document_id: str, document: Document, entry: Entry) -> None:
        staged = self.path / f"{_STAGED_PREFIX}{document_id}.tree"
        staged.replace(self.get_json_path(document_id))
        self.entries[document_id] = entry
        self._cache_document(entry.etag, document)

    def _cache_document(self, etag: str, document: Document) -> None:
        self._documents.pop(etag, None)
        self._documents[etag] = document
        if len(self._documents) > _MAX_CACHED_DOCUMENTS:
            del self._documents[next(iter(self._documents))]

    @contextmanager
    def _collect_error(self, file_name: str) -> Iterator[None]:
        """Store an exception in `errors[file_name]`, so that the scan can continue."""
        try:
            yield
        except FileNotFoundError:
            pass  # A text editor deleted or renamed the file during the scan.
        except (OSError, InvalidDocument) as error:
            self.errors[file_name] = error


def create_document_id() -> str:
    return secrets.token_hex(8)


def _compute_etag(data: bytes) -> str:
    return compute_sha256(data)[:32]


def _has_text(data: bytes, text: str) -> bool:
    try:
        return decode_markdown(data) == text
    except InvalidDocument:  # The document's text contains NUL.
        return False


def _parse_entry(data: bytes) -> Entry | None:
    """Parse the header of a .json file. Return None if it is not a Playground document."""
    # Rewrite surrogate escapes, since msgspec rejects lone surrogates. It skips `steps` ten times
    # faster than `json` parses them.
    sanitized = _SURROGATE_ESCAPE.sub(rb"\\u00", data.removeprefix(codecs.BOM_UTF8))
    try:
        header = msgspec.json.decode(sanitized, type=_FileHeader)
    except (ValueError, RecursionError) as error:
        if isinstance(error, msgspec.ValidationError) and b"playground-document" not in data:
            return None
        raise InvalidDocument(f"It is damaged: {error}.") from None
    if header.format != "playground-document":
        return None
    check_version(header.storage.version, STORAGE_VERSION)
    if isinstance(header.version, int):
        check_version(header.version, DOCUMENT_VERSION)
    return Entry(_compute_etag(data), header.updated, header.storage)
