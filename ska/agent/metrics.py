"""Prometheus metrics. No label takes its value from a request."""

import collections
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from ska.agent.kinds import WORDS
from ska.common import listener

_TROUBLES = {
    listener.FAILED_HANDSHAKE: "handshakes_failed",
    listener.BAD_REQUEST: "requests_unreadable",
    listener.DROPPED: "connections_dropped",
}


class OutputMetrics(NamedTuple):
    writes: Counter
    strays: Counter
    fresh: Gauge
    key_age: Gauge
    in_use: Gauge
    problem: Gauge


class Metrics(Collector):
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        self.troubles: collections.Counter[str] = collections.Counter()
        """What the consumers' listener counts."""
        self._registry.register(self)
        self.requests = self._counter("requests", "HTTP requests.", "api", "status")
        self.keys = self._counter("keys", "Keys given to consumers.", "operation")
        self.failures = self._counter(
            "upkeep_failures", "Failed syncs, watches and renewals.", "task"
        )
        self.keyed_at = self._gauge("keyed_timestamp_seconds", "The enrolment or last rekey.")
        self.synced_at = self._gauge("synced_timestamp_seconds", "The last sync, or 0.")
        self.clock_offset = self._gauge("clock_offset_seconds", "How far ahead of the server's.")
        self.links_run_out_at = self._gauge(
            "links_run_out_timestamp_seconds", "When keys would stop with no server, or +Inf."
        )
        for labels in itertools.product(("etsi", "skip"), (200, 400, 401, 404, 405, 500, 503)):
            self.requests.labels(*labels)
        for task in ("sync", "finish the sync", "watch", "renew", "read the home"):
            self.failures.labels(task)
        self.outputs = {kind: self._output(kind, *words) for kind, words in WORDS.items()}

    def collect(self) -> Iterator[CounterMetricFamily]:
        for trouble, name in _TROUBLES.items():
            yield CounterMetricFamily(
                f"ska_agent_{name}", f"How often: {trouble}.", self.troubles[trouble]
            )

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def _output(self, kind: str, name: str, in_use: str) -> OutputMetrics:
        return OutputMetrics(
            self._counter(f"{kind}_writes", "Preshared keys written.", name, "event"),
            self._counter(f"{kind}_stray_datagrams", "Datagrams that failed authentication.", name),
            self._gauge(f"{kind}_fresh", "1 while the key is refreshed in time.", name, "peer"),
            self._gauge(f"{kind}_key_age_seconds", "Absent while closed.", name, "peer"),
            self._gauge(f"{kind}_{in_use}", "1 once the present key is in use.", name, "peer"),
            self._gauge(f"{kind}_problem", "1 while `ska status` names one.", name, "peer"),
        )

    def _counter(self, name: str, summary: str, *labels: str) -> Counter:
        return Counter(f"ska_agent_{name}", summary, labels, registry=self._registry)

    def _gauge(self, name: str, summary: str, *labels: str) -> Gauge:
        return Gauge(f"ska_agent_{name}", summary, labels, registry=self._registry)
