"""`bench fleet`: its options, and the order of its stages."""

import argparse
import re
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from bench import options, progress
from bench.cell import Cell
from bench.errors import UsageError
from bench.fleet import costs, load, nodes
from bench.fleet.stages import Stages
from bench.fleet.view import sections
from bench.session import Session
from ska.protocol.links import DEFAULT_LIFETIME

__all__ = ["add_options", "check", "run", "sections"]

_KEYS_A_SECOND = 20
_MOST_PROBES = 100


def add_options(parser: argparse.ArgumentParser) -> None:
    options.add_counts(
        parser,
        ("--devices", 10_000, 8, 20_000, "devices, among them the hub and its spokes"),
        ("--spokes", 1000, 1, 4000, "devices that have a link to the hub"),
        ("--revocations", 30, 1, 1000, "devices to revoke one by one"),
        ("--speed", 10, 1, 10_000, "how many times as often as usual devices rekey and renew"),
        ("--seconds", 50, 1, 86_400, "how long the fleet is left alone"),
    )
    parser.add_argument(
        "--database",
        metavar="URL",
        help="use two nodes on this empty PostgreSQL database, and kill one",
    )
    parser.add_argument(
        "--homes",
        type=Path,
        default=Path("/dev/shm"),  # noqa: S108
        metavar="DIR",
        help="where the devices' homes go, at 70 kB each (default: %(default)s, in memory)",
    )
    options.add_runs(parser, default=1)


def check(sweeps: Sequence[argparse.Namespace]) -> None:
    for args in sweeps:
        if args.devices < (least := args.spokes + 1 + 2 * (args.revocations + 2)):
            raise UsageError(
                f"{args.spokes} spokes and {args.revocations} revocations need {least} devices. "
                "Raise --devices, or lower --spokes or --revocations."
            )
        if not args.homes.is_dir():
            raise UsageError(f"{args.homes} is not a folder. Name one with --homes.")
        if re.search(r"://[^/]*:[^/]*@|password=", args.database or ""):
            raise UsageError(
                "the result file would keep the password in --database. Put it in ~/.pgpass."
            )
        if args.database and args.runs > 1:
            raise UsageError("each run needs an empty database. Leave out --runs.")


def run(args: argparse.Namespace, session: Session) -> None:
    params = {name: getattr(args, name) for name in ("devices", "spokes", "speed")}
    cell = partial(session.cell, "fleet", nodes=2 if args.database else 1, **params)
    # A run's stages share one fleet, so its first cell stands for them all.
    session.measure([cell(stage="set-up")], lambda _: _run(args, cell), args.runs, "The fleet")


def _run(args: argparse.Namespace, cell: Callable[..., Cell]) -> None:
    began, shards = time.monotonic(), load.lay_out(args.devices, args.spokes)

    def stage(name: str) -> Cell:
        progress.note(f"{time.monotonic() - began:4.0f} s: {name}")
        return cell(stage=name)

    with ExitStack() as stack:
        scratch, homes = (
            Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-", dir=place)))
            for place in (None, args.homes)
        )
        lifetime = DEFAULT_LIFETIME // args.speed
        served = stack.enter_context(nodes.serving(scratch, args.database, lifetime, args.devices))
        devices = stack.enter_context(load.running(homes, shards, args.speed))
        token, probes = scratch / "token", min(args.devices // 4, _MOST_PROBES)
        served.server.token(load.PREFIX, token, uses=args.devices + probes)

        set_up, empty = stage("set-up"), served.store_bytes()
        devices.enrol(token)
        elapsed, stored = time.monotonic() - began, served.store_bytes() - empty
        spent = costs.measure(served, token, homes, probes)
        set_up.add(1000 * elapsed, store_bytes=stored, **{f"{at}_ms": spent[at] for at in spent})

        stages = Stages(served, devices, args.devices)
        stages.start(stage("start"))
        devices.ask("ask_for_keys", _KEYS_A_SECOND / (len(shards) - 1))
        stages.steady(args.seconds, stage("steady"))
        last, *victims = (f"{load.PREFIX}-collector{at}" for at in range(args.revocations + 1))
        stages.revocations(victims, stage("revocation"))
        stages.hub(args.spokes, stage("hub"))
        if args.database:
            stages.kill(last, stage("kill"))
        stages.restart(stage("restart"))
