"""Tables and plots as data, shared by the terminal and the HTML report."""

import importlib
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from bench import stats
from bench.cli import EXPERIMENTS
from bench.errors import UsageError
from bench.results import Cell, Results
from ska_kit.document import Plot as Plot
from ska_kit.document import Section as Section
from ska_kit.document import Table as Table

K = TypeVar("K", bound=Hashable)

MISSING = "–"
TIMING_HEADERS = ("Runs", "Failed", "Median ms [95% CI]", "Mean ms [95% CI]", "p95 ms")


def figure(value: float | None) -> str:
    """Three significant digits, without an exponent."""
    if value is None or not math.isfinite(value):
        return MISSING
    digits = 2 - math.floor(math.log10(abs(value))) if value else 0
    return f"{value:,.{min(max(digits, 0), 6)}f}"


def interval(estimate: stats.Estimate, unit: str = "", *, signed: bool = False) -> str:
    if math.isnan(estimate.value):
        return MISSING
    text = ("+" if signed and estimate.value > 0 else "") + figure(estimate.value) + unit
    if math.isnan(estimate.low) and math.isnan(estimate.high):
        return text
    return f"{text} [{figure(estimate.low)}, {figure(estimate.high)}]"


def timing(cell: Cell) -> list[str]:
    """The columns under `TIMING_HEADERS`."""
    return [
        str(len(cell.samples_ms) + cell.failures),
        str(cell.failures),
        interval(stats.median(cell.samples_ms)),
        interval(stats.mean(cell.samples_ms)),
        figure(stats.p95(cell.samples_ms).value),
    ]


def typical(cell: Cell, series: str) -> str:
    """The median of one of a cell's other measures."""
    return figure(stats.median(cell.series.get(series, [])).value)


def group(cells: Iterable[Cell], key: Callable[[Cell], K]) -> dict[K, list[Cell]]:
    groups: dict[K, list[Cell]] = {}
    for cell in cells:
        groups.setdefault(key(cell), []).append(cell)
    return groups


def sections_for(results: Results) -> list[Section]:
    """A command that runs several experiments may put an `overview` before their sections."""
    overview: list[Section] = []
    if results.command in EXPERIMENTS:
        module = importlib.import_module(EXPERIMENTS[results.command][0])
        overview = module.overview(results) if hasattr(module, "overview") else []
    return overview + sections_of(results.cells)


def sections_of(cells: Sequence[Cell]) -> list[Section]:
    """Ask each experiment for its sections, and end with the failures of them all."""
    sections: list[Section] = []
    for name, own in group(cells, lambda cell: cell.experiment).items():
        if name not in EXPERIMENTS:
            raise UsageError(f"unknown experiment {name!r}. Use the bench that measured it.")
        sections += importlib.import_module(EXPERIMENTS[name][0]).sections(own)
    failures = [
        [cell.label, reason, str(count)]
        for cell in cells
        for reason, count in Counter(cell.errors).most_common()
    ]
    if failures:
        table = Table("", ["Cell", "Reason", "Runs"], failures, labels=2)
        note = "Times describe the runs that succeeded, so they flatter a cell with failures."
        sections.append(Section("Failures", tables=[table], notes=[note]))
    return sections
