"""Matplotlib figures, drawn from the JSON of a report alone."""

import math
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from entropy.ent import ideal_shannon
from entropy.sp800_90b import TITLES
from ska_kit import figures
from ska_kit.document import Plot

Json = dict[str, Any]

_BLUE, _ORANGE, _RED, _GREY = "#0072b2", "#e69f00", "#d55e00", "#555555"


def agreement_plots(scores: Json) -> list[Plot]:
    """Return the plots for the result of `agreements.score_agreements`."""
    return [
        Plot(
            "entropy-by-material",
            "Shannon entropy of each kind of material",
            partial(_by_material, scores),
        ),
        Plot("entropy-by-length", "Shannon entropy follows length", partial(_by_length, scores)),
    ]


def agreement_figures(scores: Json) -> dict[str, Figure]:
    """Return the same plots as figures, by title."""
    drawn = {}
    for plot in agreement_plots(scores):
        drawn[plot.caption] = Figure(figsize=(figures.WIDTH_INCHES, 4.4), layout="constrained")
        plot.draw(drawn[plot.caption])
    return drawn


def input_plots(scored: Json) -> list[Plot]:
    """Return the plots for one entry of a report's `inputs`."""
    plots = [Plot("bytes", "Byte counts, commonest first", partial(_byte_counts, scored))]
    if scored["sp800_90b"]["limited_by"]:
        plots.append(
            Plot(
                "estimators", "Min-entropy by estimator", partial(_estimators, scored["sp800_90b"])
            )
        )
    p_values = [p for t in scored["tests"] if t["suite"] == "SP 800-22" for p in t["p_values"]]
    if p_values:
        plots.append(Plot("p-values", "SP 800-22 p-values, in order", partial(_p_values, p_values)))
    if scored["keys"] and scored["keys"]["bias"]:
        draw = partial(_bias, scored["keys"], scored["threshold"])
        plots.append(Plot("bias", "Bias at each bit of a key", draw))
    return plots


def _axes(figure: Figure, x: str, y: str) -> Axes:
    axes = figure.subplots()
    axes.set(xlabel=x, ylabel=y)
    return axes


def _legend(figure: Figure) -> None:
    figure.legend(loc="outside upper center", ncols=4 if figure.get_figwidth() > 5 else 2)


def _by_material(scores: Json, figure: Figure) -> None:
    rows, schemes = scores["materials"], scores["schemes"]
    labels = [f"{row['name']}, {row['bytes']:,} B" for row in rows]
    order = sorted(set(labels), key=lambda label: (rows[labels.index(label)]["bytes"], label))
    figure.set_figheight(1.2 + 0.3 * len(order))
    axes = _axes(figure, "Mean Shannon entropy, bits per byte", "")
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
        axes.plot(x, y, **_marks(scheme), ms=5, label=scheme)
    axes.set_yticks(range(len(order)), order)
    axes.grid(axis="y", alpha=0.2)
    axes.invert_yaxis()
    _legend(figure)


def _by_length(scores: Json, figure: Figure) -> None:
    axes = _axes(figure, "Length, bytes", "Mean Shannon entropy, bits per byte")
    longest = max(row["bytes"] for row in scores["materials"])
    sizes = np.unique(np.geomspace(16, 2 * longest, 60).astype(int)).tolist()
    axes.plot(sizes, [ideal_shannon(size) for size in sizes], color=_GREY, label="ideal data")
    for scheme in scores["schemes"]:
        own = [row for row in scores["materials"] if row["scheme"] == scheme]
        x, y = [row["bytes"] for row in own], [row["shannon"] for row in own]
        axes.plot(x, y, **_marks(scheme), ms=8, mfc="none", label=scheme)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    _legend(figure)


def _marks(scheme: str) -> dict[str, Any]:
    colour, marker = figures.style(scheme, beside=("classic", "quantum", "hybrid"))
    return {"color": colour, "marker": marker, "ls": ""}


def _byte_counts(scored: Json, figure: Figure) -> None:
    from scipy.special import bdtrik

    axes = _axes(figure, "Rank of the byte value", "Count")
    ranks = np.arange(1, 257)
    ideal = np.ceil(bdtrik((256.5 - ranks) / 256, scored["bytes"], 1 / 256) - 1e-9)
    axes.plot(ranks, scored["byte_counts"], color=_BLUE, drawstyle="steps-mid", label="this data")
    axes.plot(ranks, ideal, "--", color=_GREY, drawstyle="steps-mid", label="ideal data")
    _legend(figure)


def _estimators(found: Json, figure: Figure) -> None:
    axes = _axes(figure, "Bits per symbol", "")
    views = (("literal", "on symbols", 1), ("bitstring", "on bits", found["width"]))
    for index, (view, label, scale) in enumerate(views):
        values = [found[view].get(name, {}).get("entropy", math.nan) * scale for name in TITLES]
        axes.plot(
            values, range(len(TITLES)), "os"[index], color=(_BLUE, _ORANGE)[index], label=label
        )
    axes.axvline(found["min_entropy"], color=_RED, lw=1, label="the least")
    axes.set_yticks(range(len(TITLES)), TITLES.values())
    axes.set(xlim=(-0.2, found["width"] + 0.2), ylim=(len(TITLES) - 0.5, -0.5))
    axes.grid(axis="y", alpha=0.2)
    _legend(figure)


def _p_values(p_values: list[float], figure: Figure) -> None:
    axes = _axes(figure, "Share of the p-values", "p-value")
    shares = (np.arange(len(p_values)) + 0.5) / len(p_values)
    axes.plot(shares, sorted(p_values), ".", color=_BLUE, label="this data")
    axes.plot((0, 1), (0, 1), "--", color=_GREY, label="ideal data")
    _legend(figure)


def _bias(keys: Json, threshold: float, figure: Figure) -> None:
    axes = _axes(figure, "Bit position, from the top of the first byte", "Standard deviations")
    positions = np.arange(len(keys["bias"])) * keys["bits_per_band"]
    axes.plot(positions, keys["bias"], ".", color=_BLUE, label="distance from half ones")
    bits = len(positions) * keys["bits_per_band"]
    limit = math.sqrt(2 * math.log(2 * bits / threshold))
    axes.axhline(limit, color=_RED, lw=1, label="fails from about here")
    axes.set_ylim(bottom=0)
    _legend(figure)
