"""The tables and plot of `bench peers`."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

from bench import plots, stats, view
from bench.baselines.targets import DIFFERENCES, WORK, Outcome, outcomes
from bench.results import Cell
from ska_kit import figures

if TYPE_CHECKING:
    from matplotlib.figure import Figure

METHOD = (
    "SKA, with the hybrid scheme, and its baselines take turns on loopback after a warm-up. Every "
    "agreed key is compared at both ends. A ratio is of medians, with a 95% interval."
)
_SERIES = {
    "server_cpu_ms": ", server CPU",
    "all_done_ms": ", until all finish",
    "per_key_ms": ", per key",
}
_IN_MEMORY = ("tmpfs", "ramfs")


def _work(work: str, cell: Cell | None) -> str:
    if cell:
        return WORK[work].format(**cell.params)
    return work if "{" in WORK[work] else WORK[work]


def _name(outcome: Outcome) -> str:
    return _work(outcome.goal.work, outcome.ours) + _SERIES.get(outcome.goal.series or "", "")


def _baseline(outcome: Outcome) -> str:
    if outcome.goal.baseline == "library":
        return "the embedded vault"
    return _work(outcome.goal.baseline, outcome.theirs)


def _row(outcome: Outcome) -> list[str]:
    goal, ratio = outcome.goal, outcome.ratio
    ours, theirs = (
        view.figure(stats.median(outcome.samples(cell)).value)
        for cell in (outcome.ours, outcome.theirs)
    )
    target = f"{goal.factor:g}× faster" if goal.faster else f"at most {goal.factor:g}×"
    figures = ours, theirs, view.interval(ratio, "×"), target
    return [
        view.Name(_name(outcome), outcome.ours),
        _baseline(outcome),
        *figures,
        outcome.verdict(ratio),
    ]


def _draw(measured: Sequence[Outcome], figure: Figure) -> None:
    series: dict[str, dict[str, stats.Estimate]] = {}
    for outcome in measured:
        value, low, high = ratio = outcome.ratio
        speed = ratio if outcome.goal.faster else stats.Estimate(1 / value, 1 / high, 1 / low)
        row = f"{_name(outcome)}, against {_baseline(outcome)}".replace("`", "")
        series.setdefault(view.Name("SKA", outcome.ours), {})[row] = speed
    figures.reserve("SKA")
    axes = figure.add_subplot()
    plots.points(axes, series, "Baseline's median time over SKA's", log=True)
    axes.axvline(1, color="black", linewidth=0.8)
    plots.share_legend(figure)


def _notes(cells: Sequence[Cell]) -> Iterator[str]:
    missing = [reason for cell in cells for reason in cell.info["missing"].values()]
    yield from (f"Missing: {reason.rstrip('.')}." for reason in dict.fromkeys(missing))
    differences = (DIFFERENCES.get(cell.params["work"]) for cell in cells)
    yield from filter(None, dict.fromkeys(differences))
    if cells[0].info["file_system"] in _IN_MEMORY:
        yield (
            "The temporary folder is in memory, where durable writes are free, which flatters SKA. "
            "Set TMPDIR to a folder on a disk."
        )


def sections(cells: Sequence[Cell]) -> list[view.Section]:
    compared = list(outcomes(cells))
    headers = ["SKA", "Baseline", "SKA ms", "Baseline ms", "Ratio [95% CI]", "Target", "Result"]
    times = [
        [cell.params["part"], view.name(_work(cell.params["work"], cell), cell), *view.timing(cell)]
        for cell in cells
    ]
    tables = [
        view.Table("Everything timed", ["Part", "Work", *view.TIMING_HEADERS], times, labels=2),
        view.Table("Medians against the targets", headers, list(map(_row, compared)), labels=2),
    ]
    section = view.Section("SKA beside its baselines", METHOD, tables, notes=list(_notes(cells)))
    if measured := [
        each for each in compared if each.samples(each.ours) and each.samples(each.theirs)
    ]:
        caption = "SKA is the faster to the right of the line. The intervals are at 95%."
        section.plots.append(view.Plot("peers", caption, partial(_draw, measured)))
    return [section]
