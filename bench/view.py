"""Tables and plots as data, shared by the terminal and the HTML report."""

import importlib
import math
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeVar

import rich.box
import rich.console
import rich.table

from bench import stats
from bench.cli import EXPERIMENTS
from bench.errors import UsageError
from bench.results import Cell, Results

if TYPE_CHECKING:
    from matplotlib.figure import Figure

K = TypeVar("K", bound=Hashable)

MISSING = "–"
TIMING_HEADERS = ("Runs", "Failed", "Median ms [95% CI]", "Mean ms [95% CI]", "p95 ms")


@dataclass
class Table:
    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    labels: int = 1
    """How many leading columns name the row; the rest are figures, set flush right."""


@dataclass
class Plot:
    name: str
    """The stem of the image's file name."""
    caption: str
    draw: Callable[["Figure"], object]
    """Draws on the figure that it is given, or returns one of its own."""


@dataclass
class Section:
    title: str
    method: str = ""
    """How the figures were measured. Only the report shows it."""
    tables: list[Table] = field(default_factory=list)
    plots: list[Plot] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """Findings and warnings, shown under the tables."""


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


def print_sections(sections: Iterable[Section]) -> None:
    width = None if sys.stdout.isatty() else 160
    console = rich.console.Console(markup=False, highlight=False, emoji=False, width=width)
    for section in sections:
        if section.tables or section.notes:
            console.print(f"\n{section.title}", style="bold")
        for table in section.tables:
            if table.title:
                console.print(table.title, style="italic")
            for grid in _grids(table, console.width):
                console.print(grid)
        for note in section.notes:
            console.print(note)


def _grids(table: Table, width: int) -> Iterator[rich.table.Table]:
    """Cut a table that is too wide into several with the same labels, so no figure is folded."""
    needs = [
        max(map(len, ["", *header.split(), *(row[index] for row in table.rows)]))
        for index, header in enumerate(table.headers)
    ]
    labels = list(range(min(table.labels, len(needs))))
    # Long labels can wrap, so they claim half of the width at most.
    room = width - min(sum(needs[index] + 2 for index in labels), width // 2) - 1
    parts: list[list[int]] = [[]]
    for index in range(len(labels), len(needs)):
        if parts[-1] and sum(needs[each] + 2 for each in [*parts[-1], index]) > room:
            parts.append([])
        parts[-1].append(index)
    for part in parts:
        grid = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for index in labels:
            grid.add_column(table.headers[index], overflow="fold")
        tight = sum(max(needs[each], len(table.headers[each])) + 2 for each in part) > room
        for index in part:
            grid.add_column(
                table.headers[index],
                justify="right",
                overflow="fold",
                width=needs[index] if tight and needs[index] < room else None,
            )
        for row in table.rows:
            grid.add_row(*(row[index] for index in labels + part))
        yield grid
