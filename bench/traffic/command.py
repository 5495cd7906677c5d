"""`bench traffic`: its options and its cells."""

import argparse
import time
from collections.abc import Callable, Sequence
from functools import partial

from bench import options, progress
from bench.cell import Cell
from bench.errors import UsageError
from bench.net import Conditions, NetworkPath
from bench.session import Session
from bench.tls.contenders import Contender
from bench.tls.rig import Rig, RunFailed
from bench.tls.sweep import SKA, USUAL_PAIRS
from bench.traffic.pair import DAY_SECONDS, STEP_SECONDS, open_pair
from bench.traffic.view import sections

__all__ = ["add_options", "check", "run", "sections"]

# Whatever happens at each full hour or day then falls inside the span once, and not on its ends.
LEAD_IN_SECONDS = 600
# Long enough for the ACKs of a real network, which loopback's speed would make fewer.
_NETWORK = Conditions(rtt_ms=10)
_CONNECTIONS = 9


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--per-day",
        type=options.list_of(options.number(int, 1, DAY_SECONDS // STEP_SECONDS)),
        default=[1, 24, 144, 1440],
        metavar="LIST",
        help="connections a day between the two devices (default: 1,24,144,1440)",
    )
    parser.add_argument(
        "--hours",
        type=options.number(int, 1, 24 * 366),
        default=24,
        metavar="N",
        help="how long to watch each pair, on a clock that jumps (default: 24)",
    )
    parser.add_argument(
        "--link-lifetime",
        type=options.number(int, 12 * STEP_SECONDS, 366 * DAY_SECONDS),
        metavar="SECONDS",
        help="the key server's link_lifetime (default: the server's own)",
    )
    parser.add_argument("--no-agents", action="store_true", help="leave out the pair with agents")
    options.add_runs(parser, default=1)


def check(sweeps: Sequence[argparse.Namespace]) -> None:
    for args in sweeps:
        if args.hours * min(args.per_day) < 24:
            raise UsageError(
                f"--hours {args.hours} is too short to see one of {min(args.per_day)} connections "
                "a day. Raise --hours or --per-day."
            )
    hours = sum(args.runs * args.hours * (0.05 if args.no_agents else 1) for args in sweeps)
    progress.note(f"This will take about {max(1, round(hours / 8))} min")


def run(args: argparse.Namespace, session: Session) -> None:
    def measure(fill: Callable[[Cell], None], label: str, **params: object) -> None:
        cell = session.cell("traffic", link_lifetime=args.link_lifetime, **params)
        session.measure([cell], fill, args.runs, label)

    with NetworkPath() as path, Rig(path) as rig:
        path.apply(_NETWORK)
        for group, sig in *USUAL_PAIRS, SKA:
            contender = Contender(group, sig, mutual=True)
            fill = partial(_connection, rig, contender)
            measure(fill, contender.label, item="connection", group=group, sig=sig)
    measure(partial(_once, args), "Single events", item="once")
    paces = [(per_day, False) for per_day in sorted(args.per_day)]
    paces += [] if args.no_agents else [(max(args.per_day), True)]
    for per_day, agents in paces:
        label = f"{per_day:,} a day, {'with' if agents else 'without'} agents"
        fill = partial(_upkeep, args)
        measure(fill, label, item="upkeep", per_day=per_day, agents=agents, hours=args.hours)


def _connection(rig: Rig, contender: Contender, cell: Cell) -> None:
    for _ in range(_CONNECTIONS):
        try:
            measures = rig.connect(contender)
        except RunFailed as failure:
            cell.fail(str(failure))
        else:
            cell.add(measures["last_byte_ms"], ip_bytes=measures["wire_bytes"])


def _once(args: argparse.Namespace, cell: Cell) -> None:
    start = time.perf_counter()
    with open_pair(args.link_lifetime) as pair:
        actions = {"enrolment": pair.enrol, "first_link": pair.agree}
        actions |= {"sync": pair.sync, "rekey": pair.rekey}
        spent = {name: pair.once(action) for name, action in actions.items()}
    cell.info["calls"] = {name: each.calls for name, each in spent.items()}
    sizes = {f"{name}_ip_bytes": each.ip_bytes for name, each in spent.items()}
    cell.add((time.perf_counter() - start) * 1000, **sizes)


def _upkeep(args: argparse.Namespace, cell: Cell) -> None:
    start, per_day = time.perf_counter(), cell.params["per_day"]
    with open_pair(args.link_lifetime) as pair:
        pair.enrol()
        if cell.params["agents"]:
            pair.start_agents()
        pair.live(LEAD_IN_SECONDS, per_day)
        spent = pair.count(partial(pair.live, args.hours * 3600, per_day))
    cell.info |= {"calls": spent.calls, "link_lifetime_s": pair.link_lifetime}
    cell.add((time.perf_counter() - start) * 1000, ip_bytes_a_day=spent.ip_bytes * 24 / args.hours)
