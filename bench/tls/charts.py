"""The plots of `bench tls`: lines along the parameter that was swept, or else box plots."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from bench import plots, stats, view
from bench.cell import Cell, Samples
from bench.tls import labels

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Parameters that a plot can run along, in order of preference: the axis's label, and its unit.
AXES = {
    "pad_kb": ("Dummy certificates (kB)", 1),
    "size_bytes": ("Download (KiB)", 1024),
    "loss_pct": ("Loss each way (%)", 1),
    "rtt_ms": ("Round trip (ms)", 1),
    "clients": ("Clients at once", 1),
    "rate_mbit": ("Bandwidth (Mbit/s)", 1),
    "jitter_ms": ("Jitter (ms)", 1),
    "initcwnd": ("Initial window (segments)", 1),
}
MAX_PANELS = 12
# An axis is logarithmic if its largest value is this many times its smallest.
_WIDE = 30


class Chart(NamedTuple):
    name: str
    label: str
    """Of the axis. It names the statistic."""
    measure: Callable[[Cell], stats.Estimate]
    caption: str = ""
    relative: bool = False


def last_byte(cell: Cell) -> Samples:
    return cell.series.get("last_byte_ms", Samples())


def transfer_rate(cell: Cell) -> Samples:
    """In Mbit/s, over the whole connection."""
    kilobits = cell.params["size_bytes"] * 8 / 1000
    return last_byte(cell).map(lambda ms: kilobits / ms) if kilobits else Samples()


def _handshake(cell: Cell) -> Samples:
    return cell.samples_ms


def _rate(cell: Cell) -> stats.Estimate:
    return stats.median(cell.series.get("handshakes_per_second", []))


def _axis(cells: Sequence[Cell]) -> str | None:
    """The parameter that joins the most points into each line."""

    def points_a_line(axis: str) -> float:
        lines = {(labels.setting(c, axis), labels.name(c, padding=axis != "pad_kb")) for c in cells}
        return len(cells) / len(lines)

    usable = [axis for axis in AXES if all(cell.params.get(axis) is not None for cell in cells)]
    best = max(usable, key=points_a_line)
    return best if points_a_line(best) > 1 else None


def _charts(cells: list[Cell], axis: str, remark: str) -> Iterator[Chart]:
    baselines = labels.baselines(cells)

    def longer(samples: Callable[[Cell], Samples], cell: Cell) -> stats.Estimate:
        if cell is (baseline := baselines[id(cell)]):
            return stats.Estimate(0.0)
        return stats.overhead(samples(cell), samples(baseline))[1]

    against = f"The comparison is with {labels.name(cells[0])}."
    yield Chart("median", "Median handshake (ms)", lambda c: stats.median(c.samples_ms))
    yield Chart("p95", "95th percentile of handshake (ms)", lambda c: stats.p95(c.samples_ms))
    yield Chart("rate", "Median handshakes a second", _rate)
    if axis == "pad_kb":
        label = "75th percentile of handshake (ms)"
        yield Chart("p75", label, lambda c: stats.quantile(c.samples_ms, 0.75))
        label = "Median handshake, longer by (%)"
        yield Chart("slowdown", label, partial(longer, _handshake), against, relative=True)
    if any(cell.params["size_bytes"] for cell in cells):
        label = "Mean time to last byte (ms)"
        yield Chart("last-byte", label, lambda c: stats.mean(last_byte(c)), remark)
        yield Chart(
            "transfer", "Mean transfer rate (Mbit/s)", lambda c: stats.mean(transfer_rate(c))
        )
    if axis == "size_bytes":
        label = "Median time to last byte, longer by (%)"
        yield Chart(
            "share", label, partial(longer, last_byte), f"{against} {remark}", relative=True
        )
    if any(cell.params["size_bytes"] and cell.params["loss_pct"] for cell in cells):
        yield Chart("mean", "Mean handshake (ms)", lambda c: stats.mean(c.samples_ms))


def _is_wide(values: Sequence[float]) -> bool:
    known = [value for value in values if not math.isnan(value)]
    return bool(known) and min(known) > 0 and max(known) > _WIDE * min(known)


def _draw_lines(chart: Chart, axis: str, panels: dict[str, list[Cell]], figure: Figure) -> None:
    xlabel, unit = AXES[axis]
    xs: list[float] = []
    ys: list[float] = []
    grid = plots.grid(figure, len(panels), across=2)
    first = grid[0]
    if axis in ("clients", "pad_kb", "initcwnd"):
        first.locator_params(axis="x", integer=True)
    for axes, (title, cells) in zip(grid, panels.items(), strict=True):
        named = view.group(cells, partial(labels.name, padding=axis != "pad_kb"))
        series: dict[str, dict[float, stats.Estimate]] = {
            name: {cell.params[axis] / unit: chart.measure(cell) for cell in own}
            for name, own in named.items()
        }
        plots.lines(axes, series, xlabel, chart.label)
        axes.set_title(title)
        xs += (x for line in series.values() for x in line)
        ys += (point.value for line in series.values() for point in line.values())
    if _is_wide(xs):
        first.set_xscale("log")
        plots.plain_ticks(first.xaxis)
    if not chart.relative and _is_wide(ys):
        first.set_yscale("log")
        plots.plain_ticks(first.yaxis)
    elif not chart.relative:
        plots.from_zero(first)
    plots.share_legend(figure)


def _draw_boxes(
    samples: Callable[[Cell], Samples], label: str, panels: dict[str, list[Cell]], figure: Figure
) -> None:
    grid: list[Axes] = plots.grid(figure, len(panels), across=1)
    # The panels share their rows, so each has them all.
    rows: dict[str, Samples] = {labels.name(c): Samples() for own in panels.values() for c in own}
    for axes, (title, cells) in zip(grid, panels.items(), strict=True):
        plots.boxes(axes, rows | {labels.name(cell): samples(cell) for cell in cells}, label)
        axes.set_title(title)
    if _is_wide([value for own in panels.values() for cell in own for value in samples(cell)]):
        grid[0].set_xscale("log")
        plots.plain_ticks(grid[0].xaxis)
    else:
        grid[0].set_xlim(left=0)
    plots.share_legend(figure)


def plots_of(cells: list[Cell], stem: str, remark: str) -> Iterator[view.Plot]:
    """`remark` goes beside the plots of the time to last byte."""
    if not (cells := [cell for cell in cells if cell.samples_ms]):
        return
    kinds: dict[str, tuple[str, Callable[..., None]]] = {}
    if axis := _axis(cells):
        for chart in _charts(cells, axis, remark):
            if not all(math.isnan(chart.measure(cell).value) for cell in cells):
                caption = f"{chart.label}, with 95% intervals. {chart.caption}".strip()
                kinds[chart.name] = caption, partial(_draw_lines, chart, axis)
    else:
        for name, what, samples, more in (
            ("handshake", "Handshake (ms)", _handshake, ""),
            ("last-byte", "Time to last byte (ms)", last_byte, remark),
            ("transfer", "Transfer rate (Mbit/s)", transfer_rate, ""),
        ):
            if samples is _handshake or any(cell.params["size_bytes"] for cell in cells):
                label = f"{what}: median, quartiles and outliers"
                kinds[name] = f"{label}. {more}".strip(), partial(_draw_boxes, samples, label)

    panels = list(view.group(cells, partial(labels.setting, without=axis)).items())
    for name, (caption, draw) in kinds.items():
        for start in range(0, len(panels), MAX_PANELS):
            page = partial(draw, dict(panels[start : start + MAX_PANELS]))
            yield view.Plot(f"{stem}-{name}" + (f"-{start}" if start else ""), caption, page)
