"""`bench stages`: where the time of an agreement goes."""

import argparse
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from bench import options, plots, stats, view
from bench.agreement import columns, setup, target, trial
from bench.cell import Samples
from bench.results import Cell
from bench.session import Session

if TYPE_CHECKING:
    from matplotlib.figure import Figure

METHOD = (
    "An observer inside the real device and server times each stage of an enrolment and of its "
    "first session key. Key generation makes the device's identity and ephemeral keys; the server "
    "generates none. "
    "“All else” is the whole less the device's stages: TLS, HTTP, durable writes and waiting for "
    "the server. The server's stages fall inside it or, at a high Argon2id cost, beside the "
    "device's derive. "
)
REST = "all else (device)"

serve = target.serve


def add_options(parser: argparse.ArgumentParser) -> None:
    options.add_runs(parser)
    target.add_options(parser)


def check(sweeps: Sequence[argparse.Namespace]) -> None:
    for args in sweeps:
        target.check(args, args.runs + trial.WARM_UPS * args.replicates)


def run(args: argparse.Namespace, session: Session) -> None:
    for chosen in setup.chosen(args):
        with target.opened(args, chosen, observe=True) as server:
            trial.warm_up(server, trial.staged)
            cells = trial.open_cells(session, server, "stages")
            trial.repeat(session, server, trial.staged, cells, args.runs, "Stages")


def sections(cells: Sequence[Cell]) -> list[view.Section]:
    return columns.by_setup(cells, _section)


def times(cell: Cell) -> dict[str, Samples]:
    """The samples of each stage that was seen, by its label."""
    found = {label: cell.series[name] for label, name in columns.stages_in([cell]).items()}
    own = [cell.series[name] for name in columns.stages_in([cell]).values() if "device" in name]
    if cell.experiment == "stages":
        found[REST] = cell.samples_ms.map(lambda whole, *parts: whole - sum(parts), *own)
    return found


def _section(cells: Sequence[Cell]) -> view.Section:
    rows = []
    for label in [*columns.stages_in(cells), REST]:
        for cell in cells:
            samples, base = times(cell).get(label, Samples()), columns.baseline(cell, cells)
            over = stats.overhead(samples, times(base).get(label, Samples()) if base else [])[0]
            rows.append(
                [
                    label,
                    columns.scheme(cell),
                    view.interval(stats.median(samples)),
                    view.figure(stats.mean(samples).value),
                    view.figure(stats.p95(samples).value),
                    view.interval(over, signed=True),
                ]
            )
    headers = "Stage", "Scheme", "Median ms [95% CI]", "Mean ms", "p95 ms"
    whole = [[columns.scheme(cell), *view.timing(cell), *columns.cpu(cell)] for cell in cells]
    tables = [
        view.Table("Each stage", [*headers, columns.OVERHEAD_HEADERS[0]], rows, labels=2),
        view.Table("Whole", ["Scheme", *view.TIMING_HEADERS, *columns.CPU_HEADERS], whole),
    ]

    plot = view.Plot(
        "stages", "Median time of each stage, with its 95% interval.", partial(draw, cells)
    )
    return view.Section("Stages", METHOD + columns.setting(cells), tables, [plot])


def draw(cells: Sequence[Cell], figure: Figure) -> None:
    series = {
        columns.scheme(cell): {label: stats.median(own) for label, own in times(cell).items()}
        for cell in cells
    }
    plots.points(figure.subplots(), series, "Median time, ms (logarithmic)", log=True)
    plots.share_legend(figure)
