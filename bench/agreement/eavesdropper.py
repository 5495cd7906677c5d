"""`bench eavesdropper`: can a listener tell classical enrolments from post-quantum ones?

The paper concludes that higher entropy gives post-quantum traffic away. But Shannon entropy rises
with length, so this asks a classifier three times: by entropy, by size, and by entropy at one size.
"""

import argparse
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from bench import options, plots, stats, view
from bench.agreement import columns, setup, target, trial
from bench.agreement.tap import Tap
from bench.errors import BenchError
from bench.results import Cell
from bench.session import Session
from ska.protocol.observer import Observer

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SOURCES = {"stream": "TLS stream", "shares": "wrapped shares"}
CLUES = {"entropy": "entropy", "bytes": "size", "cut_entropy": "entropy at equal sizes"}
# Sizes vary by a few bytes from run to run, so the common size leaves a margin.
MARGIN_BYTES = 32
METHOD = (
    "A relay records the bytes that the device sends in each enrolment, as someone on the network "
    "sees them. The wrapped shares are also taken from inside the device, as if they travelled "
    "without TLS. For equal sizes, each is cut to a length that every scheme reaches. The "
    "classifier is the threshold on one clue that best separates every other run; its accuracy is "
    "counted on the remaining runs, with equally many of each scheme, so guessing scores 50%. "
)


def add_options(parser: argparse.ArgumentParser) -> None:
    options.add_runs(parser, 200)
    options.add_server(parser)


def check(sweeps: Sequence[argparse.Namespace]) -> None:
    for args in sweeps:
        setup.check(args)


class _Shares(Observer):
    def __init__(self) -> None:
        self.wrapped = b""

    def material(self, kind: str, algorithm: str, value: bytes) -> None:
        if kind == "wrapped share":
            self.wrapped += value


def run(args: argparse.Namespace, session: Session) -> None:
    for chosen in setup.chosen(args):
        with ExitStack() as stack:
            tap = Tap(stack)
            server = stack.enter_context(target.opened(args, chosen, front=tap.before))
            _measure(session, server, tap, args.runs)


def _measure(session: Session, server: target.Target, tap: Tap, runs: int) -> None:
    from entropy.ent import shannon

    def overheard(server: target.Target, user: target.User) -> trial.Measures:
        shares = _Shares()
        tap.take()
        measures = trial.library(server, user, observer=shares)
        for source, data in ("stream", tap.take()), ("shares", shares.wrapped):
            if len(data) < (cut := cuts.get(f"{source}_cut_bytes", 0)):
                raise BenchError(f"an enrolment's {SOURCES[source]} is shorter than in the warm-up")
            shortest[source] = min(shortest.get(source, len(data)), len(data))
            measures[f"{source}_bytes"], measures[f"{source}_entropy"] = len(data), shannon(data)
            measures[f"{source}_cut_entropy"] = shannon(data[: cut or None])
        return measures

    cuts: dict[str, int] = {}
    shortest: dict[str, int] = {}
    trial.warm_up(server, overheard)
    cells = trial.open_cells(session, server, "eavesdropper")
    # The first replicate chooses the lengths for all.
    for source, size in shortest.items():
        name = f"{source}_cut_bytes"
        cuts[name] = cells[0].info.get(name, size - MARGIN_BYTES * (source == "stream"))
    trial.repeat(session, server, overheard, cells, runs, "Eavesdropper", lambda: cuts)


def accuracy(first: Sequence[float], second: Sequence[float]) -> stats.Estimate:
    """Train a threshold on every other run, and return its accuracy on the rest, in per cent."""
    count = min(len(first), len(second))
    if count < 2:
        return stats.Estimate(np.nan)
    a, b = np.array(first[:count]), np.array(second[:count])
    values = np.unique([a[::2], b[::2]])
    thresholds = np.append((values[:-1] + values[1:]) / 2, values[-1])
    below_a, below_b = (np.sort(own[::2]).searchsorted(thresholds, "right") for own in (a, b))
    best = np.argmax(abs(below_a - below_b))
    low, high = (a, b) if below_a[best] >= below_b[best] else (b, a)
    hits = (low[1::2] <= thresholds[best]).sum() + (high[1::2] > thresholds[best]).sum()
    return stats.proportion(int(hits), 2 * (count // 2))


def sections(cells: Sequence[Cell]) -> list[view.Section]:
    return columns.by_setup(cells, _section)


def _section(cells: Sequence[Cell]) -> view.Section:
    scores = {
        columns.scheme(cell): {
            (source, clue): accuracy(
                *(columns.samples(c, f"{source}_{clue}") for c in (base, cell))
            )
            for source in SOURCES
            for clue in CLUES
        }
        for cell in cells
        if (base := columns.baseline(cell, cells))
    }
    accuracies = [
        [seen, name, *(view.interval(own[source, clue]) for clue in CLUES)]
        for source, seen in SOURCES.items()
        for name, own in scores.items()
    ]
    clues = [
        [
            seen,
            columns.scheme(cell),
            str(len(cell.samples_ms)),
            view.typical(cell, f"{source}_bytes"),
            view.typical(cell, f"{source}_entropy"),
            f"{cell.info[f'{source}_cut_bytes']:,}",
            view.typical(cell, f"{source}_cut_entropy"),
        ]
        for source, seen in SOURCES.items()
        for cell in cells
    ]
    by_clue = ["Seen", "Scheme", *(f"By {clue}" for clue in CLUES.values())]
    headers = "Seen", "Scheme", "Runs", "Bytes", "Entropy", "Cut to bytes", "Entropy when cut"
    section = view.Section("Telling enrolments apart", METHOD + columns.setting(cells))
    section.tables = [view.Table("Median clues; entropy in bits per byte", headers, clues, 2)]
    if scores:
        title = "Accuracy in telling the scheme from classic, % [95% CI]"
        section.tables.insert(0, view.Table(title, by_clue, accuracies, 2))
        caption = "A classifier's accuracy against classic, with its 95% interval."
        section.plots = [view.Plot("eavesdropper", caption, partial(_draw, scores))]
    else:
        section.notes = ["There is nothing to tell apart without classic and one other scheme."]
    return section


def _draw(scores: dict[str, dict[tuple[str, str], stats.Estimate]], figure: Figure) -> None:
    series = {
        name: {f"{SOURCES[source]}, by {CLUES[clue]}": each for (source, clue), each in own.items()}
        for name, own in scores.items()
    }
    axes = figure.subplots()
    plots.points(axes, series, "Accuracy on held-out runs, %")
    axes.axvline(50, color="black", linewidth=0.8, linestyle=":", label="guessing")
    plots.share_legend(figure)
