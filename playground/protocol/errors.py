"""Errors that are reported to users, with the same code and status through every interface."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self


class PlaygroundError(Exception):
    """The base class of user-facing errors. The message names the cause, and is safe to display."""

    code = "internal"
    status = 500

    def __init__(self, message: str, param: str | None = None) -> None:
        """`param` names the option that caused the error, or is None if no single option did."""
        super().__init__(message)
        self.param = param

    @classmethod
    def for_option(cls, param: str, reason: str) -> Self:
        return cls(f"Bad option {param}: {reason}", param)

    @classmethod
    @contextmanager
    def wrap_os_errors(cls, failure: str) -> Iterator[None]:
        """Convert an OSError in the block to this class. The message starts with `failure`."""
        try:
            yield
        except OSError as error:
            raise cls(f"{failure}: {error.strerror}.") from error

    def to_fields(self) -> dict[str, str | None]:
        return {"code": self.code, "message": str(self), "param": self.param}


class BadRequest(PlaygroundError):
    code = "bad_request"
    status = 400


class BadModel(PlaygroundError):
    """A checkpoint, tokenizer or model directory that cannot be used."""

    code = "bad_model"
    status = 400


class Unauthorized(PlaygroundError):
    code = "unauthorized"
    status = 401


class Forbidden(PlaygroundError):
    code = "forbidden"
    status = 403


class UnknownModel(PlaygroundError):
    code = "unknown_model"
    status = 404


class Exists(PlaygroundError):
    code = "exists"
    status = 409


class TooLarge(PlaygroundError):
    code = "too_large"
    status = 413


class Busy(PlaygroundError):
    code = "busy"
    status = 429


class Stopping(PlaygroundError):
    code = "stopping"
    status = 503


def get_error_class_by_code(code: str) -> type[PlaygroundError]:
    return next((cls for cls in _ERROR_CLASSES if cls.code == code), PlaygroundError)


def get_error_class_by_status(status: int) -> type[PlaygroundError]:
    return next((cls for cls in _ERROR_CLASSES if cls.status == status), PlaygroundError)


@contextmanager
def attribute_errors_to(param: str) -> Iterator[None]:
    """Set `param` on any PlaygroundError that the block raises."""
    try:
        yield
    except PlaygroundError as error:
        error.param = param
        raise


def get_first_line(error: BaseException) -> str:
    """Return the first line of a library's error message, without its debugging details."""
    return str(error).strip().partition("\n")[0]


def to_public_error(error: BaseException) -> PlaygroundError:
    """Return `error` if it is user-facing. Otherwise log it, and return one without details."""
    if isinstance(error, PlaygroundError):
        return error
    logging.getLogger("playground").error("A request failed.", exc_info=error)
    return PlaygroundError("The request failed. The log has the cause.")


_ERROR_CLASSES = PlaygroundError.__subclasses__()
