"""`/health` and `/metrics`. Health looks at the home when asked, so it is never out of date."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Protocol

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from ska.agent.folder import Folder
from ska.agent.links import WAIT_SECONDS, uptime
from ska.agent.metrics import Metrics
from ska.agent.outputs.report import Row
from ska.common import files
from ska.common.threads import Shared
from ska.device import Device
from ska.device.home.folder import Home
from ska.errors import SkaError

# Longer than a command holds a lock while the key server answers.
_LOCK_SECONDS = 3


class Watched(Protocol):
    def problems(self) -> list[str]: ...

    def tunnels(self) -> list[Row]: ...


class Monitor:
    def __init__(self, device: Device, metrics: Metrics, agent: Watched) -> None:
        self._metrics = metrics
        self._agent = agent
        self._home = device.home
        self._inspection = Shared(lambda: list(_inspect(device)))
        self._status = Shared(device.status)

    async def answer(self, request: web.BaseRequest) -> web.Response:
        if request.path == "/metrics":
            await self._read_status()
            return web.Response(
                body=self._render(), headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4}
            )
        reply = partial(web.json_response, headers={"Cache-Control": "no-store"})
        if request.path != "/health":
            return reply({"message": "no such path; use /health or /metrics"}, status=404)
        try:
            found = await self._inspection.result(WAIT_SECONDS)
        except TimeoutError:
            found = [f"{self._home} cannot be read in {WAIT_SECONDS} s; check its disk and locks"]
        if problems := list(dict.fromkeys([*found, *self._agent.problems()])):
            return reply({"status": "failing", "problems": problems}, status=503)
        return reply({"status": "ok"})

    async def _read_status(self) -> None:
        """A home that cannot be read shows in the health, and as a sync that grows old."""
        with suppress(SkaError, TimeoutError):
            status, metrics = await self._status.result(_LOCK_SECONDS), self._metrics
            metrics.keyed_at.set(status.keyed_at)
            metrics.synced_at.set(status.synced_at or 0)
            metrics.clock_offset.set(status.clock_offset or 0)
            metrics.links_run_out_at.set(status.links_run_out_at or math.inf)

    def _render(self) -> bytes:
        metrics, now = self._metrics, uptime()
        for kind in metrics.outputs.values():
            for gauge in (kind.fresh, kind.key_age, kind.in_use, kind.problem):
                gauge.clear()
        for row in self._agent.tunnels():
            kind = metrics.outputs[row.kind]
            kind.fresh.labels(row.name, row.who).set(row.state(now) == "fresh")
            kind.in_use.labels(row.name, row.who).set(row.in_use)
            kind.problem.labels(row.name, row.who).set(bool(row.problem))
            if (age := row.key_age(now)) is not None:
                kind.key_age.labels(row.name, row.who).set(age)
        return metrics.render()


def _inspect(device: Device) -> Iterator[str]:
    home, folder = Home(device.home), Folder(device.home)
    checks: list[Callable[[], list[str] | None]] = [
        *(partial(_check_lock, path) for path in (home.state, home.path, folder.path)),
        lambda: device.status().problems,
        folder.problems,
        partial(files.probe, home.state),
    ]
    for check in checks:
        try:
            yield from check() or ()
        except SkaError as error:
            yield str(error)
            if isinstance(error, files.LockHeld):
                # The rest would wait for the same lock.
                return


def _check_lock(path: str) -> None:
    """Raise `LockHeld` if another process keeps it. This one's calls end by themselves."""
    try:
        if not files.held_here(path):
            with files.Locked(path, _LOCK_SECONDS):
                pass
    except files.LockHeld:
        if not files.held_here(path):
            raise
