"""`ska agent`: starting the parts in a safe order, and stopping them."""

import asyncio
import ipaddress
import logging
import os
import signal
import socket
from contextlib import AsyncExitStack, suppress
from functools import partial

from ska.agent.config import Config
from ska.agent.consumers.certificates import Consumers
from ska.agent.consumers.handlers import Handlers
from ska.agent.consumers.keys import Keys
from ska.agent.folder import Folder
from ska.agent.links import Prospects, uptime
from ska.agent.metrics import Metrics
from ska.agent.monitoring import Monitor
from ska.agent.outputs.wireguard import closing, report
from ska.agent.outputs.wireguard.keeper import Keeper
from ska.agent.outputs.wireguard.report import Report, Row
from ska.agent.upkeep import Upkeep
from ska.common import addresses
from ska.common.listener import MONITORING_CONNECTIONS, Listener
from ska.common.logs import log
from ska.common.threads import in_thread
from ska.device import Device
from ska.errors import SkaError
from ska.protocol.sync import Output

_REPORT_SECONDS = 0.25
_IDLE_SECONDS = 300
_STOP_SECONDS = 2
_MAX_CONNECTIONS = 4096
_LOCAL_HOSTS = ("localhost", "127.0.0.1", "::1")


class Agent:
    """Run it only while holding `Folder.claim`."""

    def __init__(self, device: Device, config: Config) -> None:
        self._device = device
        self._config = config
        self._folder = Folder(device.home)
        self._metrics = Metrics()
        device.rekey_every = config.rekey_every
        prospects = Prospects()
        self._keepers = [
            Keeper(each, device, prospects, self._metrics) for each in config.wireguard
        ]
        peers = (peer.name for each in config.wireguard for peer in each.peers)
        self._upkeep = Upkeep(device, prospects, self._metrics)
        self._upkeep.want(peers)
        self._stop = asyncio.Event()

    def problems(self) -> list[str]:
        return [keeper.problem for keeper in self._keepers if keeper.problem]

    def tunnels(self) -> list[Row]:
        return [row for keeper in self._keepers for row in keeper.rows()]

    async def run(self) -> None:
        """Serve until a signal comes. However this ends, the tunnels are closed."""
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, self._stop.set)
        async with AsyncExitStack() as stack:
            try:
                # All of them, so that one missing interface leaves no other open.
                starts = (keeper.start() for keeper in self._keepers)
                for error in await asyncio.gather(*starts, return_exceptions=True):
                    if error:
                        raise error
                # On disk before any real key is in, so that `--close` knows of them all.
                first = Report(self.tunnels(), stopped=not self._keepers)
                report.save(self._folder, first, spare=True)
                await self._listen(stack)
                await self._serve()
            finally:
                for keeper in self._keepers:
                    keeper.stop()
                if rows := self.tunnels():
                    closing.close(self._folder, rows)
        log("stopped")

    async def _listen(self, stack: AsyncExitStack) -> None:
        config, consumers = self._config, Consumers(self._folder, self._device.name)
        hosts = dict.fromkeys((*_LOCAL_HOSTS, config.listen.host, *config.hosts))
        context = consumers.server_context([h for h in hosts if h not in ("0.0.0.0", "::")])  # noqa: S104
        monitor = Monitor(self._device, self._metrics, self).answer
        handlers = Handlers(Keys(self._device, self._metrics), consumers, self._metrics, monitor)
        listen = partial(Listener, idle=_IDLE_SECONDS, grace=_STOP_SECONDS)
        # Most descriptors stay free: with none, `wg` cannot run, and no tunnel could be closed.
        most = min(os.sysconf("SC_OPEN_MAX") // 4, _MAX_CONNECTIONS)
        sock = addresses.bind(config.listen, "with --listen")
        await stack.enter_async_context(listen(sock, handlers.answer, context, limit=most))
        if config.metrics:
            sock = addresses.bind(config.metrics, "with --metrics")
            most = min(most, MONITORING_CONNECTIONS)
            await stack.enter_async_context(listen(sock, monitor, None, limit=most))
        tunnels = len(self.tunnels())
        log("listening", device=self._device.name, address=str(config.listen), tunnels=tunnels)
        if not _is_loopback(config.listen.host):
            log(
                "keys reach consumers under classical TLS; keep that network where nobody records",
                logging.WARNING,
            )

    async def _serve(self) -> None:
        upkeep = asyncio.create_task(self._upkeep.run())
        writers = [asyncio.create_task(keeper.run()) for keeper in self._keepers]
        writers.append(asyncio.create_task(self._report()))
        _tell_systemd("READY=1")
        # None of them ends but by a signal or a bug, and either stops them all.
        done, _ = await asyncio.wait([upkeep, *writers], return_when=asyncio.FIRST_COMPLETED)
        self._stop.set()
        upkeep.cancel()
        for keeper in self._keepers:
            keeper.stop()
        # Not cancelled: a write that was under way would land after the closing one.
        await asyncio.wait(writers)
        for task in done:
            task.result()

    async def _report(self) -> None:
        saved, failed = self.tunnels(), False
        while not self._stop.is_set():
            _tell_systemd("WATCHDOG=1")
            rows = self.tunnels()
            self._upkeep.report(_by_peer(rows))
            if rows != saved:
                try:
                    await in_thread(report.save, self._folder, Report(rows, stopped=False))
                    saved, failed = rows, False
                except SkaError as error:
                    if not failed:
                        log(str(error), logging.ERROR)
                    failed = True
            with suppress(TimeoutError):
                async with asyncio.timeout(_REPORT_SECONDS if self._keepers else 5):
                    await self._stop.wait()


def _by_peer(rows: list[Row]) -> dict[str, tuple[Output, ...]]:
    found: dict[str, tuple[Output, ...]] = {}
    for row in rows:
        output = Output("wireguard", row.interface, row.state(uptime()), row.problem)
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
