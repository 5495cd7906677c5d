"""`bench agent`: keys issued at one agent and collected at another, over mutual TLS."""

import argparse
import asyncio
import json
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import uvloop

from bench import options, stats, view
from bench.errors import BenchError
from bench.results import Cell
from bench.session import Session
from ska import Device
from ska.agent.consumers.keys import MAX_PER_REQUEST
from ska.agent.throwaway import AgentProcess
from ska.device.home.slots import Slotted, Version
from ska.errors import SkaError
from ska.server.throwaway import throwaway

_WRITES = 200
_RUN_SECONDS = 600


class Load(NamedTuple):
    api: str
    connections: int
    batch: int


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--api",
        type=options.list_of(options.one_of(("etsi", "skip"))),
        default=["etsi", "skip"],
        metavar="LIST",
        help="interfaces to measure (default: etsi,skip)",
    )
    parser.add_argument(
        "--connections",
        type=options.list_of(options.number(int, 1, 400)),
        default=[1, 16],
        metavar="LIST",
        help="connections to each of the two agents (default: 1,16)",
    )
    parser.add_argument(
        "--batch",
        type=options.list_of(options.number(int, 1, MAX_PER_REQUEST)),
        default=[1, 128],
        metavar="LIST",
        help="keys in one ETSI 014 request; SKIP always has one (default: 1,128)",
    )
    parser.add_argument(
        "--seconds",
        type=options.number(float, 0.01, 60),
        default=1.0,
        metavar="S",
        help="the length of one run (default: 1)",
    )
    options.add_runs(parser, 10)


def run(args: argparse.Namespace, session: Session) -> None:
    loads = [
        Load(api, connections, batch)
        for api in args.api
        for batch in (args.batch if api == "etsi" else [1])
        for connections in args.connections
    ]
    try:
        with ExitStack() as stack:
            server, scratch = stack.enter_context(throwaway())
            agents = []
            for name in ("alice", "bob"):
                server.invite(name, scratch / f"{name}.invite")
                Device.enroll(scratch / f"{name}.invite", scratch / name).close()
                agents.append(stack.enter_context(AgentProcess(scratch / name)))
            disk = {"durable_write_ms": _durable_write_ms(scratch), "disk": _file_system(scratch)}

            def step(cell: Cell) -> None:
                load = Load(*(cell.params[name] for name in Load._fields))
                try:
                    uvloop.run(_measure(agents, load, args.seconds, cell))
                except (BenchError, OSError, EOFError) as error:
                    cell.fail(str(error) or type(error).__name__)

            cells = [session.cell("agent", **load._asdict()) for load in loads]
            session.measure(cells, step, args.runs, "agent", lambda: disk)
    except SkaError as error:
        raise BenchError(str(error)) from None


def _durable_write_ms(scratch: Path) -> float:
    """The floor under each request: what a key's write takes on this disk."""
    samples = []
    version = Version.first(bytes(1024), b"")
    with Slotted(scratch) as folder:
        folder.replace({"probe": version.image(at_rest=True)})
        for _ in range(_WRITES):
            began = time.perf_counter()
            folder.rewrite("probe", version, version)
            samples.append(1000 * (time.perf_counter() - began))
    return stats.median(samples).value


def _file_system(path: Path) -> str:
    mounts = (m for m in psutil.disk_partitions(all=True) if path.is_relative_to(m.mountpoint))
    return max(reversed(list(mounts)), key=lambda mount: len(mount.mountpoint)).fstype


class _Connection(NamedTuple):
    """Just enough HTTP: the load shares its cores with the agents, so it has to be cheap."""

    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    async def ask(self, path: str, body: object = None) -> Any:
        method, data = ("GET", "") if body is None else ("POST", json.dumps(body))
        head = f"{method} {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}"
        self.writer.write(f"{head}\r\n\r\n{data}".encode())
        headers = await self.reader.readuntil(b"\r\n\r\n")
        length = int(headers.partition(b"Content-Length:")[2].partition(b"\r")[0])
        answer = json.loads(await self.reader.readexactly(length))
        if not headers.startswith(b"HTTP/1.1 200"):
            raise BenchError(answer["message"])
        return answer


async def _exchange(alice: _Connection, bob: _Connection, load: Load) -> list[str]:
    """Issue, collect and compare. Return the keys."""
    if load.api == "skip":
        issued = [await alice.ask("/key?remoteSystemID=bob")]
        collected = [await bob.ask(f"/key/{issued[0]['keyId']}?remoteSystemID=alice")]
    else:
        issued = (await alice.ask(f"/api/v1/keys/bob/enc_keys?number={load.batch}"))["keys"]
        wanted = {"key_IDs": [{"key_ID": key["key_ID"]} for key in issued]}
        collected = (await bob.ask("/api/v1/keys/alice/dec_keys", wanted))["keys"]
    if collected != issued or len(issued) != load.batch:
        raise BenchError("the two ends got different keys")
    return [key["key"] for key in issued]


async def _measure(agents: Sequence[AgentProcess], load: Load, seconds: float, cell: Cell) -> None:
    keys: list[str] = []
    waits: list[float] = []

    async def repeat(alice: _Connection, bob: _Connection) -> None:
        while True:
            asked = time.perf_counter()
            keys.extend(await _exchange(alice, bob, load))
            waits.append(1000 * (time.perf_counter() - asked))
            if time.perf_counter() >= began + seconds:
                return

    contexts = [(agent.port, agent.context()) for agent in agents]
    opened: list[_Connection] = []
    try:
        async with asyncio.timeout(_RUN_SECONDS):
            for port, context in contexts * load.connections:
                streams = await asyncio.open_connection("127.0.0.1", port, ssl=context)
                opened.append(_Connection(*streams))
            await _exchange(opened[0], opened[1], load)  # Opens the link.
            cpu, began = sum(_cpu_seconds(agents)), time.perf_counter()
            await asyncio.gather(*map(repeat, opened[::2], opened[1::2], strict=True))
            elapsed, cpu = time.perf_counter() - began, sum(_cpu_seconds(agents)) - cpu
    finally:
        for connection in opened:
            connection.writer.transport.abort()
    if len(set(keys)) != len(keys):
        raise BenchError("a key was issued twice")
    tail = stats.p95(waits).value
    cell.add(
        1000 * elapsed / len(keys),
        pairs_per_second=len(keys) / elapsed,
        wait_ms=stats.median(waits).value,
        agent_cpu_ms=1000 * cpu / len(keys),
        **({} if math.isnan(tail) else {"wait_p95_ms": tail}),
    )


def _cpu_seconds(agents: Sequence[AgentProcess]) -> Iterator[float]:
    for agent in agents:
        if agent.process:
            yield sum(psutil.Process(agent.process.pid).cpu_times()[:2])


def sections(cells: Sequence[Cell]) -> list[view.Section]:
    headers = (
        *("API", "Connections", "Batch", "Runs", "Failed", "Pairs/s [95% CI]"),
        *("Wait ms", "p95 ms", "Agent CPU ms/pair"),
    )
    rows = [
        [
            view.name(cell.params["api"], cell),
            *(str(cell.params[name]) for name in Load._fields[1:]),
            str(len(cell.samples_ms) + cell.failures),
            str(cell.failures),
            view.interval(stats.median(cell.series.get("pairs_per_second", []))),
            *(view.typical(cell, name) for name in ("wait_ms", "wait_p95_ms", "agent_cpu_ms")),
        ]
        for cell in cells
    ]
    disk = cells[0].info
    notes = [f"One durable write took {view.figure(disk['durable_write_ms'])} ms ({disk['disk']})."]
    if disk["disk"] in ("tmpfs", "ramfs"):
        notes.append("That is memory, which flatters every figure. Set TMPDIR to a real disk.")
    method = (
        "A pair is one 256-bit key, issued by one `ska agent` and collected from another, then "
        "compared. Both write durably before they answer. Connections counts the kept mutual TLS "
        "connections to each agent. The wait is for one issue and its collect. The load, both "
        "agents and the key server share this machine. A sample is a run's time per pair."
    )
    table = view.Table("", headers, rows, labels=3)
    return [view.Section("Key delivery through the agent", method, [table], notes=notes)]
