"""`bench compare`: which differences between two result files are more than chance.

A machine's speed wanders over minutes, and all replicates of one run wander together. One file
cannot show by how much, so the test allows for a given drift. Three runs a side can show it.
"""

import argparse
import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import scipy

from bench import machine, options, stats, view
from bench.cell import Cell, Samples
from bench.errors import UsageError
from bench.net import Conditions
from bench.results import Results, identity, loaded
from ska_kit import terminal

ALPHA = 0.05
DRIFT_PCT = 10.0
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
    parser.add_argument(
        "a", type=Path, metavar="A", help="a result file, or a folder of repeated runs"
    )
    parser.add_argument("b", type=Path, metavar="B", help="the other file or folder")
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
    parser.add_argument(
        "--drift",
        type=options.number(float, 0, 100),
        metavar="PCT",
        help="the standard deviation of this machine's speed from run to run (default: "
        f"{DRIFT_PCT:g}, or measured if each side has {stats.MIN_REPLICATES} runs)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON, not a table")


def main(args: argparse.Namespace) -> None:
    ours, theirs = _files(args.a), _files(args.b)
    with loaded(*ours, *theirs) as runs:
        _compare(runs[: len(ours)], runs[len(ours) :], args)


def _files(path: Path) -> list[Path]:
    if not (files := sorted(path.glob("*.json")) if path.is_dir() else [path]):
        raise UsageError(f"{path} holds no result file. Name one, or a folder of them.")
    return files


def _compare(a: Sequence[Results], b: Sequence[Results], args: argparse.Namespace) -> None:
    fixed = [name for name in SETTINGS if all(len(_values(side, name)) <= 1 for side in (a, b))]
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

    found = differences(pairs, args.measure, args.threshold, args.drift)
    notes = _context(a[0], b[0])
    if args.drift is None and not all(_shows_drift(*pair) for pair in pairs):
        notes.append(
            f"The machine's speed is assumed to drift by {DRIFT_PCT:g}% between runs. To find "
            f"smaller changes, alternate {stats.MIN_REPLICATES} or more runs of each side and "
            "compare their two folders."
        )
    notes += [f"{run.path}: {warning}" for run in (*a, *b) for warning in run.warnings]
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
    pairs: Sequence[tuple[Cell, Cell]],
    measure: str | None,
    threshold_pct: float,
    drift_pct: float | None = None,
) -> list[Difference]:
    found = []
    for a, b in pairs:
        # Where samples depend on each other, a cell names a series whose values do not.
        name = measure or a.info.get("compare_by")
        label = b.label if b.stand_in else a.label
        usual = 0 if _shows_drift(a, b) else DRIFT_PCT
        drift = (usual if drift_pct is None else drift_pct) / 100 * _exposure(a, name)
        if name is None:
            found.append(_medians(label, "elapsed_ms", a.samples_ms, b.samples_ms, drift))
        elif name in a.series and name in b.series:
            found.append(_medians(label, name, a.series[name], b.series[name], drift))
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


def _shows_drift(a: Cell, b: Cell) -> bool:
    return all(cell.info.get("files", 1) >= stats.MIN_REPLICATES for cell in (a, b))


def _exposure(cell: Cell, measure: str | None) -> float:
    """The share of a measure that depends on the machine's speed."""
    if measure and not measure.endswith(("_ms", "_s", "_second")):
        return 0
    path = Conditions.from_params(cell.params)
    cpu = [cell.series.get(f"{side}_cpu_ms") for side in ("client", "server")]
    times = cell.series.get(measure, Samples()) if measure else cell.samples_ms
    if not (path.rtt_ms and times and all(cpu)) or "users" in cell.params:
        return 1
    # An emulated delay does not drift. A measure of CPU, or of one stage, comes out at 1.
    spent, whole = sum(statistics.median(each or [0]) for each in cpu), statistics.median(times)
    return spent / whole if spent < whole else 1


def _medians(label: str, measure: str, a: list[float], b: list[float], drift: float) -> Difference:
    change, p_value = stats.change(a, b, drift)
    return Difference(label, measure, stats.median(a).value, stats.median(b).value, change, p_value)


def _failures(label: str, a: Cell, b: Cell) -> Difference:
    counts = [[cell.failures, len(cell.samples_ms)] for cell in (a, b)]
    a_pct, b_pct = (100 * failed / (failed + passed) for failed, passed in counts)
    p_value = float(scipy.stats.fisher_exact(counts).pvalue)
    return Difference(label, "failed_pct", a_pct, b_pct, stats.Estimate(math.nan), p_value)


def _values(runs: Sequence[Results], name: str) -> set[str]:
    facts = (cell.fact(name) for run in runs for cell in run.cells)
    return {str(fact) for fact in facts if fact is not None}


def _by_identity(runs: Sequence[Results], ignored: Sequence[str]) -> dict[str, Cell]:
    def key(cell: Cell) -> str:
        """Parameters that are off are left out too, so that one added later parts no two cells."""
        return identity(
            cell.experiment, {k: v for k, v in cell.params.items() if v and k not in ignored}
        )

    alike = view.group((cell for run in runs for cell in run.cells), key)
    return {name: _joined(cells) if cells[1:] else cells[0] for name, cells in alike.items()}


def _joined(cells: Sequence[Cell]) -> Cell:
    """One cell of several runs, in which each run is a replicate."""

    def join(parts: Sequence[Sequence[float]]) -> Samples:
        return Samples((value for part in parts for value in part), map(len, parts))

    names = dict.fromkeys(name for cell in cells for name in cell.series)
    return replace(
        cells[0],
        samples_ms=join([cell.samples_ms for cell in cells]),
        series={name: join([cell.series.get(name, Samples()) for cell in cells]) for name in names},
        errors=[error for cell in cells for error in cell.errors],
        info=cells[0].info | {"files": sum(bool(cell.samples_ms) for cell in cells)},
    )


def _context(a: Results, b: Results) -> list[str]:
    """What else differs between the runs, and so may be the cause."""
    ours, theirs = (
        run.machine | run.settings | {"emulator": sorted(_values([run], "emulator"))}
        for run in (a, b)
    )
    return [f"The runs differ: {change}." for change in machine.changes(ours, theirs)]
