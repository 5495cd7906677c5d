"""The kinds of plot that experiments draw, in one style."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from bench.stats import Estimate

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Okabe and Ito's palette, which colour-blind readers can tell apart.
PALETTE = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#555555", "#B8AC1A")
MARKERS = "os^Dv<>P"
_SCHEME_SLOTS = {"classic": 0, "quantum": 1, "hybrid": 2}


def colour(name: str, index: int) -> str:
    """A scheme has the same colour in every plot."""
    return PALETTE[_SCHEME_SLOTS.get(name, index) % len(PALETTE)]


def _whiskers(estimates: Sequence[Estimate]) -> list[list[float]]:
    return [
        [abs(estimate.value - estimate.low) for estimate in estimates],
        [abs(estimate.high - estimate.value) for estimate in estimates],
    ]


def lines(
    axes: "Axes", series: Mapping[str, Mapping[float, Estimate]], xlabel: str, ylabel: str
) -> None:
    """One line per name, through estimates with their intervals."""
    for index, (name, points) in enumerate(series.items()):
        xs = sorted(points)
        axes.errorbar(
            xs,
            [points[x].value for x in xs],
            _whiskers([points[x] for x in xs]),
            label=name,
            color=colour(name, index),
            marker=MARKERS[index % len(MARKERS)],
            markersize=4,
            capsize=3,
        )
    axes.set(xlabel=xlabel, ylabel=ylabel)
    axes.legend()


def bars(axes: "Axes", series: Mapping[str, Mapping[str, Estimate]], ylabel: str) -> None:
    """One cluster per category, with a bar and its interval for each name."""
    categories = list(dict.fromkeys(key for points in series.values() for key in points))
    width = 0.8 / max(len(series), 1)
    for index, (name, points) in enumerate(series.items()):
        axes.bar(
            [categories.index(key) - 0.4 + width * (index + 0.5) for key in points],
            [estimate.value for estimate in points.values()],
            width,
            yerr=_whiskers(list(points.values())),
            label=name,
            color=colour(name, index),
            error_kw={"linewidth": 0.8, "capsize": 2},
        )
    axes.set_xticks(range(len(categories)), categories)
    axes.set_ylabel(ylabel)
    axes.legend()


def boxes(axes: "Axes", samples: Mapping[str, Sequence[float]], ylabel: str) -> None:
    """A box plot per name: quartiles, whiskers at 1.5 times their range, and outliers."""
    drawn = axes.boxplot(
        [np.array(values) for values in samples.values()],
        tick_labels=list(samples),
        patch_artist=True,
        medianprops={"color": "black"},
        flierprops={"markersize": 3},
    )
    for index, (name, box) in enumerate(zip(samples, drawn["boxes"], strict=True)):
        box.set(facecolor=colour(name, index), alpha=0.75)
    axes.set_ylabel(ylabel)


def distributions(axes: "Axes", samples: Mapping[str, Sequence[float]], xlabel: str) -> None:
    """The empirical distribution of each name: every sample is one step."""
    for index, (name, values) in enumerate(samples.items()):
        if values:
            axes.ecdf(values, label=name, color=colour(name, index))
    axes.set(xlabel=xlabel, ylabel="Share of runs")
    axes.locator_params(axis="x", nbins=4)
    if any(samples.values()):
        axes.legend(loc="lower right")


def logarithmic(axes: "Axes") -> None:
    """A logarithmic y axis that starts at a power of ten and has plain numbers."""
    axes.set_yscale("log")
    axes.set_ylim(bottom=10 ** np.floor(np.log10(axes.get_ylim()[0])))
    axes.yaxis.set_major_formatter("{x:,g}")
    axes.yaxis.set_minor_formatter("")


def grid(figure: "Figure", count: int, across: int = 4) -> list["Axes"]:
    across = max(1, min(across, count))
    rows = max(1, -(-count // across))
    figure.set_figheight(1 + 1.9 * rows)
    return [figure.add_subplot(rows, across, index + 1) for index in range(count)]


def share_legend(figure: "Figure") -> None:
    """Replace the panels' legends with one above them all."""
    entries: dict[str, Artist] = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        entries.update(zip(labels, handles, strict=True))
        if legend := axes.get_legend():
            legend.remove()
    if entries:
        handles, labels = list(entries.values()), list(entries)
        figure.legend(handles, labels, loc="outside upper center", ncols=len(entries))
