"""Prometheus metrics. No label takes its value from a request."""

import time
from collections.abc import Iterable

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector, generate_latest

from ska.agent.outputs.wireguard.report import Row


class Metrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        self.requests = self._counter("requests", "HTTP requests.", "api", "status")
        self.keys = self._counter("keys", "Keys given to consumers.", "operation")
        self.failures = self._counter("upkeep_failures", "Failed renewals and rekeys.", "task")
        self.keyed_at = self._gauge("keyed_timestamp_seconds", "The enrolment or last rekey.")
        self.writes = self._counter(
            "wireguard_writes", "Preshared keys written.", "interface", "event"
        )
        self.strays = self._counter(
            "wireguard_stray_datagrams", "Datagrams that failed authentication.", "interface"
        )
        tunnel = "interface", "peer"
        self._fresh = self._gauge("wireguard_fresh", "1 while rotation keeps up.", *tunnel)
        self._age = self._gauge("wireguard_key_age_seconds", "Absent while closed.", *tunnel)
        self._handshake = self._gauge(
            "wireguard_handshake", "1 if there was a handshake since the key went in.", *tunnel
        )

    def render(self, tunnels: Iterable[Row]) -> bytes:
        now = time.time()
        self._age.clear()
        for row in tunnels:
            self._fresh.labels(row.interface, row.peer).set(row.state(now) == "fresh")
            self._handshake.labels(row.interface, row.peer).set(row.handshake)
            if (age := row.key_age(now)) is not None:
                self._age.labels(row.interface, row.peer).set(age)
        return generate_latest(self._registry)

    def _counter(self, name: str, summary: str, *labels: str) -> Counter:
        return Counter(f"ska_agent_{name}", summary, labels, registry=self._registry)

    def _gauge(self, name: str, summary: str, *labels: str) -> Gauge:
        return Gauge(f"ska_agent_{name}", summary, labels, registry=self._registry)
