"""`bench multiuser`: many users enrol at the same moment."""

import argparse
import itertools
import os
import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

import psutil

from bench import machine, options
from bench.agreement import crowd, multiuser_view, setup, target, trial
from bench.errors import UsageError
from bench.net import Conditions
from bench.results import Cell
from bench.session import Session

MAX_USERS = 10_000
PROCESS_BYTES = 40 << 20
BUSY_PCT = 70

sections = multiuser_view.sections
serve = target.serve


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "A run is one release of all users. The default is 250 / N runs, from 6 to 30."
    parser.add_argument(
        "-n",
        "--users",
        type=options.list_of(options.number(int, 1, MAX_USERS)),
        default=[25],
        metavar="LIST",
        help="how many users to release together (default: 25)",
    )
    parser.add_argument(
        "--processes", action="store_true", help="give each user a new process, not a thread"
    )
    parser.add_argument(
        "--cpus",
        type=_core_counts,
        metavar="LIST",
        help="repeat with server and users confined to this many cores; `doubled` is 2,4 or, on a "
        "smaller machine, 1,2",
    )
    options.add_runs(parser, default=None)
    target.add_options(parser)
    options.add_network(parser)


def _core_counts(text: str) -> list[int]:
    if text != "doubled":
        return options.list_of(options.number(int, 1, 256))(text)
    cores = len(machine.usable_cores())
    if cores == 1 or not machine.CAN_CONFINE:
        return [cores]
    return [2, 4] if cores >= 4 else [1, 2]


def check(sweeps: Sequence[argparse.Namespace]) -> None:
    for args in sweeps:
        _check(args, len(machine.usable_cores()))
        measured = sum(users * _rounds(args, users) for users in args.users)
        enrolments = (measured + _warm_up_users(args) * args.replicates) * len(args.cpus or [0])
        target.check(args, enrolments, emulate=bool(options.conditions(args)))


def run(args: argparse.Namespace, session: Session) -> None:
    cores, paths = machine.usable_cores(), options.conditions(args)
    sweep = list(itertools.product(paths or [Conditions()], args.users))
    if not any(session.share(_rounds(args, users)) for users in args.users):
        return
    for chosen, cpus in itertools.product(setup.chosen(args), args.cpus or [len(cores)]):
        with (
            _confined(cores[:cpus]) if cpus < len(cores) else nullcontext(),
            target.opened(args, chosen, emulate=bool(paths), observe=True, workers=cpus) as server,
            crowd.generators(server, min(cpus, max(args.users))) as pool,
        ):
            for entrant in server.entrants:
                warm_up = Cell("warm-up", entrant | {"users": _warm_up_users(args)})
                crowd.release(server, pool, warm_up)
                trial.check_warm_up(warm_up)
            for conditions, users in sweep:
                _measure(args, session, server, pool, conditions, users, cpus)


def _measure(
    args: argparse.Namespace,
    session: Session,
    server: target.Target,
    pool: Sequence[crowd.Generator],
    conditions: Conditions,
    users: int,
    cpus: int,
) -> None:
    def step(cell: Cell) -> None:
        own = crowd.generators(server, users) if args.processes else nullcontext(pool[:users])
        with own as generators:
            crowd.release(server, generators, cell)
        # Users of one round wait for each other, so only whole rounds are independent.
        cell.info |= {"compare_by": "all_done_ms", "generator_bound": generator_bound(cell)}

    mode = "processes" if args.processes else "threads"
    params = {"users": users, "cpus": cpus, "mode": mode, **conditions.params}
    cells = trial.open_cells(session, server, "multiuser", **params)
    label = f"Users: {users}, cores: {cpus}" + (f", {conditions}" if server.path else "")
    session.measure(cells, step, _rounds(args, users), label, lambda: server.shape(conditions))


def generator_bound(cell: Cell) -> bool:
    """Whether the cores were busy, and more with making load than with serving it."""
    client, server, busy = (
        statistics.fmean(cell.series.get(name, [0]))
        for name in ("client_cpu_ms", "server_cpu_ms", "cores_busy_pct")
    )
    # On two hosts, the server's CPU is not taken from these cores.
    return (client > server or "server_cpu" in cell.info) and busy >= BUSY_PCT


def _rounds(args: argparse.Namespace, users: int) -> int:
    return int(args.runs or min(max(250 // users, 6), 30))


def _warm_up_users(args: argparse.Namespace) -> int:
    """Enough to reach every generator, and most likely every worker of the server."""
    cores = max(args.cpus or [len(machine.usable_cores())])
    return int(trial.WARM_UPS * min(cores, max(args.users)))


def _check(args: argparse.Namespace, cores: int) -> None:
    if args.cpus and min(args.cpus) < cores and not machine.CAN_CONFINE:
        raise UsageError("--cpus needs Linux, to confine processes to cores")
    if args.cpus and max(args.cpus) > cores:
        raise UsageError(f"--cpus {max(args.cpus)} is more than the {cores} cores usable here")
    fit = psutil.virtual_memory().available // PROCESS_BYTES
    if args.processes and max(args.users) > fit:
        raise UsageError(
            f"free memory holds about {fit} processes, not {max(args.users)}. "
            "Lower -n, or leave out --processes."
        )


@contextmanager
def _confined(cores: Sequence[int]) -> Iterator[None]:
    """Every process started meanwhile inherits the cores."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)
