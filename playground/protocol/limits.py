"""Limits on one request, one client and the server. Each limit is well above real use."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from playground.protocol.errors import PlaygroundError, TooLarge
from playground.protocol.json_depth import MAX_JSON_DEPTH


def _limit(unit: str, param: str | None = None) -> msgspec.Meta:
    """`param` is the option that the limit applies to, where that is always the same one."""
    return msgspec.Meta(ge=1, description=unit, extra={"param": param})


class Limits(msgspec.Struct, frozen=True):
    message: Annotated[int, _limit("bytes in a request body or websocket message")] = 8 << 20
    upload: Annotated[int, _limit("bytes in a request that makes a voice or converts a file")] = (
        32 << 20
    )
    document: Annotated[int, _limit("bytes in a request that saves a document")] = 128 << 20
    depth: Annotated[int, _limit("levels of nesting in JSON"), msgspec.Meta(le=MAX_JSON_DEPTH)] = 64
    prompt: Annotated[int, _limit("characters in a prompt or text")] = 1_000_000
    messages: Annotated[int, _limit("messages in a chat", "messages")] = 10_000
    notes: Annotated[int, _limit("characters of notes", "notes")] = 20_000
    direction: Annotated[int, _limit("characters in a direction", "direction")] = 1000
    rewrite: Annotated[int, _limit("characters in a text to rewrite", "text")] = 2000
    n: Annotated[int, _limit("tokens in one sample", "n")] = 200_000
    # One request's samples are decoded in one batch, which has at most 128 rows.
    samples: Annotated[int, _limit("samples in one request"), msgspec.Meta(le=128)] = 64
    tokens: Annotated[int, _limit("tokens in one request (n × samples)")] = 1_000_000
    alternatives: Annotated[int, _limit("alternatives at one position", "alternatives")] = 100
    records: Annotated[int, _limit("token records in one reply, alternatives included")] = 1_000_000
    stops: Annotated[int, _limit("stop strings", "stop")] = 64
    stop_length: Annotated[int, _limit("characters in a stop string", "stop")] = 1000
    pattern: Annotated[int, _limit("characters in the pattern of allow or regex")] = 1000
    schema: Annotated[int, _limit("characters in a request's JSON schemas")] = 50_000
    slots: Annotated[int, _limit("slots in a template", "template")] = 256
    choices: Annotated[int, _limit("choices in a template", "slots")] = 1024
    voice: Annotated[int, _limit("characters in an instant voice", "text")] = 4_000_000
    voices: Annotated[int, _limit("instant voices")] = 200
    voice_storage: Annotated[int, _limit("bytes of text in all instant voices")] = 64 << 20
    manuscript: Annotated[int, _limit("characters in a converted manuscript")] = 4_000_000
    requests: Annotated[int, _limit("open requests on one websocket")] = 256
    sessions: Annotated[int, _limit("sessions on one websocket")] = 64
    unsent: Annotated[int, _limit("bytes waiting to be sent on one websocket")] = 64 << 20
    stall: Annotated[int, _limit("seconds without a client taking a byte")] = 30
    connections: Annotated[int, _limit("open websockets and HTTP requests")] = 8192
    client_connections: Annotated[int, _limit("open websockets and requests of one address")] = 2048
    queue: Annotated[int, _limit("requests running or waiting")] = 4096
    client_queue: Annotated[int, _limit("running or waiting requests of one address")] = 2048
    memory: Annotated[int, _limit("bytes held for requests and sessions")] = 4 << 30
    client_memory: Annotated[int, _limit("bytes held for one address")] = 2 << 30

    def get_max_sample_length(self, n: int, samples: int) -> int:
        """Check `n` and `samples`, and return the maximum token count of one sample."""
        self.check("samples", samples, param="samples")
        self.check("tokens", (n or 1) * samples, param="n")
        return n or min(self.n, self.tokens // samples)

    def check_depth(self, fields: Mapping[str, Any]) -> None:
        containers: list[Any] = [fields]
        depth = 0
        while containers:
            self.check("depth", depth := depth + 1)
            containers = [
                item
                for container in containers
                for item in (container.values() if type(container) is dict else container)
                if type(item) is dict or type(item) is list
            ]

    def check(
        self,
        name: str,
        amount: int,
        error_class: type[PlaygroundError] = TooLarge,
        param: str | None = None,
    ) -> None:
        """Raise `error_class` if `amount` exceeds the limit `name`. `param` is the option."""
        if amount > getattr(self, name):
            raise error_class(
                self.format_limit_error(name), param or _METADATA[name].extra["param"]
            )

    def format_limit_error(self, name: str) -> str:
        maximum = getattr(self, name)
        return f"Over the limit {name!r}: at most {maximum:,} {LIMIT_DESCRIPTIONS[name]}."


_METADATA = {field.name: field.type.__metadata__[0] for field in msgspec.structs.fields(Limits)}
LIMIT_DESCRIPTIONS: dict[str, str] = {name: meta.description for name, meta in _METADATA.items()}
