"""Authentication, and the Host and Origin checks against DNS rebinding and cross-site requests."""

import functools
import hmac
import ipaddress
import logging
import socket
import time
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from flask import Request, Response, current_app

from playground.protocol.errors import Forbidden, Unauthorized
from playground.runtime import owner_token

# Endpoints that are exempt from the API key, quotas and request logging.
PUBLIC_ENDPOINTS = ("routes.get_health", "routes.get_page", "routes.get_static_file")
# A browser cannot set websocket headers, so the page sends its credential as the subprotocol
# `key.HEX`, in addition to `SUBPROTOCOL`.
SUBPROTOCOL = "playground"
_CONTENT_SECURITY_POLICY = (
    "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'"
)


def _load_token() -> str:
    """Return the stored owner's token, or a temporary token if the data directory is unusable."""
    try:
        return owner_token.ensure_token()
    except OSError as error:
        logging.getLogger("playground").warning(
            "Using a temporary owner's token, because PLAYGROUND_DATA cannot store one: %s", error
        )
        return owner_token.generate_token()


@dataclass(frozen=True, eq=False)
class Access:
    """The access policy. Create it before listening, since signatures must follow `start_ns`."""

    host: str = "127.0.0.1"  # The address that the server listens on.
    allow_hosts: tuple[str, ...] = ()
    allow_origins: tuple[str, ...] = ()
    behind_proxy: bool = False
    api_key: str | None = field(default=None, repr=False)
    token: str = field(default_factory=_load_token, repr=False)
    start_ns: int = field(default_factory=time.time_ns)

    def check_request(self, request: Request) -> None:
        """Raise unless the request's host and origin are allowed, and it has any required key."""
        host, origin = request.host, request.environ.get("HTTP_ORIGIN")
        # The Host check prevents DNS rebinding, where a website's name resolves to this server.
        if "HTTP_HOST" in request.environ and not _is_allowed_host(self, host):
            name = _parse_host_name(host) or "NAME"
            raise Forbidden(f"This host name is not allowed. To allow it, add --allow-host {name}")
        if not (_is_same_origin(request) or self._get_allowed_origin(request)):
            raise Forbidden(f"This origin is not allowed. To allow it, add --allow-origin {origin}")
        needs_key = request.endpoint not in PUBLIC_ENDPOINTS and request.method != "OPTIONS"
        if self.api_key and needs_key and not self.may_manage(request):
            raise Unauthorized("This server needs its API key. Send: Authorization: Bearer KEY")

    def is_owner(self, request: Request) -> bool:
        """Return whether `request` has the owner's token, or a signature made with it."""
        if _has_credential(request, self.token):
            return True
        signature = request.headers.get(owner_token.SIGNATURE_HEADER)
        if not signature or not (client := get_client_socket(request)):
            return False
        return owner_token.is_valid_signature(signature, self.token, client, self.start_ns)

    def may_manage(self, request: Request) -> bool:
        """Return whether `request` may create and delete voices, and start downloads."""
        has_key = self.api_key is not None and _has_credential(request, self.api_key)
        return has_key or self.is_owner(request)

    def add_headers(self, request: Request, response: Response) -> None:
        headers = response.headers
        headers.add("Content-Security-Policy", _CONTENT_SECURITY_POLICY)
        headers.add("X-Content-Type-Options", "nosniff")
        if not self.allow_origins:
            return
        response.vary.add("Origin")
        if origin := self._get_allowed_origin(request):
            headers["Access-Control-Allow-Origin"] = origin
            headers["Access-Control-Expose-Headers"] = "ETag, Retry-After, X-Request-Id"
            if request.method == "OPTIONS":
                requested = request.headers.get("Access-Control-Request-Headers", "Content-Type")
                headers["Access-Control-Allow-Headers"] = requested
                headers["Access-Control-Allow-Methods"] = "GET, POST, PUT, PATCH, DELETE"
                headers["Access-Control-Max-Age"] = "600"

    def _get_allowed_origin(self, request: Request) -> str | None:
        if "*" in self.allow_origins:
            return "*"
        origin = request.headers.get("Origin", "")
        allowed = (pattern.lower().rstrip("/") for pattern in self.allow_origins)
        return origin if origin.lower() in allowed else None


def get_access() -> Access:
    access: Access = current_app.extensions["playground.access"]
    return access


def get_client_socket(request: Request) -> socket.socket | None:
    return request.environ.get("playground.socket") or request.environ.get("gunicorn.socket")


def check_may_manage(may_manage: bool) -> None:
    if not may_manage:
        raise Forbidden(
            "This needs the owner's token or the server's API key. `playground token` prints the "
            "token. Send: Authorization: Bearer TOKEN"
        )


@functools.lru_cache(maxsize=16)
def _is_allowed_host(access: Access, host: str) -> bool:
    name = _parse_host_name(host)
    allowed = {"localhost", access.host.lower(), *map(_parse_host_name, access.allow_hosts)}
    if "*" in allowed or (name and name in allowed):
        return True
    try:
        # An IP literal is safe, since DNS rebinding requires a host name.
        return ipaddress.ip_address(name).is_loopback or access.host in ("0.0.0.0", "::")
    except ValueError:
        return False


def _is_same_origin(request: Request) -> bool:
    origin = request.environ.get("HTTP_ORIGIN")
    return origin is None or origin.lower().partition("://")[2] == request.host.lower()


def _has_credential(request: Request, secret: str) -> bool:
    """Return whether `request` has `secret` as its bearer token or as a websocket subprotocol."""
    scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
    offers = request.headers.get("Sec-WebSocket-Protocol", "").split(",")
    pairs = [(offer, f"key.{secret.encode().hex()}") for offer in offers]
    pairs += [(bearer, secret)] if scheme.lower() == "bearer" else []
    return any(
        hmac.compare_digest(actual.encode("latin-1").strip(), expected.encode())
        for actual, expected in pairs
    )


def _parse_host_name(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""
