"""Prometheus metrics. A label's value is a name from the config or from this code, never a caller's."""

import asyncio
import os
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import Any

import prometheus_client as prometheus
from prometheus_client import Counter, Gauge, Histogram, multiprocess
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from lastword.backends.model import EngineLoad
from lastword.backends.request_log import RequestRecord
from lastword.core.events import Cause

SHARED_FOLDER = "PROMETHEUS_MULTIPROC_DIR"
"""The variable that makes several processes add up their counts."""
CONTENT_TYPE = prometheus.CONTENT_TYPE_LATEST

_OWN = prometheus.CollectorRegistry()
_NAMED: dict[str, Any] = {"namespace": "lastword", "registry": _OWN}
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]

_ENDINGS = Counter("endings", "Choices, by how they ended.", ["model", "cause"], **_NAMED)
_EMPTY = Counter("empty_answers", "Tokens but no content.", ["model", "because"], **_NAMED)
_REPAIRS = Counter("upstream_repairs", "Endings set here.", ["model", "repair"], **_NAMED)
_TOKENS = Counter("tokens", "Tokens, as usage reports them.", ["model", "kind"], **_NAMED)
_FIRST = Histogram(
    "first_token_seconds", "To the first output.", ["model"], buckets=_SECONDS, **_NAMED
)
_WHOLE = Histogram("request_seconds", "To the last ending.", ["model"], buckets=_SECONDS, **_NAMED)
DETECTIONS = Counter("detections", "What detectors found.", ["detector", "side"], **_NAMED)
FAILURES = Counter("upstream_failures", "Tries that a replica failed.", ["model"], **_NAMED)
_LOOKUPS = Counter("response_cache_lookups", "Hits and misses.", ["result"], **_NAMED)
ERRORS = Counter("http_errors", "Replies with an error status.", ["route", "status"], **_NAMED)
REQUESTS = Counter(
    "requests", "By HTTP status, once ended.", ["key", "model", "route", "status"], **_NAMED
)
_KEY_TOKENS = Counter("key_tokens", "Who used them.", ["key", "model", "route", "kind"], **_NAMED)
KEY_REFUSALS = Counter("key_refusals", "A key was at its limit.", ["key", "limit"], **_NAMED)
OPEN = Gauge("open_requests", "Requests in hand.", multiprocess_mode="livesum", **_NAMED)


@cache
def series(metric: Counter | Histogram, *labels: object) -> Any:
    """For those that every request counts: `labels` checks its arguments and locks each time."""
    return metric.labels(*labels)


class Observer:
    """Counts one request."""

    def __init__(self, model: str, *, key: str, route: str) -> None:
        self._key, self._route = key, route
        self._model, self._repairing = model, False

    def served_by(self, model: str, *, repairing: bool) -> None:
        self._model, self._repairing = model, repairing

    def looked_up(self, hit: bool) -> None:
        _LOOKUPS.labels("hit" if hit else "miss").inc()
        self._repairing &= not hit

    def __call__(self, record: RequestRecord) -> None:
        model = self._model
        for cause in record.causes:
            series(_ENDINGS, model, cause.value).inc()
        for ending in record.endings:
            if ending.empty_because:
                _EMPTY.labels(model, ending.empty_because.value).inc()
            repairs = (
                ("limit_inferred", ending.inferred),
                ("stop_enforced", ending.cause is Cause.STOP_SEQUENCE),
                ("usage_estimated", ending.usage_estimated),
                ("resumed", ending.resumed),
                ("failure_reported", ending.cause is Cause.ERROR),
            )
            for repair in (name for name, made in repairs if made and self._repairing):
                _REPAIRS.labels(model, repair).inc()
        usage = record.usage
        tokens = {
            "prompt": usage.prompt_tokens,
            "cached": usage.cached_tokens,
            "completion": usage.completion_tokens,
            "reasoning": usage.reasoning_tokens,
        }
        for kind, count in tokens.items():
            if count > 0:
                series(_TOKENS, model, kind).inc(count)
                series(_KEY_TOKENS, self._key, model, self._route, kind).inc(count)
        for labels, count in record.detections.items():
            DETECTIONS.labels(*labels).inc(count)
        if record.first_seconds is not None:
            series(_FIRST, model).observe(record.first_seconds)
        series(_WHOLE, model).observe(record.seconds)


class _Now(Collector):
    """What is read when it is asked for."""

    def __init__(self, loads: Mapping[str, EngineLoad]) -> None:
        self._loads = loads

    def collect(self) -> Iterator[GaugeMetricFamily]:
        yield GaugeMetricFamily(
            "lastword_tasks", "The event loop's tasks.", len(asyncio.all_tasks())
        )
        labels = ["model", "state"]
        requests = GaugeMetricFamily(
            "lastword_engine_requests", "Running, or queued.", labels=labels
        )
        blocks = GaugeMetricFamily("lastword_kv_blocks", "The KV cache.", labels=labels)
        for name, load in self._loads.items():
            for family, counts in ((requests, load.requests), (blocks, load.kv_blocks)):
                for state, count in counts.items():
                    family.add_metric([name, state], count)
        yield from (requests, blocks)


def render(loads: Mapping[str, EngineLoad]) -> bytes:
    registry = prometheus.CollectorRegistry()
    if SHARED_FOLDER in os.environ:  # One process's own figures would mislead.
        multiprocess.MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
    else:
        parts: Iterable[Any] = _OWN, _Now(loads), prometheus.PROCESS_COLLECTOR
        for part in parts:
            registry.register(part)
    return prometheus.generate_latest(registry)
