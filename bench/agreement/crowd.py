"""Releasing many users at once, from generator processes."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import IO, Any, cast

from bench import machine
from bench.agreement import setup
from bench.agreement.target import KeyMismatch, Target, User
from bench.agreement.timer import StageTimer
from bench.agreement.trial import child_environment
from bench.errors import BenchError
from bench.results import Cell
from ska.errors import SkaError

_COMMAND = (sys.executable, "-Pm", "bench.agreement.generator")
_DIED = "a load generator died; see its error above, or lower -n"


class Generator:
    def __init__(self, stack: ExitStack) -> None:
        process = subprocess.Popen(
            _COMMAND,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=child_environment(),
            process_group=0,
        )
        stack.enter_context(process)
        stack.callback(process.kill)
        self._input, self._output = cast(IO[bytes], process.stdin), cast(IO[bytes], process.stdout)

    def send(self, message: object) -> None:
        self._input.write(json.dumps(message, default=str).encode() + b"\n")
        self._input.flush()

    def receive(self) -> Any:
        if line := self._output.readline():
            return json.loads(line)
        raise BenchError(_DIED)


@contextmanager
def generators(target: Target, count: int) -> Iterator[list[Generator]]:
    with ExitStack() as stack:
        with target.client_side():
            started = [Generator(stack) for _ in range(count)]
        yield started


def release(target: Target, pool: Sequence[Generator], cell: Cell) -> None:
    """Add one round to `cell`. A user's time runs from the common release, not from its turn."""
    with target.users(setup.name_on_server(cell.params), cell.params["users"]) as users:
        shares = [users[index :: len(pool)] for index in range(len(pool))]
        for generator, share in zip(pool, shares, strict=True):
            generator.send(share)
        for generator in pool:
            generator.receive()
        with target.accounting() as spent:
            start = time.monotonic() + 0.01 + 0.001 * len(pool)
            for generator in pool:
                generator.send(start)
            time.sleep(max(0, start - time.monotonic()))
            idle, since = machine.idle_seconds(), time.monotonic()
            answers = [generator.receive() for generator in pool]
            idle_share = (machine.idle_seconds() - idle) / (time.monotonic() - since)
        for name, ms in target.server_stages():
            cell.record(**{name: ms})

        before, last = len(cell.samples_ms), start
        for share, (outcomes, _) in zip(shares, answers, strict=True):
            for user, outcome in zip(share, outcomes, strict=True):
                if not outcome:
                    raise BenchError(_DIED)
                last = max(last, outcome["finished"])
                _count(target, user, outcome, (outcome["finished"] - start) * 1000, cell)
        spent["client_cpu_ms"] = sum(cpu for _, cpu in answers) * 1000
        cell.record(
            all_done_ms=(last - start) * 1000,
            cores_busy_pct=100 * max(0, 1 - idle_share),
            throughput_per_s=(len(cell.samples_ms) - before) / (last - start),
            **{name: total / len(users) for name, total in spent.items()},
        )


def _count(target: Target, user: User, outcome: dict[str, Any], ms: float, cell: Cell) -> None:
    if "error" in outcome:
        cell.fail(outcome["error"], after_ms=ms)
        return
    timer = StageTimer()
    try:
        target.verify(user, timer)
    except (SkaError, KeyMismatch) as error:
        cell.fail(str(error), after_ms=ms)
        if isinstance(error, KeyMismatch):
            raise
    else:
        cell.add(ms, **timer.totals | outcome["stages"])
