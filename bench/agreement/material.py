"""`bench entropy`: the Shannon entropy of each kind of key material, as the paper reports it."""

import argparse
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from bench import options, plots, progress, stats, view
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
    caption = "Mean Shannon entropy of each kind of material, beside ideal data of its length."
    note = (
        "The paper found scores near 8, and higher for post-quantum material. That is an effect of "
        "length: a perfect 32-byte key scores 4.88. "
        f"The verdict of `entropy report` on this material: {scores['verdict']}."
    )
    method = (
        "The mean Shannon entropy of each kind of material, from agreements on throwaway keys. "
        "Only built-in schemes are scored."
    )
    plot = view.Plot("entropy", caption, partial(_draw, scores["materials"]))
    return [view.Section("Entropy", method, [view.Table("", headers, rows, 2)], [plot], [note])]


def _draw(materials: list[dict[str, Any]], figure: "Figure") -> None:
    ideal = plots.Reference("ideal at that length")
    series: dict[str, dict[str, stats.Estimate]] = {ideal: {}}
    series |= {row["scheme"]: {} for row in materials}
    for row in sorted(materials, key=lambda row: (row["bytes"], row["name"])):
        label = f"{row['name']}, {row['bytes']:,}\N{NO-BREAK SPACE}B"
        series[ideal][label] = stats.Estimate(row["ideal_shannon"])
        series[row["scheme"]][label] = stats.Estimate(row["shannon"])
    plots.points(figure.subplots(), series, "Mean Shannon entropy, bits per byte")
    plots.share_legend(figure)
