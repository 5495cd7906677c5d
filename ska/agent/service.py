"""`ska agent`: starting the parts in a safe order, and stopping them."""

import asyncio
import ipaddress
import logging
import os
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from functools import partial

from ska.agent import control
from ska.agent.config import Config
from ska.agent.consumers.credentials import Consumers
from ska.agent.consumers.handlers import Handlers
from ska.agent.consumers.keys import Keys
from ska.agent.directory import Directory
from ska.agent.folder import Folder
from ska.agent.links import Prospects, uptime
from ska.agent.metrics import Metrics
from ska.agent.monitoring import Monitor
from ska.agent.outputs.keeper import Surroundings
from ska.agent.outputs.keepers import Keepers
from ska.agent.outputs.report import Row
from ska.agent.upkeep import Upkeep
from ska.common import addresses
from ska.common.listener import MONITORING_CONNECTIONS, Listener
from ska.common.logs import log
from ska.common.threads import in_thread
from ska.common.waiting import is_set_within
from ska.device import Device
from ska.errors import SkaError, Unavailable
from ska.protocol.sync import Output

# A report costs in step with its rows, so a hub makes fewer.
_REPORT_SECONDS, _ROWS_PER_SECOND = (1, 5), 20
_IDLE_SECONDS = 300
_STOP_SECONDS = 2
_MAX_CONNECTIONS = 4096
_LOCAL_HOSTS = ("localhost", "127.0.0.1", "::1")


class Agent:
    """Make it in the event loop, and run it only while holding `Folder.claim`."""

    def __init__(self, device: Device, read_config: Callable[[], Config]) -> None:
        self._device = device
        self._read_config = read_config
        self._config = read_config()
        self._folder = Folder(device.home)
        self._metrics = Metrics()
        prospects = Prospects()
        self._upkeep = Upkeep(device, prospects, self._metrics)
        self._directory = Directory(device, prospects)
        around = Surroundings(device, device.gate_key(), prospects, self._directory, self._metrics)
        self._keepers = Keepers(around)
        self._monitor = Monitor(device, self._metrics, self).answer
        self._keys = Keys(device, self._metrics)
        self._listeners = AsyncExitStack()
        self._changing = asyncio.Lock()
        self._stop = asyncio.Event()
        self._started = False

    def problems(self) -> list[str]:
        return [*self._keepers.problems(), *self._directory.alarms.values()]

    def tunnels(self) -> list[Row]:
        return self._keepers.rows()

    async def run(self) -> None:
        """Serve until a signal comes. However this ends, the outputs are closed."""
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, self._stop.set)
        async with self._listeners:
            try:
                await self._keepers.prepare(self._config.outputs)
                await self._listen(self._config)
                self._started = True
                await self._apply(self._config)
                async with control.serving(self._folder, self._reload):
                    await self._serve()
            finally:
                await self._close(failing=sys.exception() is not None)
        log("stopped")

    async def _close(self, *, failing: bool) -> None:
        async with self._changing:
            self._stop.set()
            try:
                await self._keepers.close(self._config.outputs)
            except SkaError as error:
                if not failing:
                    raise
                # The first fault is the cause, and is what the command ends with.
                if self._started:
                    log("cannot close an output", logging.ERROR, reason=str(error))

    async def _reload(self) -> None:
        async with self._changing:
            if self._stop.is_set():
                raise Unavailable("the agent is stopping; start it again")
            try:
                config = await in_thread(self._read_config)
                await self._keepers.prepare(config.outputs)
                await self._listen_anew(config)
            except SkaError as error:
                self._keepers.tidy()
                log("cannot reload, so the old settings stay", logging.ERROR, reason=str(error))
                raise
            await self._apply(config)
        log("reloaded", tunnels=len(self.tunnels()))

    async def _apply(self, config: Config) -> None:
        self._config, self._device.rekey_every = config, config.rekey_every
        await self._keepers.apply(config.outputs)
        self._keepers.tidy()
        with suppress(SkaError):  # `_report` says so if it lasts.
            await self._keepers.record(spare=True)

    async def _listen_anew(self, config: Config) -> None:
        old = self._config
        if (config.listen, config.hosts, config.metrics) == (old.listen, old.hosts, old.metrics):
            return
        # The old addresses go first, as the new may overlap them.
        await self._listeners.aclose()
        try:
            await self._listen(config)
        except SkaError:
            await self._listeners.aclose()
            await self._listen(old)
            raise

    async def _listen(self, config: Config) -> None:
        consumers, enter = (
            Consumers(self._folder, self._device.name),
            self._listeners.enter_async_context,
        )
        hosts = dict.fromkeys((*_LOCAL_HOSTS, config.listen.host, *config.hosts))
        tls = consumers.chooser([h for h in hosts if h not in ("0.0.0.0", "::")])  # noqa: S104
        handlers = Handlers(self._keys, consumers, self._metrics, self._monitor)
        listen = partial(Listener, idle=_IDLE_SECONDS, grace=_STOP_SECONDS)
        # Most descriptors stay free: with none, `wg` cannot run, and no tunnel could be closed.
        most = min(os.sysconf("SC_OPEN_MAX") // 4, _MAX_CONNECTIONS)
        sock = addresses.bind(config.listen, "with --listen")
        door = await enter(listen(sock, handlers.answer, tls, limit=most))
        door.troubles = self._metrics.troubles
        if config.metrics:
            sock = addresses.bind(config.metrics, "with --metrics")
            await enter(listen(sock, self._monitor, None, limit=min(most, MONITORING_CONNECTIONS)))
        log("listening", device=self._device.name, address=str(config.listen))
        if not _is_loopback(config.listen.host):
            log(
                "consumers with certificates get keys under classical TLS; give them PSKs, "
                "or keep that network where nobody records",
                logging.WARNING,
            )

    async def _serve(self) -> None:
        work = (
            self._report(),
            self._upkeep.run(),
            self._directory.run(),
            self._keepers.finish_closing(),
        )
        tasks: list[asyncio.Future[None]] = [*map(asyncio.create_task, work), self._keepers.crashed]
        _tell_systemd("READY=1")
        # None of them ends but by a signal or a bug, and either stops them all.
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        self._stop.set()
        for task in tasks[1:]:
            task.cancel()
        await tasks[0]
        for task in done:
            task.result()

    async def _report(self) -> None:
        failed = False
        while not self._stop.is_set():
            _tell_systemd("WATCHDOG=1")
            outputs = _by_peer(rows := self.tunnels())
            self._upkeep.want(outputs)
            self._upkeep.report(outputs)
            try:
                # A reload has recorded outputs that it has yet to start.
                if not self._changing.locked():
                    await self._keepers.record()
                failed = False
            except SkaError as error:
                if not failed:
                    log(str(error), logging.ERROR)
                failed = True
            await is_set_within(self._stop, _report_pause(rows))


async def serve(device: Device, read_config: Callable[[], Config]) -> None:
    await Agent(device, read_config).run()


def _report_pause(rows: list[Row]) -> float:
    """Never so long that `ska status` would take a key that came in time for an overdue one."""
    least, most = _REPORT_SECONDS
    return min(max(least, len(rows) / _ROWS_PER_SECOND), most, *(row.slack / 3 for row in rows))


def _by_peer(rows: list[Row]) -> dict[str, tuple[Output, ...]]:
    found: dict[str, tuple[Output, ...]] = {}
    now = uptime()
    for row in (row for row in rows if row.peer):
        output = Output(row.kind, row.name, row.state(now), row.problem)
        found[row.peer] = (*found.get(row.peer, ()), output)
    return found


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _tell_systemd(state: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notifier:
            abstract = "\0" + address[1:] if address.startswith("@") else address
            notifier.sendto(state.encode(), socket.MSG_DONTWAIT, abstract)
