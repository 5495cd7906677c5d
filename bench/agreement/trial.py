"""One enrolment, timed as a library call or as a process."""

import os
import shutil
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

from bench.agreement import setup
from bench.agreement.target import KeyMismatch, Target, User
from bench.agreement.timer import StageTimer
from bench.errors import BenchError
from bench.results import Cell
from bench.session import Session
from ska.device import Device
from ska.errors import SkaError

WARM_UPS = 2
Measures = dict[str, float]
Trial = Callable[[Target, User], Measures]

_GNU_FORMAT = "%e %U %S %P %M"
# tcpi_bytes_received and tcpi_bytes_sent in Linux's struct tcp_info.
_TCP_INFO = struct.Struct("=128xQ64xQ")


def library(target: Target, user: User, **options: Any) -> Measures:
    with target.client_side():
        cpu, start = time.process_time(), time.perf_counter()
        Device.enroll(user.invite, user.home, **options).close()
        elapsed = time.perf_counter() - start
        return {"elapsed_ms": elapsed * 1000, "client_cpu_ms": (time.process_time() - cpu) * 1000}


def library_with_bytes(target: Target, user: User) -> Measures:
    """Adds the kernel's count of TCP payload, which needs no privilege but does need Linux."""
    if sys.platform != "linux":
        return library(target, user)
    with _connections() as sockets:
        measures = library(target, user)
        infos = [s.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size) for s in sockets]
    received, sent = map(sum, zip(*map(_TCP_INFO.unpack, infos), strict=True))
    counts = {"tcp_sent_bytes": sent, "tcp_received_bytes": received, "connections": len(infos)}
    return measures | counts


def staged(target: Target, user: User) -> Measures:
    timer = StageTimer()
    target.server_stages()
    measures = library(target, user, observer=timer)
    with Device.open(user.home, observer=timer) as device:
        start = time.perf_counter()
        device.session()
        measures["elapsed_ms"] += (time.perf_counter() - start) * 1000
    return measures | timer.totals | dict(target.server_stages())


def process(target: Target, user: User) -> Measures:
    report = user.home.with_name("time")
    enroll = sys.executable, "-Pm", "ska", "enroll", str(user.invite), "--home", str(user.home)
    command = [gnu_time(), "-f", _GNU_FORMAT, "-o", str(report), *enroll]
    with target.client_side():
        start = time.perf_counter()
        done = subprocess.run(command, capture_output=True, text=True, env=child_environment())
        elapsed = time.perf_counter() - start
    if done.returncode:
        raise SkaError(done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}")
    wall, usr, system, percent, kib = map(float, report.read_text().replace("%", "").split())
    return {
        # GNU time counts in steps of 10 ms, so the clock around it is the finer sample.
        "elapsed_ms": elapsed * 1000,
        "gnu_elapsed_ms": wall * 1000,
        "user_ms": usr * 1000,
        "system_ms": system * 1000,
        "client_cpu_ms": (usr + system) * 1000,
        "cpu_pct": percent,
        "peak_rss_mib": kib / 1024,
    }


def child_environment() -> dict[str, str]:
    """An installed program has its bytecode, so let the warm-up write any that is missing."""
    return {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}


@cache
def gnu_time() -> str:
    for program in filter(None, map(shutil.which, ("time", "gtime"))):
        version = subprocess.run([program, "--version"], capture_output=True, text=True)
        if "GNU" in version.stdout + version.stderr:
            return program
    raise BenchError(
        "GNU time is not on the PATH (the shell's `time` is another thing). Install it with "
        "`apt install time`, `dnf install time` or `brew install gnu-time`."
    )


def attempt(target: Target, trial: Trial, cell: Cell) -> None:
    """Add one run to `cell`, as a sample or as a failure."""
    with target.users(setup.name_on_server(cell.params), 1) as (user,):
        start = time.perf_counter()
        try:
            # The check gives the server time to finish its part before its CPU is read.
            with target.accounting() as spent:
                measures = trial(target, user)
                target.verify(user)
        except (SkaError, KeyMismatch) as error:
            cell.fail(str(error), after_ms=(time.perf_counter() - start) * 1000)
            if isinstance(error, KeyMismatch):
                raise
        else:
            cell.add(**measures, **spent)


def warm_up(target: Target, trial: Trial) -> None:
    for params in target.entrants * WARM_UPS:
        cell = Cell("warm-up", params)
        attempt(target, trial, cell)
        check_warm_up(cell)


def check_warm_up(cell: Cell) -> None:
    if cell.errors:
        raise BenchError(f"the warm-up of {cell.params['scheme']} failed: {cell.errors[0]}")


def open_cells(session: Session, target: Target, experiment: str, **params: Any) -> list[Cell]:
    cells = [session.cell(experiment, **entrant, **params) for entrant in target.entrants]
    for cell in cells:
        cell.info |= target.describe(cell)
    return cells


def repeat(
    session: Session,
    target: Target,
    trial: Trial,
    cells: list[Cell],
    runs: int,
    label: str,
    prepare: Callable[[], dict[str, Any]] = dict,
) -> None:
    session.measure(cells, partial(attempt, target, trial), runs, label, prepare)


@contextmanager
def _connections() -> Iterator[list[socket.socket]]:
    """Yield a list that gains a duplicate of each TCP socket connected meanwhile."""
    sockets: list[socket.socket] = []
    _watchers().append(sockets)
    try:
        yield sockets
    finally:
        _watchers().pop()
        for each in sockets:
            each.close()


@cache
def _watchers() -> list[list[socket.socket]]:
    """An audit hook cannot be removed, so one serves the whole process."""
    watchers: list[list[socket.socket]] = []

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "socket.connect" and watchers:
            made = arguments[0]
            watchers[-1].append(socket.fromfd(made.fileno(), made.family, made.type))

    sys.addaudithook(hook)
    return watchers
