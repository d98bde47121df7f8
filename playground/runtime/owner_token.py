"""The owner's token: a secret in the data directory that authorizes managing a server."""

import hmac
import os
import re
import secrets
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

from playground.runtime import atomic_files, paths

SIGNATURE_HEADER = "Playground-Signature"
_TOKEN_PATTERN = re.compile(rb"[\w-]{32,}")


def generate_token() -> str:
    return secrets.token_hex(24)


def read_token() -> str:
    """Return the stored token. Raise `OSError` if it is missing, malformed or not private."""
    path = _get_token_path()
    with path.open("rb") as file:
        status, token = os.fstat(file.fileno()), file.read().strip()
    if sys.platform != "win32" and (status.st_uid != os.geteuid() or status.st_mode & 0o077):
        raise OSError(f"Other users can access {path}. Delete it to get a new token.")
    if not _TOKEN_PATTERN.fullmatch(token):
        raise OSError(f"{path} holds no valid token. Delete it to get a new one.")
    return token.decode()


def ensure_token() -> str:
    """Return the stored token, creating it if needed. Concurrent callers get the same one."""
    path = _get_token_path()
    if not path.exists():
        with suppress(FileExistsError):
            atomic_files.write_file(path, f"{generate_token()}\n".encode(), exist_ok=False)
    return read_token()


def sign_connection(token: str, connection: socket.socket) -> str:
    """Return an HMAC of `token` that is valid only on `connection`, the client's TCP socket.

    Any user's program may be listening on a loopback port, so a client never sends the token
    itself. The addresses stop that program from relaying the signature to the owner's server. The
    timestamp stops it from replaying the signature to a server that takes the port later.
    """
    return _compute_signature(
        token, str(time.time_ns()), connection.getsockname(), connection.getpeername()
    )


def is_valid_signature(
    signature: str, token: str, connection: socket.socket, start_ns: int
) -> bool:
    """Check `signature` on `connection`, the socket of a server that started at `start_ns`."""
    timestamp = signature.partition(".")[0]
    try:
        expected = _compute_signature(
            token, timestamp, connection.getpeername(), connection.getsockname()
        )
    except OSError:  # The client has disconnected.
        return False
    return hmac.compare_digest(signature.encode(), expected.encode()) and int(timestamp) >= start_ns


def _compute_signature(token: str, timestamp: str, *addresses: tuple[str, int]) -> str:
    # An IPv6 socket reports an IPv4 peer with a prefix. A Unix socket's address is a string.
    endpoints = [str(address[:2]).replace("::ffff:", "") for address in addresses]
    digest = hmac.digest(token.encode(), " ".join([timestamp, *endpoints]).encode(), "sha256")
    return f"{timestamp}.{digest.hex()}"


def _get_token_path() -> Path:
    return paths.get_data_directory() / "token"
