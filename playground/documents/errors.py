"""The errors of the document store."""

from playground.protocol.errors import PlaygroundError


class DocumentNotFound(PlaygroundError):
    code = "not_found"
    status = 404


class DocumentDeleted(DocumentNotFound):
    """The document was deleted, so a client must not upload its cached copy again."""

    code = "deleted"


class InvalidDocument(PlaygroundError):
    code = "bad_document"
    status = 400


class UnsupportedVersion(InvalidDocument):
    """The format version is newer than this release's, so the file must not be modified."""


class PreconditionFailed(PlaygroundError):
    code = "precondition_failed"
    status = 412


class PreconditionRequired(PlaygroundError):
    code = "precondition_required"
    status = 428


class StorageError(PlaygroundError):
    code = "storage_failed"
    status = 507
