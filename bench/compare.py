"""`bench compare`: which differences between two result files are more than chance."""

import argparse
import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import scipy

from bench import machine, options, stats, view
from bench.errors import UsageError
from bench.results import Cell, Results, identity, loaded
from ska_kit import terminal

ALPHA = 0.05
# A file that has one value of these may be compared with a file that has another.
SETTINGS = "profile", "argon2", "vault", "shares", "sweep", "study"


@dataclass
class Difference:
    cell: str
    measure: str
    a: float
    b: float
    change_pct: stats.Estimate
    p_value: float
    verdict: str = "too few runs"
    real: bool = False


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", type=Path, metavar="A", help="the result file to compare against")
    parser.add_argument("b", type=Path, metavar="B", help="the other result file")
    parser.add_argument(
        "--measure", metavar="NAME", help="compare this series, such as server_cpu_ms, not time"
    )
    parser.add_argument(
        "--threshold",
        type=options.number(float, 0, 1000),
        default=2.0,
        metavar="PCT",
        help="call a smaller change negligible (default: %(default)s)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON, not a table")


def main(args: argparse.Namespace) -> None:
    with loaded(args.a, args.b) as (a, b):
        _compare(a, b, args)


def _compare(a: Results, b: Results, args: argparse.Namespace) -> None:
    fixed = [name for name in SETTINGS if all(len(_values(run, name)) <= 1 for run in (a, b))]
    a_cells, b_cells = _by_identity(a, fixed), _by_identity(b, fixed)
    pairs = [(cell, b_cells[key]) for key, cell in a_cells.items() if key in b_cells]
    if not pairs:
        raise UsageError(
            f"{args.a} and {args.b} have no cell in common. "
            "Compare two runs of one command with the same cells."
        )
    shared = sorted({name for x, y in pairs for name in x.series if name in y.series})
    if args.measure and args.measure not in shared:
        raise UsageError(f"no shared cell has {args.measure!r}. Choose from: {', '.join(shared)}")

    found = differences(pairs, args.measure, args.threshold)
    notes = _context(a, b)
    if any(len(cell.samples_ms.by_replicate()) < stats.MIN_REPLICATES for p in pairs for cell in p):
        notes.append(
            f"Where a cell has fewer than {stats.MIN_REPLICATES} replicates, its runs are assumed "
            f"to drift by {stats.ASSUMED_DRIFT:.0%}, so only a large change can be found."
        )
    notes += [f"{run.path}: {warning}" for run in (a, b) for warning in run.warnings]
    notes += [f"Only in A: {cell.label}" for key, cell in a_cells.items() if key not in b_cells]
    notes += [f"Only in B: {cell.label}" for key, cell in b_cells.items() if key not in a_cells]
    if args.json:
        # NaN is not JSON, so it becomes null.
        plain = json.loads(json.dumps(list(map(asdict, found))), parse_constant=lambda _: None)
        print(json.dumps({"differences": plain, "notes": notes}, indent=2))
        return
    rows = [
        [
            each.cell,
            each.measure,
            view.figure(each.a),
            view.figure(each.b),
            view.interval(each.change_pct, "%", signed=True),
            view.MISSING if math.isnan(each.p_value) else f"{each.p_value:.2g}",
            each.verdict,
        ]
        for each in found
    ]
    headers = "Cell", "Measure", "A", "B", "Change [95% CI]", "Adjusted p", "B is"
    real = sum(each.real for each in found)
    notes.insert(0, f"{real} of {len(found)} differences are real (Holm-adjusted p < {ALPHA}).")
    table = view.Table("", headers, rows, labels=2, remarks=1)
    table.note = view.footnote([cell for pair in pairs for cell in pair])
    terminal.show([view.Section(f"A: {args.a}, B: {args.b}", tables=[table], notes=notes)])


def differences(
    pairs: Sequence[tuple[Cell, Cell]], measure: str | None, threshold_pct: float
) -> list[Difference]:
    found = []
    for a, b in pairs:
        # Where samples depend on each other, a cell names a series whose values do not.
        name = measure or a.info.get("compare_by")
        label = b.label if b.stand_in else a.label
        if name is None:
            found.append(_medians(label, "elapsed_ms", a.samples_ms, b.samples_ms))
        elif name in a.series and name in b.series:
            found.append(_medians(label, name, a.series[name], b.series[name]))
        if a.failures or b.failures:
            found.append(_failures(label, a, b))

    tested = [each for each in found if not math.isnan(each.p_value)]
    for each, p_value in zip(tested, stats.holm([each.p_value for each in tested]), strict=True):
        each.p_value = p_value
        if p_value >= ALPHA:
            each.verdict = "not distinguishable"
        elif each.a == each.b or abs(each.change_pct.value) < threshold_pct:
            each.verdict = "negligibly different"
        else:
            words = ("faster", "slower") if each.measure.endswith("_ms") else ("lower", "higher")
            each.verdict, each.real = words[each.b > each.a], True
    return found


def _medians(label: str, measure: str, a: list[float], b: list[float]) -> Difference:
    change, p_value = stats.change(a, b)
    return Difference(label, measure, stats.median(a).value, stats.median(b).value, change, p_value)


def _failures(label: str, a: Cell, b: Cell) -> Difference:
    counts = [[cell.failures, len(cell.samples_ms)] for cell in (a, b)]
    a_pct, b_pct = (100 * failed / (failed + passed) for failed, passed in counts)
    p_value = float(scipy.stats.fisher_exact(counts).pvalue)
    return Difference(label, "failed_pct", a_pct, b_pct, stats.Estimate(math.nan), p_value)


def _values(results: Results, name: str) -> set[str]:
    return {str(cell.fact(name)) for cell in results.cells if cell.fact(name) is not None}


def _by_identity(results: Results, ignored: Sequence[str]) -> dict[str, Cell]:
    """Parameters that are off are left out too, so that one added later parts no two cells."""
    return {
        identity(
            cell.experiment, {k: v for k, v in cell.params.items() if v and k not in ignored}
        ): cell
        for cell in results.cells
    }


def _context(a: Results, b: Results) -> list[str]:
    """What else differs between the runs, and so may be the cause."""
    ours, theirs = (
        run.machine | run.settings | {"emulator": sorted(_values(run, "emulator"))}
        for run in (a, b)
    )
    return [f"The runs differ: {change}." for change in machine.changes(ours, theirs)]
