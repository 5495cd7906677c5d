"""`bench multiuser`: many users enrol at the same moment."""

import argparse
import itertools
import os
import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

import psutil

from bench import machine, options, progress
from bench.agreement import crowd, multiuser_view, target, trial
from bench.errors import UsageError
from bench.net import Conditions
from bench.results import Cell, Results

MAX_USERS = 10_000
PROCESS_BYTES = 40 << 20
BUSY_PCT = 70

sections = multiuser_view.sections


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "A run is one release of all users. The default is 250 / N runs, from 3 to 30."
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
        type=options.list_of(options.number(int, 1, 256)),
        metavar="LIST",
        help="repeat with server and users confined to this many cores",
    )
    options.add_runs(parser, default=None)
    target.add_options(parser)
    options.add_network(parser)


def run(args: argparse.Namespace, results: Results) -> None:
    cores, paths = machine.usable_cores(), options.conditions(args)
    _check(args, len(cores))
    sweep = list(itertools.product(paths or [Conditions()], args.users))
    core_counts = args.cpus or [len(cores)]
    each = _warm_up_users(args) + sum(users * _rounds(args, users) for _, users in sweep)
    for done, cpus in enumerate(core_counts):
        invites = each * (len(core_counts) - done)
        with (
            _confined(cores[:cpus]) if args.cpus else nullcontext(),
            target.open_target(
                args, invites, emulate=bool(paths), observe=True, workers=cpus
            ) as server,
            crowd.generators(server, min(cpus, max(args.users))) as pool,
        ):
            for scheme in server.schemes:
                warm_up = Cell("warm-up", {"scheme": scheme, "users": _warm_up_users(args)})
                crowd.release(server, pool, warm_up)
                trial.check_warm_up(warm_up)
            for conditions, users in sweep:
                _measure(args, results, server, pool, conditions, users, cpus)


def _measure(
    args: argparse.Namespace,
    results: Results,
    server: target.Target,
    pool: Sequence[crowd.Generator],
    conditions: Conditions,
    users: int,
    cpus: int,
) -> None:
    # Users of one round wait for each other, so only whole rounds are independent.
    info = server.shape(conditions) | {"compare_by": "all_done_ms"}
    mode = "processes" if args.processes else "threads"
    params = {"users": users, "cpus": cpus, "mode": mode, **conditions.params}
    cells = trial.open_cells(results, server, "multiuser", info, **params)
    label = f"Users: {users}, cores: {cpus}" + (f", {conditions}" if server.path else "")
    for cell in progress.interleave(cells, _rounds(args, users), label):
        own = crowd.generators(server, users) if args.processes else nullcontext(pool[:users])
        with own as generators:
            crowd.release(server, generators, cell)
        cell.info["generator_bound"] = generator_bound(cell)
    results.save()


def generator_bound(cell: Cell) -> bool:
    """Whether the cores were busy, and more with making load than with serving it."""
    client, server, busy = (
        statistics.fmean(cell.series.get(name, [0]))
        for name in ("client_cpu_ms", "server_cpu_ms", "cores_busy_pct")
    )
    return client > server and busy >= BUSY_PCT


def _rounds(args: argparse.Namespace, users: int) -> int:
    return int(args.runs or min(max(250 // users, 3), 30))


def _warm_up_users(args: argparse.Namespace) -> int:
    """Enough to reach every generator, and most likely every worker of the server."""
    cores = max(args.cpus or [len(machine.usable_cores())])
    return int(trial.WARM_UPS * min(cores, max(args.users)))


def _check(args: argparse.Namespace, cores: int) -> None:
    if args.cpus and not machine.CAN_CONFINE:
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
