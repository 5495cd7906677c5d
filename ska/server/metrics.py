"""Prometheus metrics. Workers count in memory and report to their parent, which serves the sums.

Nothing is on disk, so a full disk or `kill -9` leaves counting and serving as they are.
"""

import bisect
import json
import os
import socket
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING

from ska.errors import SkaError
from ska.server import directory
from ska.server.config import Address, Config

if TYPE_CHECKING:
    from prometheus_client import Metric

BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
# A worker that has been silent for this long is gone or stuck.
_SILENCE_SECONDS = 3
_MAX_REPORT_BYTES = 256 * 1024

# Each of these is answered from an index.
_COUNTS = (
    "devices",
    "devices WHERE status <> 'revoked'",
    "devices WHERE status = 'invited'",
    "devices WHERE status = 'suspended'",
    "links",
    "audit",
)


class Tally:
    """What one worker has counted since its last report. Labels never come from a client."""

    def __init__(self, channel: socket.socket | None) -> None:
        self._channel = channel
        self._lock = threading.Lock()
        self._counts: dict[tuple[str, str, int], list[float]] = {}
        self._dropped = 0

    def count(self, operation: str, outcome: str, seconds: float) -> None:
        if self._channel:
            key = operation, outcome, bisect.bisect_left(BUCKETS, seconds)
            with self._lock:
                totals = self._counts.setdefault(key, [0, 0])
                totals[0] += 1
                totals[1] += seconds

    def report(self, connections: int, dropped: int) -> None:
        if self._channel:
            # If the parent is behind, the counts wait for the next report.
            with self._lock, suppress(OSError):
                self._dropped += dropped
                rows = [(*key, *totals) for key, totals in self._counts.items()]
                report = json.dumps([os.getpid(), connections, self._dropped, rows])
                self._channel.send(report.encode(), socket.MSG_DONTWAIT)
                self._counts, self._dropped = {}, 0


@contextmanager
def exported(path: Path, config: Config, address: Address | None) -> Iterator[socket.socket | None]:
    """Serve metrics at `address`, if there is one. Yield the channel for each worker's `Tally`."""
    if address is None:
        yield None
        return
    from prometheus_client import CollectorRegistry, start_http_server

    collector, registry = _Collector(path, config), CollectorRegistry()
    registry.register(collector)
    ours, theirs = socket.socketpair(type=socket.SOCK_DGRAM)
    threading.Thread(target=collector.receive, args=(ours,), daemon=True).start()
    http, _ = start_http_server(address.port, address.host, registry)
    with http, theirs:
        try:
            yield theirs
        finally:
            http.shutdown()


class _Collector:
    def __init__(self, path: Path, config: Config) -> None:
        self._path = path
        self._config = config
        self._lock = threading.Lock()
        self._scraping = threading.Lock()
        self._requests: Counter[tuple[str, str]] = Counter()
        self._buckets: dict[str, list[int]] = {}
        self._seconds: dict[str, float] = {}
        self._dropped = 0
        self._workers: dict[int, tuple[float, int]] = {}

    def receive(self, channel: socket.socket) -> None:
        while True:
            pid, connections, dropped, rows = json.loads(channel.recv(_MAX_REPORT_BYTES))
            with self._lock:
                self._workers = self._live_workers() | {pid: (time.monotonic(), connections)}
                self._dropped += dropped
                for operation, outcome, bucket, count, seconds in rows:
                    self._requests[operation, outcome] += count
                    self._buckets.setdefault(operation, [0] * (len(BUCKETS) + 1))[bucket] += count
                    self._seconds[operation] = self._seconds.get(operation, 0) + seconds

    def collect(self) -> "list[Metric]":
        with self._lock:
            of_workers = list(self._of_workers())
        with self._scraping:
            return [*of_workers, *self._of_store()]

    def _live_workers(self) -> dict[int, tuple[float, int]]:
        since = time.monotonic() - _SILENCE_SECONDS
        return {pid: report for pid, report in self._workers.items() if report[0] > since}

    def _of_workers(self) -> "Iterator[Metric]":
        from prometheus_client import core

        requests = core.CounterMetricFamily(
            "ska_requests", "Requests answered.", labels=["operation", "outcome"]
        )
        for labels, count in sorted(self._requests.items()):
            requests.add_metric(labels, count)
        yield requests
        seconds = core.HistogramMetricFamily(
            "ska_request_seconds", "Time from a request's head to its answer.", labels=["operation"]
        )
        bounds = [*(str(float(bound)) for bound in BUCKETS), "+Inf"]
        for operation, counts in sorted(self._buckets.items()):
            buckets = list(zip(bounds, accumulate(counts), strict=True))
            seconds.add_metric([operation], buckets, self._seconds[operation])
        yield seconds
        workers = self._live_workers().values()
        yield core.GaugeMetricFamily("ska_workers", "Workers that are running.", len(workers))
        connections = sum(count for _, count in workers)
        yield core.GaugeMetricFamily("ska_connections", "Open connections.", connections)
        yield core.CounterMetricFamily(
            "ska_connections_dropped", "Connections closed over max_connections.", self._dropped
        )

    def _of_store(self) -> "Iterator[Metric]":
        from prometheus_client.core import GaugeMetricFamily as Gauge

        try:
            with (
                closing(directory.open_database(self._path, self._config)) as database,
                database.reading() as cursor,
            ):
                counts = ", ".join(f"(SELECT COUNT(*) FROM {rows})" for rows in _COUNTS)
                [(total, named, invited, suspended, links, events)] = cursor.query(
                    f"SELECT {counts}"
                )
        except SkaError:
            yield Gauge("ska_store_up", "Whether the store can be read.", 0)
            return
        yield Gauge("ska_store_up", "Whether the store can be read.", 1)
        devices = Gauge("ska_devices", "Devices and invites.", labels=["status"])
        devices.add_metric(["active"], named - invited - suspended)
        devices.add_metric(["invited"], invited)
        devices.add_metric(["revoked"], total - named)
        devices.add_metric(["suspended"], suspended)
        yield devices
        yield Gauge("ska_links", "Uncollected offers, and links to the server.", links)
        yield Gauge("ska_audit_rows", "Rows in the audit log.", events)
