"""From cells to the sections that the terminal, the page and every export share."""

import math
import shlex
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Self

from bench import experiments, stats
from bench.cell import STAND_IN_MARK, Cell
from bench.plan import Plan
from bench.results import Results
from ska_kit.document import Plot as Plot
from ska_kit.document import Section as Section
from ska_kit.document import Table as Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SectionsOf = Callable[[Results], list[Section]]

MISSING = "–"
TIMING_HEADERS = ("Runs", "Failed", "Median ms [95% CI]", "Mean ms [95% CI]", "p95 ms")


class Name(str):
    """A contender's name as it is shown, which remembers what decides its look in a plot."""

    contender: str
    stand_in: bool
    file_number: int

    def __new__(cls, contender: str, cell: Cell | None = None) -> Self:
        stand_in, file = bool(cell and cell.stand_in), cell and cell.params.get("file")
        self = super().__new__(
            cls, contender + STAND_IN_MARK * stand_in + (f" ({file})" if file else "")
        )
        self.contender, self.stand_in = contender, stand_in
        self.file_number = cell.info.get("file_number", 0) if cell else 0
        return self


def name(contender: str, cell: Cell) -> Name:
    """The name for a row or series: marked if it is a stand-in, and by its file in an overlay."""
    return Name(contender, cell)


def figure(value: float | None) -> str:
    """Three significant digits, without an exponent."""
    if value is None or not math.isfinite(value):
        return MISSING
    digits = 2 - math.floor(math.log10(abs(value))) if value else 0
    return f"{value:,.{min(max(digits, 0), 9)}f}"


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


def group[K: Hashable](cells: Iterable[Cell], key: Callable[[Cell], K]) -> dict[K, list[Cell]]:
    groups: dict[K, list[Cell]] = {}
    for cell in cells:
        groups.setdefault(key(cell), []).append(cell)
    return groups


def footnote(cells: Iterable[Cell]) -> str:
    reasons = dict.fromkeys(cell.stand_in.rstrip(".") for cell in cells if cell.stand_in)
    return f"{STAND_IN_MARK} Stand-in: {'; '.join(reasons)}." if reasons else ""


def sections_for(results: Results) -> list[Section]:
    return opening(results) + sections_of(results.cells) + closing(results)


def opening(results: Results) -> list[Section]:
    """What stands before the sections of a file's cells."""
    sections = list(_study(results.plan)) if results.plan else []
    if results.command == "paper":
        from bench.agreement import published

        sections += published.overview(results)
    return list(map(_without_empty_columns, sections))


def closing(results: Results) -> list[Section]:
    sections = [
        section
        for experiment, extra in results.extras.items()
        if experiment in experiments.EXPERIMENTS
        and (findings := getattr(experiments.module(experiment), "findings", None))
        for section in findings(extra)
    ]
    if rows := [
        [cell.label, reason, str(count)]
        for cell in results.skipped
        for reason, count in Counter(cell.skipped.values()).items()
    ]:
        table = Table("", ["Cell", "Reason", "Replicates"], rows, labels=2)
        sections.append(Section("Skipped", tables=[table]))
    return _with_footnotes(sections, results.skipped)


def sections_of(cells: Sequence[Cell]) -> list[Section]:
    """Ask each experiment for its sections, and end with the failures of them all."""
    sections: list[Section] = []
    for experiment, own in group(cells, lambda cell: cell.experiment).items():
        sections += experiments.module(experiment).sections(own)
    failures = [
        [cell.label, reason, str(count)]
        for cell in cells
        for reason, count in Counter(cell.errors).most_common()
    ]
    if failures:
        table = Table("", ["Cell", "Reason", "Runs"], failures, labels=2)
        note = "Times describe the runs that succeeded, so they flatter a cell with failures."
        sections.append(Section("Failures", tables=[table], notes=[note]))
    return _with_footnotes(list(map(_without_empty_columns, sections)), cells)


def _study(plan: Plan) -> Iterable[Section]:
    if not (study := plan.study):
        return
    notes = [f"{study.citation.rstrip('.')}."] if study.citation else []
    notes += [f"Published: {study.published.rstrip('.')}."] if study.published else []
    differences = list(study.differences)
    if plan.quick:
        differences.append("This is the quick form, with fewer runs or cells.")
    if plan.overrides:
        differences.append(f"The command line overrode the file: `{shlex.join(plan.overrides)}`.")
    yield Section(study.title, notes=notes + [f"Difference: {each}" for each in differences])


def _without_empty_columns(section: Section) -> Section:
    """Leave out a figure that no row has the samples for."""
    for table in section.tables:
        kept = [
            column
            for column in range(len(table.headers))
            if not table.holds_figures(column) or any(row[column] != MISSING for row in table.rows)
        ]
        table.headers = [table.headers[column] for column in kept]
        table.rows = [[row[column] for column in kept] for row in table.rows]
    return section


def _with_footnotes(sections: list[Section], cells: Sequence[Cell]) -> list[Section]:
    """Explain the mark of a stand-in inside each table and plot, as those are exported alone."""
    if note := footnote(cells):
        for section in sections:
            for table in section.tables:
                texts = table.title, *table.headers, *(text for row in table.rows for text in row)
                if any(STAND_IN_MARK in text for text in texts):
                    table.note = f"{table.note} {note}".lstrip()
            for plot in section.plots:
                plot.draw = partial(_draw_with_footnote, plot.draw)
    return sections


def _draw_with_footnote(draw: Callable[[Figure], object], canvas: Figure) -> None:
    from matplotlib.text import Text

    draw(canvas)
    if any(STAND_IN_MARK in text.get_text() for text in canvas.findobj(Text)):
        note = f"{STAND_IN_MARK} A stand-in, not the real algorithm."
        canvas.supxlabel(note, x=0.01, ha="left", fontsize="small")
