"""Matplotlib figures, drawn from the JSON of a report alone."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from entropy.ent import ideal_shannon
from entropy.sp800_90b import TITLES

Json = dict[str, Any]

_BLUE, _ORANGE, _GREEN, _RED, _GREY = "#0072b2", "#e69f00", "#009e73", "#d55e00", "#555555"


def agreement_figures(scores: Json) -> dict[str, Figure]:
    """Return figures, by title, for the result of `agreements.score_agreements`."""
    return {
        "Shannon entropy of each kind of material": _by_material(scores),
        "Shannon entropy follows length": _by_length(scores),
    }


def input_figures(scored: Json) -> dict[str, Figure]:
    """Return figures, by title, for one entry of a report's `inputs`."""
    figures = {"Byte counts, commonest first": _byte_counts(scored)}
    if scored["sp800_90b"]["limited_by"]:
        figures["Min-entropy by estimator"] = _estimators(scored["sp800_90b"])
    p_values = [p for t in scored["tests"] if t["suite"] == "SP 800-22" for p in t["p_values"]]
    if p_values:
        figures["SP 800-22 p-values, in order"] = _p_values(p_values)
    if scored["keys"] and scored["keys"]["bias"]:
        figures["Bias at each bit of a key"] = _bias(scored["keys"], scored["threshold"])
    return figures


def _canvas(x: str, y: str, size: tuple[float, float] = (5.6, 3.6)) -> tuple[Figure, Axes]:
    figure = Figure(figsize=size, layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel=x, ylabel=y)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _finish(figure: Figure) -> Figure:
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    return figure


def _by_material(scores: Json) -> Figure:
    rows, schemes = scores["materials"], scores["schemes"]
    labels = [f"{row['name']}, {row['bytes']:,} B" for row in rows]
    order = sorted(set(labels), key=lambda label: (rows[labels.index(label)]["bytes"], label))
    figure, axes = _canvas("Mean Shannon entropy, bits per byte", "", (8, 1.2 + 0.3 * len(order)))
    ideals = [rows[labels.index(label)]["ideal_shannon"] for label in order]
    axes.plot(
        ideals, range(len(order)), "|", ms=18, mew=2, color=_GREY, label="ideal at that length"
    )
    for index, scheme in enumerate(schemes):
        shift = 0.22 * (index - (len(schemes) - 1) / 2)
        own = [
            (r, order.index(n)) for r, n in zip(rows, labels, strict=True) if r["scheme"] == scheme
        ]
        x, y = [row["shannon"] for row, _ in own], [place + shift for _, place in own]
        axes.plot(x, y, **_marks(index), ms=5, label=scheme)
    axes.set_yticks(range(len(order)), order)
    axes.grid(axis="y", alpha=0.2)
    axes.invert_yaxis()
    return _finish(figure)


def _by_length(scores: Json) -> Figure:
    figure, axes = _canvas("Length, bytes", "Mean Shannon entropy, bits per byte", (8, 4.4))
    longest = max(row["bytes"] for row in scores["materials"])
    sizes = np.unique(np.geomspace(16, 2 * longest, 60).astype(int)).tolist()
    axes.plot(sizes, [ideal_shannon(size) for size in sizes], color=_GREY, label="ideal data")
    for index, scheme in enumerate(scores["schemes"]):
        own = [row for row in scores["materials"] if row["scheme"] == scheme]
        x, y = [row["bytes"] for row in own], [row["shannon"] for row in own]
        axes.plot(x, y, **_marks(index), ms=8, mfc="none", label=scheme)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    return _finish(figure)


def _marks(index: int) -> dict[str, Any]:
    return {"color": (_BLUE, _ORANGE, _GREEN)[index % 3], "marker": "os^"[index % 3], "ls": ""}


def _byte_counts(scored: Json) -> Figure:
    from scipy.special import bdtrik

    figure, axes = _canvas("Rank of the byte value", "Count")
    ranks = np.arange(1, 257)
    ideal = np.ceil(bdtrik((256.5 - ranks) / 256, scored["bytes"], 1 / 256) - 1e-9)
    axes.plot(ranks, scored["byte_counts"], color=_BLUE, drawstyle="steps-mid", label="this data")
    axes.plot(ranks, ideal, "--", color=_GREY, drawstyle="steps-mid", label="ideal data")
    return _finish(figure)


def _estimators(found: Json) -> Figure:
    figure, axes = _canvas("Bits per byte", "")
    views = (("literal", "on bytes", 1), ("bitstring", "on bits", found["width"]))
    for index, (view, label, scale) in enumerate(views):
        values = [found[view].get(name, {}).get("entropy", math.nan) * scale for name in TITLES]
        axes.plot(values, range(len(TITLES)), **_marks(index), label=label)
    axes.axvline(found["min_entropy"], color=_RED, lw=1, label="the least")
    axes.set_yticks(range(len(TITLES)), TITLES.values())
    axes.set(xlim=(-0.2, 8.2), ylim=(len(TITLES) - 0.5, -0.5))
    axes.grid(axis="y", alpha=0.2)
    return _finish(figure)


def _p_values(p_values: list[float]) -> Figure:
    figure, axes = _canvas("Share of the p-values", "p-value")
    shares = (np.arange(len(p_values)) + 0.5) / len(p_values)
    axes.plot(shares, sorted(p_values), ".", color=_BLUE, label="this data")
    axes.plot((0, 1), (0, 1), "--", color=_GREY, label="ideal data")
    return _finish(figure)


def _bias(keys: Json, threshold: float) -> Figure:
    figure, axes = _canvas("Bit position, from the top of the first byte", "Standard deviations")
    positions = np.arange(len(keys["bias"])) * keys["bits_per_band"]
    axes.plot(positions, keys["bias"], ".", color=_BLUE, label="distance from half ones")
    bits = len(positions) * keys["bits_per_band"]
    limit = math.sqrt(2 * math.log(2 * bits / threshold))
    axes.axhline(limit, color=_RED, lw=1, label="fails from about here")
    axes.set_ylim(bottom=0)
    return _finish(figure)
