"""What each thing that a device does all day costs an otherwise idle server."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from bench.errors import BenchError
from bench.fleet.load import PREFIX
from bench.fleet.nodes import Nodes
from bench.fleet.shard import Ageing
from ska import Device
from ska.device.api import REKEY_SECONDS

WORK = {
    "watch": "A watch, held and answered",
    "sync": "A sync, on a new connection",
    "rekey": "A rekey, beyond the sync that it follows",
    "renewal": "A renewal, with its fetch and the syncs of both ends",
}


def measure(nodes: Nodes, token: Path, homes: Path, count: int) -> dict[str, float]:
    """Return the server's CPU for each, in milliseconds, from `count` devices of its own."""
    clock, names = Ageing(), [f"{PREFIX}-probe{number}" for number in range(count)]
    with ExitStack() as stack:
        devices = [
            stack.enter_context(Device.enroll(token, homes / name, name=name, clock=clock))
            for name in names
        ]
        pairs = list(zip(devices, [*devices[1:], devices[0]], strict=True))
        for pair in pairs:
            _renew(*pair)
        costs = {"watch": _watches(nodes, devices)}
        costs["sync"] = _each(nodes, [partial(_sync, each) for each in devices])
        clock.age += nodes.server.config.link_lifetime / 3
        costs["renewal"] = _each(nodes, [partial(_renew, *pair) for pair in pairs])
        clock.age += REKEY_SECONDS
        costs["rekey"] = _each(nodes, [partial(_sync, each) for each in devices]) - costs["sync"]
    return costs


def _each(nodes: Nodes, jobs: Sequence[Callable[[], object]]) -> float:
    before = nodes.cpu_ms()
    for job in jobs:
        job()
    return (nodes.cpu_ms() - before) / len(jobs)


def _sync(device: Device) -> None:
    device.close()
    device.sync()


def _renew(issuer: Device, collector: Device) -> None:
    issuer.close()
    issuer.renew(collector.name, insist=True)
    _sync(collector)
    issuer.sync()


def _watches(nodes: Nodes, devices: Sequence[Device]) -> float:
    """A change of groups ends the watches, which costs what their time running out does."""
    names, spent = [each.name for each in devices], 0.0
    with ThreadPoolExecutor(len(devices)) as pool:
        # The first round opens the connections, which an agent keeps.
        for change in nodes.server.group_add, nodes.server.group_remove:
            for _ in range(2):
                list(pool.map(Device.sync, devices))
            before, deadline = nodes.cpu_ms(), time.monotonic() + 30
            watches = pool.map(Device.watch, devices)
            while nodes.readings()["watches"] < len(devices):
                if time.monotonic() > deadline:
                    raise BenchError("the key server does not hold the watches; see its log")
                time.sleep(0.3)
            change("probes", names)
            list(watches)
            spent = nodes.cpu_ms() - before
    return spent / len(devices)
