"""Unchanged SKA programs on a clock that jumps, so that a day of their timers takes a minute.

Every process adds one shared offset to Python's clocks. The offset grows only while all of them
sleep, so no jump falls inside a call. `python -m bench.traffic.stepped ARGS` is `ska ARGS` on that
clock.
"""

import asyncio
import mmap
import os
import signal
import struct
import sys
import time
from collections.abc import Coroutine, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any
from unittest.mock import patch

import psutil
import uvloop

from bench import machine
from bench.errors import BenchError

SKA = (sys.executable, "-Pm", __spec__.name)
_VARIABLE = "BENCH_CLOCK_FILE"
_OFFSET = struct.Struct("d")
# A process that has no handler for this signal ignores it.
_WAKE = signal.SIGURG
_PATIENCE_SECONDS = 120


def _follow(file: str, stack: ExitStack) -> mmap.mmap:
    """Put this process on the shared clock, until `stack` closes."""
    with open(file, "r+b") as opened:
        shared = mmap.mmap(opened.fileno(), _OFFSET.size)
    real = time.clock_gettime
    jumping = time.CLOCK_REALTIME, time.CLOCK_MONOTONIC, time.CLOCK_BOOTTIME

    def read(clock: int) -> float:
        return real(clock) + (float(_OFFSET.unpack(shared)[0]) if clock in jumping else 0)

    clocks: dict[str, Any] = {
        "clock_gettime": read,
        "time": lambda: read(time.CLOCK_REALTIME),
        "monotonic": lambda: read(time.CLOCK_MONOTONIC),
    }
    stack.enter_context(patch.multiple(time, **clocks))
    return shared


def _run(main: Coroutine[Any, Any, Any]) -> Any:
    """In place of `uvloop.run`, whose timers read the clock in C."""
    with asyncio.Runner() as runner:
        runner.get_loop().add_signal_handler(_WAKE, lambda: None)
        return runner.run(main)


class SteppedClock:
    def __init__(self, shared: mmap.mmap) -> None:
        self._shared = shared
        self._strangers = psutil.Process().children(recursive=True)
        self._followers: list[psutil.Process] = []

    def adopt_children(self) -> None:
        """From now on, wake and wait for the processes started since this clock was made."""
        children = psutil.Process().children(recursive=True)
        self._followers = [child for child in children if child not in self._strangers]

    def advance(self, seconds: float) -> None:
        """Jump, and return once all that fell due has been done."""
        self.settle()
        self._shared[:] = _OFFSET.pack(_OFFSET.unpack(self._shared)[0] + seconds)
        for process in self._followers:
            os.kill(process.pid, _WAKE)
        self.settle()

    def settle(self) -> None:
        """Wait until every thread sleeps, and none has run while we looked."""
        deadline = time.perf_counter() + _PATIENCE_SECONDS
        while time.perf_counter() < deadline:
            spent = self._cpu_seconds()
            if all(map(_sleeps, self._followers)) and spent == self._cpu_seconds():
                return
            time.sleep(0.0005)
        raise BenchError("the key server or an agent never came to rest, or has ended")

    def _cpu_seconds(self) -> list[float]:
        return list(map(machine.cpu_seconds, self._followers))


def _sleeps(process: psutil.Process) -> bool:
    # A thread may end while we look, and then it was not asleep.
    with suppress(FileNotFoundError, ProcessLookupError):
        threads = Path(f"/proc/{process.pid}/task").iterdir()
        return all(b") S " in (thread / "stat").read_bytes() for thread in threads)
    return False


@contextmanager
def stepped_clock() -> Iterator[SteppedClock]:
    """Put this process, and each `SKA` command that it starts meanwhile, on a new clock."""
    with ExitStack() as stack:
        file = stack.enter_context(NamedTemporaryFile(prefix="bench-clock-", buffering=0))
        file.write(_OFFSET.pack(0))
        stack.enter_context(patch.dict(os.environ, {_VARIABLE: file.name}))
        yield SteppedClock(_follow(file.name, stack))


# multiprocessing imports this module under the second name in each of the server's workers.
if __name__ in ("__main__", "__mp_main__"):
    _for_good = ExitStack()
    _follow(os.environ[_VARIABLE], _for_good)
    _for_good.enter_context(patch.object(uvloop, "run", _run))
if __name__ == "__main__":
    from ska.cli import main

    sys.exit(main())
