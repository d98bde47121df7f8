"""The request log and the Prometheus metrics."""

import logging
import time
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import gevent
import prometheus_client as prometheus

from playground.server.quotas import Quotas
from playground.server.request_context import RequestContext

_BUCKETS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30)
# Requests are recorded in batches. Unbatched, recording is a fifth of the HTTP overhead.
_FLUSH_SECONDS = 0.1
# The routes and outcomes that an open page repeats, which would flood the log.
_UNLOGGED = {
    ("models", "ok"),
    ("prefill", "ok"),
    ("prefill", "interrupted"),
    ("/larger-voices", "200"),
}
log = logging.getLogger("playground.requests")


class _CompletedRequest(NamedTuple):
    context: RequestContext
    route: str
    outcome: str
    time: float


class Monitor:
    def __init__(self, quotas: Quotas, get_cache_bytes: Callable[[], int]) -> None:
        self._pending: list[_CompletedRequest] = []
        self._registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self._registry)
        metric_options: dict[str, Any] = {"namespace": "playground", "registry": self._registry}
        self._requests = prometheus.Counter(
            "requests", "Requests completed.", ["kind", "outcome"], **metric_options
        )
        self._tokens = prometheus.Counter("generated_tokens", "Tokens generated.", **metric_options)
        self._duration = prometheus.Histogram(
            "request_seconds",
            "From arrival to the last reply.",
            ["kind"],
            buckets=_BUCKETS,
            **metric_options,
        )
        self._first_token = prometheus.Histogram(
            "first_token_seconds",
            "From arrival to a stream's first token.",
            buckets=_BUCKETS,
            **metric_options,
        )
        for name in ("connections", "queue", "memory", "sessions"):
            gauge = prometheus.Gauge(name, f"Usage of the limit {name}.", **metric_options)
            gauge.set_function(lambda name=name: quotas.total[name])  # type: ignore[misc]
        greenlets: weakref.WeakSet[Any] = weakref.WeakSet()
        gevent.Greenlet.add_spawn_callback(greenlets.add)
        greenlet_gauge = prometheus.Gauge(
            "greenlets", "Greenlets that have not ended.", **metric_options
        )
        greenlet_gauge.set_function(lambda: sum(not greenlet.dead for greenlet in greenlets))
        cache_gauge = prometheus.Gauge(
            "prefix_cache_bytes", "Bytes in the prefix cache.", **metric_options
        )
        cache_gauge.set_function(get_cache_bytes)

    def record_request(self, context: RequestContext, route: str, outcome: str) -> None:
        if not self._pending:
            gevent.spawn_later(_FLUSH_SECONDS, self.flush)
        self._pending.append(_CompletedRequest(context, route, outcome, time.monotonic()))

    def flush(self) -> None:
        batch, self._pending = self._pending, []
        timestamp, lines = time.strftime("%FT%T"), []
        for completed in batch:
            line = self._observe_request(*completed)
            if (completed.route, completed.outcome) not in _UNLOGGED:
                lines.append(f"{timestamp} {line}")
        if lines:
            log.info("%s", "\n".join(lines))

    def render_metrics(self) -> bytes:
        self.flush()
        return prometheus.generate_latest(self._registry)

    def _observe_request(
        self, context: RequestContext, route: str, outcome: str, end_time: float
    ) -> str:
        """Count a request in the metrics, and return its log line."""
        seconds = end_time - context.start_time
        self._requests.labels(route, outcome).inc()
        self._duration.labels(route).observe(seconds)
        self._tokens.inc(context.token_count)
        line = f"id={context.id} {route} {outcome} tokens={context.token_count}"
        line += f" total={seconds * 1e3:.1f}ms"
        if context.first_token_time:
            latency = context.first_token_time - context.start_time
            self._first_token.observe(latency)
            line += f" first={latency * 1e3:.1f}ms"
        return line
