"""Columns and groupings that the agreement experiments share."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from bench import stats, view
from bench.agreement.timer import series_name
from bench.results import Cell
from ska.protocol import observer

X = TypeVar("X")

BASELINE = "classic"
OVERHEAD_HEADERS = ("Over classic, ms [95% CI]", "Over classic, % [95% CI]")
CPU_HEADERS = ("Client CPU ms", "Server CPU ms")
STAGES = {
    f"{stage} ({side})": series_name(side, stage)
    for side, stage in (
        ("device", observer.KEY_GENERATION),
        ("device", observer.SECRET_GENERATION),
        ("device", observer.WRAP),
        ("server", observer.UNWRAP),
        ("server", observer.DERIVE),
        ("server", observer.SYMMETRIC_KEY),
        ("device", observer.DERIVE),
        ("device", observer.SYMMETRIC_KEY),
        ("device", observer.SESSION_KEY),
    )
}


def scheme(cell: Cell) -> str:
    return str(cell.params["scheme"])


def samples(cell: Cell, series: str | None = None) -> list[float]:
    return cell.series.get(series, []) if series else cell.samples_ms


def overhead(cell: Cell, cells: Sequence[Cell], series: str | None = None) -> list[str]:
    """The columns under `OVERHEAD_HEADERS`, against the cell that differs only in its scheme."""
    wanted = cell.params | {"scheme": BASELINE}
    baseline = next((other for other in cells if other.params == wanted), cell)
    if baseline is cell:
        return [view.MISSING] * len(OVERHEAD_HEADERS)
    estimates = stats.overhead(samples(cell, series), samples(baseline, series))
    return [view.interval(estimate, signed=True) for estimate in estimates]


def mean(cell: Cell, series: str) -> str:
    return view.figure(stats.mean(samples(cell, series)).value)


def cpu(cell: Cell) -> list[str]:
    """Means, since CPU adds up and GNU time counts it in coarse steps."""
    return [mean(cell, "client_cpu_ms"), mean(cell, "server_cpu_ms")]


def stages_in(cells: Sequence[Cell]) -> dict[str, str]:
    return {label: name for label, name in STAGES.items() if any(name in c.series for c in cells)}


def medians(
    cells: Sequence[Cell], x: Callable[[Cell], X], series: str | None = None
) -> dict[str, dict[X, stats.Estimate]]:
    """Each scheme's medians along `x`, ready to plot."""
    return {
        name: {x(cell): stats.median(samples(cell, series)) for cell in own}
        for name, own in view.group(cells, scheme).items()
    }


def setting(cells: Sequence[Cell]) -> str:
    info = cells[0].info
    if "server" in info:
        return f"The server is {info['server']}, so its CPU and stages are not seen."
    return f"Profile {info['profile']}, {info['vault']} vault."
