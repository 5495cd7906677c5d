"""`bench entropy`: the Shannon entropy of each kind of key material, as the paper reports it."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from bench import options, plots, progress, view
from bench.errors import UsageError
from bench.results import Cell
from bench.session import Session

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def add_options(parser: argparse.ArgumentParser) -> None:
    options.add_runs(parser)
    options.add_schemes(parser)


def check(sweeps: Sequence[argparse.Namespace]) -> None:
    if len(sweeps) > 1:
        raise UsageError("a study can score entropy once. Give one sweep all of the schemes.")
    if not _built_in(sweeps[0]):
        raise UsageError(f"entropy is scored only for {', '.join(options.BUILT_IN_SCHEMES)}")


def _built_in(args: argparse.Namespace) -> list[str]:
    return [name for name in args.scheme if name in options.BUILT_IN_SCHEMES]


def run(args: argparse.Namespace, session: Session) -> None:
    # Entropy does not drift from one process to the next, so one replicate does it all.
    if "entropy" not in session.extras:
        from entropy.agreements import score_agreements

        progress.note("Entropy of the key material")
        session.extras["entropy"] = score_agreements(_built_in(args), args.runs)
        session.save()


def sections(cells: Sequence[Cell]) -> list[view.Section]:
    return []


def findings(scores: dict[str, Any]) -> list[view.Section]:
    from entropy.plots import agreement_plots

    rows = [
        [
            row["scheme"],
            row["name"],
            f"{row['bytes']:,}",
            f"{row['shannon']:.3f}",
            f"{row['ideal_shannon']:.3f}",
        ]
        for row in scores["materials"]
    ]
    headers = "Scheme", "Material", "Bytes", "Shannon, bits per byte", "Ideal at that length"
    note = (
        "The paper found scores near 8, and higher for post-quantum material. That is an effect of "
        "length: a perfect 32-byte key scores 4.88. "
        f"The verdict of `entropy report` on this material: {scores['verdict']}."
    )
    method = (
        "The mean Shannon entropy of each kind of material, from agreements on throwaway keys. "
        "Only built-in schemes are scored."
    )
    table = view.Table("", headers, rows, labels=2)
    drawn = [replace(plot, draw=partial(_fitted, plot)) for plot in agreement_plots(scores)]
    return [view.Section("Entropy", method, [table], drawn, [note])]


def _fitted(plot: view.Plot, figure: Figure) -> None:
    """Finish a plot of `entropy` as our own are, so that it fits any width."""
    plot.draw(figure)
    figure.legends.clear()
    if (axes := figure.axes[0]).get_xscale() == "log":
        plots.plain_ticks(axes.xaxis)
    plots.share_legend(figure)
