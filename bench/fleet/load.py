"""The devices' side of `bench fleet`: who links with whom, and the processes that run them."""

import multiprocessing
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from bench import machine
from bench.errors import BenchError
from bench.fleet import shard
from bench.fleet.shard import Member

PREFIX = "d"
HUB = f"{PREFIX}-hub"
# Each has a few open files, and a thread for its watch.
_PER_SHARD = 1250


def lay_out(devices: int, spokes: int) -> list[list[Member]]:
    """The hub, alone in the first process; its spokes; and pairs, each within one process."""
    groups = [[Member(f"{PREFIX}-spoke{number}", HUB)] for number in range(spokes)]
    for number in range((devices - spokes - 1) // 2):
        collector = Member(f"{PREFIX}-collector{number}")
        groups.append([collector, Member(f"{PREFIX}-issuer{number}", collector.name)])
    groups += [[Member(f"{PREFIX}-single")]] * ((devices - spokes - 1) % 2)
    count = max(-(-devices // _PER_SHARD), 2)
    shards = [[each for group in groups[at::count] for each in group] for at in range(count)]
    return [[Member(HUB)], *shards]


class Load:
    def __init__(self, channels: list[Connection], processes: list[psutil.Process]) -> None:
        self.channels, self._processes = channels, processes

    def ask(self, command: str, *arguments: object, of: slice = slice(None)) -> list[Any]:
        """Have the processes carry out a command of `Shard`, all at once."""
        try:
            for channel in self.channels[of]:
                channel.send((command, arguments))
            outcomes = [channel.recv() for channel in self.channels[of]]
        except EOFError, OSError:
            raise BenchError("a process of the load has died; see the lines above") from None
        for outcome in outcomes:
            if isinstance(outcome, BenchError):
                raise outcome
        return outcomes

    def gather(self, command: str, *arguments: object) -> list[Any]:
        return [each for outcome in self.ask(command, *arguments) for each in outcome]

    def enrol(self, token: Path) -> None:
        self.ask("enrol", token, of=slice(1))
        self.ask("enrol", token, of=slice(1, None))
        self.ask("sync", HUB, of=slice(1))

    def cpu_ms(self) -> float:
        return 1000 * sum(map(machine.cpu_seconds, self._processes))


@contextmanager
def running(homes: Path, shards: Sequence[Sequence[Member]], speed: float) -> Iterator[Load]:
    context, channels, processes = multiprocessing.get_context("spawn"), [], []
    with ExitStack() as stack:
        for members in shards:
            ours, theirs = context.Pipe()
            process = context.Process(target=shard.serve, args=(theirs, homes, members, speed))
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            theirs.close()
            channels.append(stack.enter_context(ours))
            processes.append(psutil.Process(process.pid))
        yield Load(channels, processes)
