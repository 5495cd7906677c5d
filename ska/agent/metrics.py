"""Prometheus metrics. No label takes its value from a request."""

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector, generate_latest


class Metrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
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
        self.writes = self._counter(
            "wireguard_writes", "Preshared keys written.", "interface", "event"
        )
        self.strays = self._counter(
            "wireguard_stray_datagrams", "Datagrams that failed authentication.", "interface"
        )
        tunnel = "interface", "peer"
        self.fresh = self._gauge(
            "wireguard_fresh", "1 while the key is refreshed in time.", *tunnel
        )
        self.key_age = self._gauge("wireguard_key_age_seconds", "Absent while closed.", *tunnel)
        self.handshake = self._gauge(
            "wireguard_handshake", "1 if there was a handshake since the key went in.", *tunnel
        )

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def _counter(self, name: str, summary: str, *labels: str) -> Counter:
        return Counter(f"ska_agent_{name}", summary, labels, registry=self._registry)

    def _gauge(self, name: str, summary: str, *labels: str) -> Gauge:
        return Gauge(f"ska_agent_{name}", summary, labels, registry=self._registry)
