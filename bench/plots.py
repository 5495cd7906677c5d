"""The kinds of plot that experiments draw. None sets a figure's width, which is the user's."""

import math
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from bench.stats import Estimate
from bench.view import Name
from ska_kit import figures

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.figure import Figure

PANEL_INCHES = 2.4
_PLAIN = "{x:,.10g}"
# Overlaid files share a contender's colour, and differ in these.
_DASHES = "-", "--", ":", "-."
_FILLS = "full", "none", "left", "bottom"


class Reference(str):
    """The name of a series that is no contender, such as a published or an ideal value."""


def look(name: str, beside: Iterable[str] = (), **changes: Any) -> dict[str, Any]:
    """How a contender is drawn, as arguments of `Axes.plot`."""
    if isinstance(name, Reference):
        return {"color": figures.REFERENCE, "marker": "x", "markersize": 4.5, **changes}
    own, *others = (each if isinstance(each, Name) else Name(each) for each in (name, *beside))
    style = figures.style(own.contender, (other.contender for other in others))
    return {
        "color": style.colour,
        "marker": style.marker,
        "markersize": 4.5,
        "linewidth": 1.3,
        "linestyle": _DASHES[own.file_number % len(_DASHES)],
        "fillstyle": _FILLS[own.file_number % len(_FILLS)],
        **changes,
    }


def lines(
    axes: Axes, series: Mapping[str, Mapping[float, Estimate]], xlabel: str, ylabel: str
) -> None:
    """One line per name, through estimates with their intervals."""
    for name, points in series.items():
        xs = sorted(points)
        estimates = [points[x] for x in xs]
        values, style = [estimate.value for estimate in estimates], look(name, series)
        axes.errorbar(
            xs, values, _whiskers(estimates), label=name, capsize=2, elinewidth=0.8, **style
        )
    axes.set(xlabel=xlabel, ylabel=ylabel)
    measured = sorted({x for points in series.values() for x in points})
    # The values that were measured make the best ticks, if they are few and far enough apart.
    if measured[1:] and min(np.diff(measured)) > 0.19 * np.ptp(measured):
        axes.set_xticks(measured)
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_formatter(_PLAIN)


def points(
    axes: Axes, series: Mapping[str, Mapping[str, Estimate]], xlabel: str, *, log: bool = False
) -> None:
    """One row per category, with a dot and its interval for each name."""
    rows = list(dict.fromkeys(row for own in series.values() for row in own))
    crowd = max((sum(row in own for own in series.values()) for row in rows), default=1)
    for name, own in series.items():
        places = []
        for row in own:
            rivals = [other for other in series if row in series[other]]
            places.append(
                rows.index(row) + (rivals.index(name) - (len(rivals) - 1) / 2) / (crowd + 1)
            )
        values = [estimate.value for estimate in own.values()]
        style = look(name, series, linestyle="none")
        whiskers = _whiskers(list(own.values()))
        axes.errorbar(values, places, xerr=whiskers, label=name, capsize=1.5, **style)
    _label_rows(axes, rows, 0.08 * (crowd + 1))
    axes.set_xlabel(xlabel)
    axes.xaxis.set_major_formatter(_PLAIN)
    if log and any(each.value > 0 for own in series.values() for each in own.values()):
        axes.set_xscale("log")
        plain_ticks(axes.xaxis)


def boxes(axes: Axes, samples: Mapping[str, Sequence[float]], xlabel: str) -> None:
    """A row per name: quartiles, whiskers at up to 1.5 times their range, and outliers."""
    for row, (name, values) in enumerate(samples.items()):
        if values:
            axes.boxplot(
                np.array(values),
                positions=[row],
                widths=0.6,
                orientation="horizontal",
                manage_ticks=False,
                patch_artist=True,
                boxprops={"facecolor": look(name, samples)["color"], "alpha": 0.75},
                medianprops={"color": "black"},
                flierprops={"markersize": 3},
            )
    _label_rows(axes, list(samples), 0.24)
    axes.set_xlabel(xlabel)


def distributions(axes: Axes, samples: Mapping[str, Sequence[float]], xlabel: str) -> None:
    """The empirical distribution of each name: every sample is one step."""
    for name, values in samples.items():
        if values:
            axes.ecdf(values, label=name, **look(name, samples, marker=""))
    axes.set(xlabel=xlabel, ylabel="Fraction of runs")
    axes.xaxis.set_major_formatter(_PLAIN)


def from_zero(axes: Axes) -> None:
    """Extend the y axis, and any that share it, down to zero. Nothing is cut off."""
    low, high = axes.get_ylim()
    axes.set_ylim(min(axes.dataLim.y0, 0) if low < 0 else 0, high + 0.04 * max(low, 0))


def plain_ticks(axis: Axis) -> None:
    """Label a logarithmic axis with plain numbers, and with as many as there is room for."""
    from matplotlib import ticker

    class Ticks(ticker.Locator):
        def __call__(self) -> list[float]:
            low, high = sorted(axis.get_view_interval())
            room = max(2, axis.get_tick_space() * (2 if axis is axis.axes.xaxis else 3) // 3)
            if high < 4 * low:
                return list(ticker.MaxNLocator(min(room, 5)).tick_values(low, high))
            powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
            for steps in (1, 2, 5), (1, 3), (1,):
                ticks = [t for p in powers for s in steps if low <= (t := s * 10.0**p) <= high]
                if len(ticks) <= room:
                    break
            return ticks[:: math.ceil(len(ticks) / room) or 1]

    axis.set_major_locator(Ticks())
    axis.set_major_formatter(_PLAIN)
    axis.set_minor_formatter("")


def grid(figure: Figure, count: int, across: int = 3, *, share: bool = True) -> list[Axes]:
    """As many panels in a row as the width allows. They `share` axes if they are compared."""
    # Stacked in one column of a page, many panels would be higher than the page.
    fit = int(figure.get_figwidth() / (PANEL_INCHES if count <= 3 else 0.65 * PANEL_INCHES))
    rows = max(1, math.ceil(count / max(1, min(across, fit))))
    across = max(1, math.ceil(count / rows))
    panel = 0.55 + 0.45 * figure.get_figwidth() / across
    figure.set_figheight(0.7 + rows * min(2.6 if rows == 1 else 1.55, panel))
    panels = list(figure.subplots(rows, across, sharex=share, sharey=share, squeeze=False).flat)
    for index in range(count, len(panels)):
        panels[index].remove()
        panels[index - across].tick_params(labelbottom=True)
    return panels[:count]


def share_legend(figure: Figure) -> None:
    """Finish a figure: one legend above all panels, and each shared axis label once."""
    entries: dict[str, Artist] = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        entries.update(zip(labels, handles, strict=True))
        if legend := axes.get_legend():
            legend.remove()
    _fit_labels(figure)
    if entries:
        room = _letters(figure.get_figwidth())
        labels = [textwrap.fill(label, room - 6) for label in entries]
        across = max(1, min(len(labels), room // (max(map(len, labels)) + 6)))
        rows = math.ceil(len(labels) / across)
        figure.legend(
            list(entries.values()),
            labels,
            loc="outside upper center",
            ncols=math.ceil(len(labels) / rows),
            columnspacing=1.2,
            handletextpad=0.4,
        )
        lines = rows + sum(label.count("\n") for label in labels)
        figure.set_figheight(figure.get_figheight() + 0.18 * (lines - 1))


def _fit_labels(figure: Figure) -> None:
    specs = {axes: spec for axes in figure.axes if (spec := axes.get_subplotspec())}
    places = {(spec.rowspan.start, spec.colspan.start) for spec in specs.values()}
    same_x, same_y = (
        len({getattr(axes, label)() for axes in specs}) == 1
        for label in ("get_xlabel", "get_ylabel")
    )
    for axes, spec in specs.items():
        rows, across = spec.get_gridspec().get_geometry()
        row, column = spec.rowspan.start, spec.colspan.start
        longest = max(
            (len(line) for t in axes.get_yticklabels() for line in t.get_text().split("\n")),
            default=0,
        )
        wide = max(12, (_letters(figure.get_figwidth()) - longest - 4) // across)
        high = max(12, _letters(1.1 * (figure.get_figheight() - 0.7) / rows))
        inner_x, inner_y = same_x and (row + 1, column) in places, same_y and column > 0
        axes.set_title(textwrap.fill(axes.get_title(), wide))
        axes.set_xlabel("" if inner_x else textwrap.fill(axes.get_xlabel(), wide))
        axes.set_ylabel("" if inner_y else textwrap.fill(axes.get_ylabel(), high))


def _label_rows(axes: Axes, names: Sequence[str], row_inches: float) -> None:
    """Name the rows from the top down, and make the figure high enough for them."""
    figure: Any = axes.figure
    labels = [textwrap.fill(name, _letters(0.42 * figure.get_figwidth())) for name in names]
    axes.set_yticks(range(len(names)), labels)
    axes.set_yticks(np.arange(len(names) - 1) + 0.5, minor=True)
    axes.set_ylim(max(len(names), 1) - 0.5, -0.5)
    axes.tick_params(axis="y", which="both", length=0)
    axes.grid(False, axis="y")
    axes.grid(True, axis="y", which="minor", color="#f0f0f0")
    text_inches = 0.06 + 0.15 * max((label.count("\n") + 1 for label in labels), default=1)
    spec = axes.get_subplotspec()
    stacked = spec.get_gridspec().nrows if spec else 1
    needed = 0.4 + stacked * (0.6 + len(names) * max(row_inches, text_inches))
    figure.set_figheight(max(needed, figure.get_figheight()) if figure.axes[1:] else needed)


def _letters(inches: float) -> int:
    """About how many letters of the current font fit in that length."""
    from matplotlib import rcParams

    return int(inches * 72 / (0.58 * rcParams["font.size"]))


def _whiskers(estimates: Sequence[Estimate]) -> list[list[float]]:
    return [
        [abs(estimate.value - estimate.low) for estimate in estimates],
        [abs(estimate.high - estimate.value) for estimate in estimates],
    ]
