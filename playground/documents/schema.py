"""The JSON schemas of a document, and of the store's replies."""

from typing import Annotated, Literal

import msgspec

DOCUMENT_VERSION = 2
STORAGE_VERSION = 1

type Index = Annotated[int, msgspec.Meta(ge=0)]
type Timestamp = Annotated[int, msgspec.Meta(ge=0, le=8_640_000_000_000_000)]  # Unix time in ms.


class DocumentMix(msgspec.Struct):
    blend: Literal["mixture", "product"]
    models: list[list[float | str]]
    base: str | msgspec.UnsetType = msgspec.UNSET  # The base is also `models[0]`.


class DocumentTokens(msgspec.Struct, rename="camel"):
    ends: list[int]
    logprobs: list[float]
    mix_of: list[int]
    leaders: list[int]
    mixes: list[DocumentMix]
    recalled: list[float] = []


class DocumentStep(msgspec.Struct):
    """Replaces `removed` UTF-16 code units at `at` in the text of step `parent` with `text`."""

    parent: Index | None
    at: Index
    removed: Index
    text: str
    tokens: DocumentTokens | msgspec.UnsetType = msgspec.UNSET
    kept: Index = 0
    id: str = ""
    revision: Index = 0
    external: bool = False


class UndoStacks(msgspec.Struct):
    undo: list[Index]
    redo: list[Index]


class DocumentHeader(msgspec.Struct, rename="camel", kw_only=True):
    format: Literal["playground-document"]
    version: Annotated[int, msgspec.Meta(ge=1)]
    title: str
    notes: str = ""
    head: Index
    history: UndoStacks | msgspec.UnsetType = msgspec.UNSET
    moved_at: Timestamp = 0
    renamed_at: Timestamp = 0
    noted_at: Timestamp = 0
    updated: Timestamp = 0
    title_clock: dict[str, Timestamp] = {}
    notes_clock: dict[str, Timestamp] = {}


class DocumentBody(DocumentHeader, kw_only=True):
    steps: list[DocumentStep]


class DocumentPatch(DocumentHeader, kw_only=True):
    """A complete header, and the new or changed steps by index."""

    steps: dict[str, DocumentStep]


class StorageRecord(msgspec.Struct):
    """The `storage` key of a document's .json file, which ties it to its Markdown file."""

    version: int = STORAGE_VERSION
    name: str = ""
    markdown: str = ""
    sha256: str = ""


class DocumentSummary(msgspec.Struct):
    id: str
    name: str
    updated: int
    etag: str
    markdown: str | None


class UnreadableFile(msgspec.Struct):
    file: str
    message: str


class DocumentListing(msgspec.Struct):
    directory: str
    documents: list[DocumentSummary]
    trash: list[DocumentSummary]
    unreadable: list[UnreadableFile]
