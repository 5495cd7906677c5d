"""`bench compare`: which differences between two result files are more than chance."""

import argparse
import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import scipy.stats

from bench import options, stats, view
from bench.errors import UsageError
from bench.results import Cell, Results, loaded
from ska_kit import terminal

ALPHA = 0.05
MIN_SAMPLES = 5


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
    a_cells, b_cells = _by_identity(a), _by_identity(b)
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
    table = view.Table("", headers, rows, labels=2)
    terminal.show([view.Section(f"A: {args.a}, B: {args.b}", tables=[table], notes=notes)])


def differences(
    pairs: Sequence[tuple[Cell, Cell]], measure: str | None, threshold_pct: float
) -> list[Difference]:
    found = []
    for a, b in pairs:
        # Where samples depend on each other, a cell names a series whose values do not.
        name = measure or a.info.get("compare_by")
        if name is None:
            found.append(_medians(a.label, "elapsed_ms", a.samples_ms, b.samples_ms))
        elif name in a.series and name in b.series:
            found.append(_medians(a.label, name, a.series[name], b.series[name]))
        if a.failures or b.failures:
            found.append(_failures(a, b))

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
    p_value = math.nan
    if min(len(a), len(b)) >= MIN_SAMPLES:
        p_value = 1.0 if len({*a, *b}) == 1 else float(scipy.stats.mannwhitneyu(a, b).pvalue)
    change = stats.overhead(b, a)[1]
    return Difference(label, measure, stats.median(a).value, stats.median(b).value, change, p_value)


def _failures(a: Cell, b: Cell) -> Difference:
    counts = [[cell.failures, len(cell.samples_ms)] for cell in (a, b)]
    a_pct, b_pct = (100 * failed / (failed + passed) for failed, passed in counts)
    p_value = float(scipy.stats.fisher_exact(counts).pvalue)
    return Difference(a.label, "failed_pct", a_pct, b_pct, stats.Estimate(math.nan), p_value)


def _by_identity(results: Results) -> dict[str, Cell]:
    return {
        json.dumps([cell.experiment, cell.params], sort_keys=True): cell for cell in results.cells
    }


def _context(a: Results, b: Results) -> list[str]:
    """What else differs between the runs, and so may be the cause."""

    def facts(run: Results) -> dict[str, object]:
        emulators = {cell.info["emulator"] for cell in run.cells if "emulator" in cell.info}
        found = {**run.machine, **run.settings, "emulator": sorted(emulators)}
        versions = found.pop("versions", {})
        return {**found, **versions}

    ours, theirs = facts(a), facts(b)
    return [
        f"{name} differs: {ours[name]} in A, {theirs[name]} in B"
        for name in ours
        if name in theirs and name != "load_average" and ours[name] != theirs[name]
    ]
