"""The standard streams and the log of a command-line process."""

import io
import logging
import re
import sys


def sanitize_for_terminal(text: str) -> str:
    """Replace the control characters in `text`, so that a terminal does not interpret them."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text.replace("\r", ""))


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return sanitize_for_terminal(super().format(record))


def configure_output() -> None:
    """Write UTF-8 to files and pipes, and escape what a terminal's encoding cannot represent."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            encoding = stream.encoding if stream.isatty() else "utf-8"
            stream.reconfigure(encoding=encoding, errors="backslashreplace")
    log_to_stderr()


def log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    log = logging.getLogger("playground")
    log.handlers = [handler]
    log.setLevel(logging.INFO)
