"""The owner's documents: conditional reads and writes, and the trash."""

import time
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from playground.documents.directory import ID_PATTERN, DocumentDirectory, create_document_id
from playground.documents.document import Document, JsonObject, replace_lone_surrogates
from playground.documents.errors import (
    DocumentDeleted,
    DocumentNotFound,
    InvalidDocument,
    PreconditionFailed,
    PreconditionRequired,
    StorageError,
)
from playground.documents.schema import DocumentListing, DocumentSummary, UnreadableFile
from playground.runtime.atomic_files import sync_directory

_LOCK_TIMEOUT_SECONDS = 10
_VERSIONED_FIELDS = [("title", "titleClock", "renamedAt"), ("notes", "notesClock", "notedAt")]

type ETags = Container[str]


class DocumentStore:
    """Stores documents with blocking file I/O. Threads and processes may share `directory`."""

    def __init__(self, directory: Path, max_file_size: int) -> None:
        self._live = DocumentDirectory(directory, max_file_size)
        self._trash = DocumentDirectory(directory / "trash", max_file_size)

    def list_documents(self) -> DocumentListing:
        with self._lock_and_scan_directory():
            unreadable = [
                UnreadableFile(replace_lone_surrogates(name), _describe_error(error))
                for name, error in self._live.errors.items()
            ]
            documents, trash = _summarize_documents(self._live), _summarize_documents(self._trash)
            directory = replace_lone_surrogates(str(self._live.path))
            return DocumentListing(directory, documents, trash, unreadable)

    def read_document(self, document_id: str) -> tuple[bytes, str]:
        """Return the contents of the .json file, and its ETag."""
        with self._lock_and_scan_directory():
            etag = self._check_entry(document_id)
            return self._live.get_json_path(document_id).read_bytes(), etag

    def put_document(
        self, document_id: str, data: bytes, if_match: ETags | None = None, is_new: bool = False
    ) -> DocumentSummary:
        """Create or replace a document. Replacing requires `if_match`, and fails if `is_new`."""
        if not ID_PATTERN.fullmatch(document_id):
            raise InvalidDocument("A document id is 1 to 64 ASCII letters, digits, _ or -.")
        document = Document.from_json(data)
        with self._lock_and_scan_directory():
            if document_id in self._live.entries:
                if is_new:
                    raise PreconditionFailed(f"Document {document_id} already exists.")
                self._check_entry(document_id, _require_etags(if_match))
            elif if_match is not None:
                raise PreconditionFailed(f"Document {document_id} does not exist.")
            else:
                self._release_id(document_id)
            return self._save_document(document_id, document)

    def patch_document(
        self, document_id: str, data: bytes, if_match: ETags | None
    ) -> DocumentSummary:
        with self._lock_and_scan_directory():
            self._check_entry(document_id, _require_etags(if_match))
            document = self._live.load_document(document_id).apply_patch(data)
            return self._save_document(document_id, document)

    def delete_document(self, document_id: str, if_match: ETags | None = None) -> None:
        """Move the document's .json and Markdown files to the trash directory."""
        with self._lock_and_scan_directory():
            self._check_entry(document_id, if_match)
            trash_id = create_document_id() if document_id in self._trash.entries else document_id
            # Move the Markdown file first. If a crash left it without its .json file, the next scan
            # would import it as a new document.
            if markdown := self._live.entries[document_id].markdown:
                (self._live.path / markdown).rename(self._trash.path / f"{trash_id}.md")
            self._live.get_json_path(document_id).rename(self._trash.get_json_path(trash_id))
            sync_directory(self._live.path)

    def restore_document(self, document_id: str) -> DocumentSummary:
        """Move a document out of the trash, under a new id if `document_id` is in use."""
        with self._lock_and_scan_directory():
            self._check_trash_entry(document_id)
            is_in_use = self._live.get_json_path(document_id).exists()
            live_id = create_document_id() if is_in_use else document_id
            self._live.save_document(live_id, self._trash.load_document(document_id))
            self._remove_from_trash(document_id)
            return _summarize_document(self._live, live_id)

    def purge_document(self, document_id: str) -> None:
        """Delete a document from the trash permanently, leaving an empty tombstone file."""
        with self._lock_and_scan_directory():
            self._check_trash_entry(document_id)
            (self._trash.path / f"{document_id}.deleted").touch(0o600)
            self._remove_from_trash(document_id)

    @contextmanager
    def _lock_and_scan_directory(self) -> Iterator[None]:
        path = self._live.path
        try:
            path.mkdir(0o700, parents=True, exist_ok=True)
            self._trash.path.mkdir(0o700, exist_ok=True)
            # Preserve the lock file, since creating it again can fail on a full disk.
            with filelock.FileLock(
                path / ".lock",
                _LOCK_TIMEOUT_SECONDS,
                0o600,
                poll_interval=0.01,
                preserve_lock_file=True,
            ):
                self._live.scan_trees()
                self._live.scan_markdown()
                self._trash.scan_trees()
                yield
        except filelock.Timeout:
            raise StorageError(f"Another process holds the lock on {path}.") from None
        except OSError as error:
            raise StorageError(
                f"Cannot store documents in {path}: {_describe_error(error)}"
            ) from None

    def _check_entry(self, document_id: str, if_match: ETags | None = None) -> str:
        """Return the document's ETag. Raise unless it exists and `if_match` contains that ETag."""
        if entry := self._live.entries.get(document_id):
            if if_match is not None and entry.etag not in if_match:
                raise PreconditionFailed(f"Document {document_id} has changed since it was read.")
            return entry.etag
        if error := self._live.errors.get(f"{document_id}.json"):
            raise DocumentNotFound(f"Cannot read {document_id}.json. {_describe_error(error)}")
        if ID_PATTERN.fullmatch(document_id):
            tombstone = self._trash.path / f"{document_id}.deleted"
            if document_id in self._trash.entries or tombstone.exists():
                raise DocumentDeleted(f"Document {document_id} has been deleted.")
        raise DocumentNotFound("There is no document with this id.")

    def _check_trash_entry(self, document_id: str) -> None:
        if document_id not in self._trash.entries:
            raise DocumentNotFound("The trash has no document with this id.")

    def _remove_from_trash(self, document_id: str) -> None:
        (self._trash.path / f"{document_id}.md").unlink(missing_ok=True)
        self._trash.get_json_path(document_id).unlink()

    def _release_id(self, document_id: str) -> None:
        """Rename a corrupt .json file for `document_id`, or raise if another file has its path."""
        path = self._live.get_json_path(document_id)
        if type(self._live.errors.get(path.name)) is InvalidDocument:
            path.rename(path.with_suffix(f".{create_document_id()}.damaged"))
        elif path.exists():
            raise StorageError(f"{path} exists, and is not a document that this server can read.")
        (self._trash.path / f"{document_id}.deleted").unlink(missing_ok=True)

    def _save_document(self, document_id: str, document: Document) -> DocumentSummary:
        previous: JsonObject = {}
        if document_id in self._live.entries:
            with suppress(InvalidDocument):  # A PUT may replace a corrupt .json file.
                previous = self._live.load_document(document_id).header
        _update_timestamps(document.header, previous)
        self._live.save_document(document_id, document)
        return _summarize_document(self._live, document_id)


def _update_timestamps(header: JsonObject, previous: JsonObject) -> None:
    """Advance the timestamps and vector clocks that the page merges by, unless the client did."""
    now = time.time_ns() // 1_000_000
    if header.get("updated", 0) <= previous.get("updated", 0):
        header["updated"] = now
    if not previous:
        return
    moved_at = previous.get("movedAt", 0)
    if header["head"] != previous["head"] and header.get("movedAt", 0) <= moved_at:
        header["movedAt"] = max(now, moved_at + 1)
    for field, clock, timestamp in _VERSIONED_FIELDS:
        is_versioned = header.get(clock) not in (None, previous.get(clock))
        if header[field] != previous[field] and not is_versioned:
            # If `previous` has no vector clock, derive one from its timestamp, as the page does.
            time_ms = previous.get(timestamp, 0)
            entries = previous.get(clock, {f"t{time_ms}": time_ms} if time_ms else {})
            header[clock] = entries | {"server": max(now, entries.get("server", 0) + 1)}


def _require_etags(if_match: ETags | None) -> ETags:
    if if_match is None:
        raise PreconditionRequired("To change a document, send its ETag in an If-Match header.")
    return if_match


def _summarize_document(directory: DocumentDirectory, document_id: str) -> DocumentSummary:
    entry = directory.entries[document_id]
    name = entry.storage.name or document_id
    return DocumentSummary(document_id, name, entry.updated, f'"{entry.etag}"', entry.markdown)


def _summarize_documents(directory: DocumentDirectory) -> list[DocumentSummary]:
    summaries = [_summarize_document(directory, document_id) for document_id in directory.entries]
    return sorted(summaries, key=lambda summary: -summary.updated)


def _describe_error(error: Exception) -> str:
    return f"{error.strerror}." if isinstance(error, OSError) else str(error)
