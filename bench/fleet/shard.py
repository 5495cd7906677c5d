"""One process of the load: some devices, each under the agent's own upkeep."""

import asyncio
import gc
import logging
import math
import os
import random
import resource
import signal
import sys
import threading
import time
from collections.abc import Sequence
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import uvloop

from bench.errors import BenchError
from ska import Device, SkaError
from ska.agent.links import WAIT_SECONDS, Prospects
from ska.agent.metrics import Metrics
from ska.agent.upkeep import Upkeep
from ska.common.clock import Clock
from ska.common.threads import in_thread
from ska.device.api import REKEY_SECONDS

_STACK_BYTES = 512 * 1024
# Of a rekey's period. From this age on, links are due for renewal.
_OLDEST = 0.94


class Member(NamedTuple):
    name: str
    peer: str = ""
    """The device to which it issues."""


class Ageing(Clock):
    """The clock of a device that has been running for `age` seconds more than it seems."""

    age = 0.0

    def boot(self) -> tuple[str, float]:
        boot, up = super().boot()
        return boot, up + self.age


class Keys(NamedTuple):
    agreed: int
    failures: list[str]


class Shard:
    """Its public methods are the commands that its process takes."""

    def __init__(self, homes: Path, members: Sequence[Member], speed: float) -> None:
        self._homes, self._members, self._period = homes, members, REKEY_SECONDS / speed
        self._devices: dict[str, Device] = {}
        self._clocks = {member.name: Ageing() for member in members}
        self._prospects: dict[str, Prospects] = {}
        self._heard: dict[str, float] = {}
        self._tasks: list[asyncio.Task[None]] = []
        self._spared: set[str] = set()
        self._keys: set[bytes] = set()
        self._failures: list[str] = []
        self._agreed = 0

    async def enrol(self, token: Path) -> None:
        """Enrol each device, and open its link. A peer in another process has enrolled already."""
        for name, peer in self._members:
            device = Device.enroll(token, self._homes / name, name=name, clock=self._clocks[name])
            device.rekey_every, self._devices[name] = self._period, device
            if peer:
                device.renew(peer)
                if collector := self._devices.get(peer):
                    collector.sync()

    async def sync(self, name: str) -> None:
        """Fetch all that waits, however long that takes."""
        with Device.open(self._homes / name, timeout=3600) as device:
            device.sync()

    async def start(self) -> None:
        """Start each upkeep once the one before has synced."""
        metrics = Metrics()
        for name, _ in self._members:
            # All were enrolled just now, but a real fleet's rekeys and renewals are spread out.
            self._clocks[name].age = random.uniform(0, _OLDEST * self._period)  # noqa: S311
            prospects = self._prospects[name] = Prospects()
            synced = asyncio.Event()
            prospects.on_sync = synced.set
            prospects.listeners.add(partial(self._hear, name))
            upkeep = Upkeep(self._devices[name], prospects, metrics, look_every=math.inf)
            self._tasks.append(asyncio.create_task(upkeep.run()))
            await asyncio.wait_for(synced.wait(), 300)
        gc.freeze()

    async def ask_for_keys(self, rate: float) -> None:
        self._tasks.append(asyncio.create_task(self._consume(rate)))

    async def spare(self, names: Sequence[str]) -> None:
        """Ask for no more keys of these, which are about to be revoked."""
        self._spared.update(names)

    async def keys(self) -> Keys:
        """Return what became of the requests since the last call."""
        keys, self._agreed, self._failures = Keys(self._agreed, self._failures), 0, []
        return keys

    async def heard(self, revoked: str) -> list[float]:
        """Return when each device here that has ended its links with `revoked` did so."""
        return [
            at
            for name, at in self._heard.items()
            if name != revoked and revoked in self._prospects[name].refusals
        ]

    async def troubles(self) -> list[str]:
        """Return why devices that are not revoked cannot sync."""
        for task in self._tasks:
            if task.done():
                task.result()
        return [
            each.outage
            for name, each in self._prospects.items()
            if each.outage and name not in self._spared
        ]

    def _hear(self, name: str) -> None:
        self._heard[name] = time.monotonic()

    async def _consume(self, rate: float) -> None:
        pairs = [each for each in self._members if each.peer in self._devices]
        async with asyncio.TaskGroup() as requests:
            while pairs:
                await asyncio.sleep(random.expovariate(rate))
                requests.create_task(self._request(random.choice(pairs)))  # noqa: S311

    async def _request(self, pair: Member) -> None:
        failure = await in_thread(self._agree, *pair)
        if self._spared.isdisjoint(pair):
            self._agreed += not failure
            self._failures += filter(None, [failure])

    def _agree(self, issuer: str, collector: str) -> str:
        """Ask as an agent does for its consumers, and return what went wrong."""
        began = time.monotonic()
        try:
            [issued] = self._devices[issuer].sessions(collector, 1, renew=False)
            key = self._devices[collector].collect(issuer, issued.id).reveal()
        except SkaError as error:
            return str(error).replace(issuer, "NAME").replace(collector, "NAME")
        if key != issued.reveal() or key in self._keys:
            return "the key differs between the ends, or was given before"
        self._keys.add(key)
        return "too slow for a consumer" if time.monotonic() - began > WAIT_SECONDS else ""


def serve(channel: Connection, homes: Path, members: Sequence[Member], speed: float) -> None:
    """Take commands until the channel closes."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    threading.stack_size(_STACK_BYTES)
    # Or hundreds of threads that wait for the interpreter would each wake 200 times a second.
    sys.setswitchinterval(0.5)
    logging.disable()
    uvloop.run(_obey(channel, Shard(homes, members, speed)))


async def _obey(channel: Connection, shard: Shard) -> None:
    while True:
        try:
            command, arguments = await in_thread(channel.recv)
        except EOFError:
            os._exit(0)
        try:
            outcome = await getattr(shard, command)(*arguments)
        except (SkaError, OSError) as error:
            outcome = BenchError(f"{command}: {error or type(error).__name__}")
        channel.send(outcome)
