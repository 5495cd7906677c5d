"""`bench peers`: its options, and the order of its parts."""

import argparse
import math
import tempfile
from contextlib import ExitStack
from pathlib import Path

from bench import options
from bench.baselines import etsi, parts, scale, tunnels
from bench.baselines.race import Race
from bench.baselines.targets import outcomes
from bench.baselines.view import sections
from bench.results import Cell
from bench.session import Session

__all__ = ["add_options", "run", "sections"]

# Each part's entrants, and its usual number of rounds.
PARTS = {
    "enrol": (parts.enrol, 10),
    "users": (parts.users, 5),
    "keys": (parts.keys, 10),
    "etsi": (etsi.etsi, 10),
    "entropy": (parts.entropy, 2),
    "tunnels": (tunnels.tunnels, 1),
    "scale": (scale.scale, 10),
}
USUAL = [part for part in PARTS if part not in ("tunnels", "scale")]


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--part",
        type=options.list_of(options.one_of([*PARTS, "all"])),
        default=USUAL,
        metavar="LIST",
        help=f"{', '.join(PARTS)} or all (default: all but tunnels, which needs root and five "
        "minutes, and scale, which needs 1 GB of disk)",
    )
    parser.add_argument(
        "--runs",
        type=options.number(int, 1, 1000),
        metavar="N",
        help="rounds, in each of which every entrant has a turn (default: 1 to 10, by part)",
    )
    parser.add_argument(
        "--release",
        metavar="PROGRAM",
        help="the `ska` of another release, such as 0.1, as the baseline of the part etsi",
    )
    options.add_counts(
        parser,
        ("--users", 25, 1, 200, "users at once"),
        ("--tunnels", 100, 1, 1000, "tunnels of each hub"),
        ("--devices", 100_000, scale.SMALL, 10_000_000, "devices in the large store"),
        ("--peers", 1000, scale.SMALL, 100_000, "peers in the large home"),
    )


def _record_ratios(cells: list[Cell]) -> None:
    """Copy the table into the result file, for scripts."""
    for cell in cells:
        cell.info.pop("targets", None)
    for outcome in outcomes(cells):
        if outcome.ours:
            goal, ratio = outcome.goal, outcome.ratio
            outcome.ours.info.setdefault("targets", []).append(
                {
                    "baseline": goal.baseline,
                    "measure": goal.series or "samples_ms",
                    "ratio": None if math.isnan(ratio.value) else ratio.value,
                    "at_least" if goal.faster else "at_most": goal.factor,
                    "result": outcome.verdict(ratio),
                }
            )


def run(args: argparse.Namespace, session: Session) -> None:
    for part in PARTS if "all" in args.part else args.part:
        enter, usual = PARTS[part]
        if not session.share(rounds := args.runs or usual):
            continue
        with ExitStack() as stack:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-")))
            race = Race(session, part, stack, scratch)
            enter(race, args)
            race.run(rounds, {"file_system": session.machine["scratch_filesystem"]})
        _record_ratios([cell for cell in session.cells if cell.experiment == "peers"])
        session.save()
