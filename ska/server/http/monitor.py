"""The metrics port: the sums of the workers' counts, the store's size, and the node's health."""

import asyncio
import json
import socket
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from itertools import accumulate

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from ska.common import listener
from ska.common.threads import Shared
from ska.errors import SkaError
from ska.server.directory import Directory
from ska.server.http.health import STATUSES, Health
from ska.server.http.metrics import BUCKETS, SERIES, Report

# A worker that has been silent for this long is gone or stuck.
_SILENCE_SECONDS = 3
_STORE_SECONDS = 5
_MAX_REPORT_BYTES = 256 * 1024
_TROUBLES = {
    listener.DROPPED: ("ska_connections_dropped", "Connections closed over max_connections."),
    listener.FAILED_HANDSHAKE: ("ska_handshakes_failed", "TLS handshakes that failed."),
    listener.BAD_REQUEST: ("ska_requests_unreadable", "Requests that were not valid HTTP."),
}


@asynccontextmanager
async def serving(directory: Directory, sock: socket.socket) -> AsyncIterator[socket.socket]:
    """Yield the channel for each worker's `Tally`."""
    monitor, loop = _Monitor(directory), asyncio.get_running_loop()
    ours, theirs = socket.socketpair(type=socket.SOCK_DGRAM)
    limit, idle = listener.MONITORING_CONNECTIONS, directory.config.client_timeout
    with ours, theirs:
        loop.add_reader(
            ours, lambda: monitor.add(Report(*json.loads(ours.recv(_MAX_REPORT_BYTES))))
        )
        try:
            async with listener.Listener(
                sock, monitor.answer, None, limit=limit, idle=idle, grace=0
            ):
                yield theirs
        finally:
            loop.remove_reader(ours)


class _Monitor:
    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._health = Health(directory)
        self._sizes = Shared(self._of_store)
        self._stored: list[Metric] = []
        self._status = ""
        self._started = time.time()
        self._requests = Counter(dict.fromkeys(SERIES, 0))
        self._troubles: Counter[str] = Counter()
        self._buckets = {operation: [0] * (len(BUCKETS) + 1) for operation, _ in SERIES}
        self._seconds = dict.fromkeys(self._buckets, 0.0)
        self._workers: dict[int, tuple[float, Report]] = {}

    def add(self, report: Report) -> None:
        self._workers = self._live_workers() | {report.pid: (time.monotonic(), report)}
        self._troubles.update(report.troubles)
        for operation, outcome, bucket, count, seconds in report.requests:
            self._requests[operation, outcome] += count
            self._buckets[operation][bucket] += count
            self._seconds[operation] += seconds

    async def answer(self, request: web.BaseRequest) -> web.Response:
        idle = [] if self._live_workers() else ["no worker is serving; see the server's log"]
        if request.path == "/health":
            return await self._health.answer(idle)
        if request.path != "/metrics":
            return web.Response(status=404, text="no such path; use /metrics or /health\n")
        self._stored, (self._status, _) = await asyncio.gather(
            self._read_store(), self._health.check(idle)
        )
        headers = {"Content-Type": CONTENT_TYPE_PLAIN_0_0_4}
        return web.Response(body=generate_latest(self), headers=headers)

    def collect(self) -> Iterator[Metric]:
        requests = CounterMetricFamily(
            "ska_requests", "Requests answered.", labels=["operation", "outcome"]
        )
        for labels, count in sorted(self._requests.items()):
            requests.add_metric(labels, count)
        yield requests
        seconds = HistogramMetricFamily(
            "ska_request_seconds", "Time from a request's head to its answer.", labels=["operation"]
        )
        bounds = [*(str(float(bound)) for bound in BUCKETS), "+Inf"]
        for operation, counts in sorted(self._buckets.items()):
            buckets = list(zip(bounds, accumulate(counts), strict=True))
            seconds.add_metric([operation], buckets, self._seconds[operation])
        yield seconds
        workers = self._live_workers().values()
        yield GaugeMetricFamily("ska_workers", "Workers that are running.", len(workers))
        connections = sum(report.connections for _, report in workers)
        yield GaugeMetricFamily("ska_connections", "Open connections.", connections)
        watches = sum(report.watches for _, report in workers)
        yield GaugeMetricFamily("ska_watches", "Watches that wait for news.", watches)
        for trouble, (name, summary) in _TROUBLES.items():
            yield CounterMetricFamily(name, summary, self._troubles[trouble])
        yield GaugeMetricFamily("ska_started_timestamp_seconds", "The start.", self._started)
        health = GaugeMetricFamily("ska_health", "1 for what /health says.", labels=["status"])
        for status in STATUSES:
            health.add_metric([status], status == self._status)
        yield health
        yield GaugeMetricFamily(
            "ska_store_up", "Whether the store can be read.", bool(self._stored)
        )
        yield from self._stored

    async def _read_store(self) -> list[Metric]:
        with suppress(TimeoutError):
            return await self._sizes.result(_STORE_SECONDS)
        return []

    def _live_workers(self) -> dict[int, tuple[float, Report]]:
        since = time.monotonic() - _SILENCE_SECONDS
        return {pid: report for pid, report in self._workers.items() if report[0] > since}

    def _of_store(self) -> list[Metric]:
        try:
            with self._directory.store.reading() as records:
                counts = records.devices.counts() | {"waiting": records.rejoins.rows.count()}
                halted = bool(records.decisions.meta().halted)
                links, events = records.links.rows.count(), records.audit.rows.count()
        except SkaError:
            return []
        devices = GaugeMetricFamily("ska_devices", "Devices and invites.", labels=["status"])
        for status, count in sorted(counts.items()):
            devices.add_metric([status], count)
        return [
            devices,
            GaugeMetricFamily("ska_halted", "Whether the server waits for `ska confirm`.", halted),
            GaugeMetricFamily("ska_links", "Offers and links that the server knows of.", links),
            GaugeMetricFamily("ska_audit_rows", "Rows in the audit log.", events),
        ]
