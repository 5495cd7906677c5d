"""`bench stages`: where the time of an agreement goes."""

import argparse
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from bench import options, plots, stats, view
from bench.agreement import columns, target, trial
from bench.results import Cell, Results

if TYPE_CHECKING:
    from matplotlib.figure import Figure

METHOD = (
    "An observer inside the real device and server times each stage of an enrolment and of its "
    "first session key. Key generation makes the device's identity and ephemeral keys; the server "
    "generates none. The rest is TLS, HTTP, durable writes and waiting. At a high Argon2id cost, "
    "device and server derive at the same time, so the stages can add up to more than the whole. "
)
REST = "rest_ms"


def add_options(parser: argparse.ArgumentParser) -> None:
    options.add_runs(parser)
    target.add_options(parser)


def run(args: argparse.Namespace, results: Results) -> None:
    with target.open_target(args, args.runs + trial.WARM_UPS, observe=True) as server:
        trial.warm_up(server, _trial)
        cells = trial.open_cells(results, server, "stages", {})
        trial.repeat(server, _trial, cells, args.runs, "Stages")
        results.save()


def _trial(server: target.Target, user: target.User) -> trial.Measures:
    measures = trial.staged(server, user)
    staged = sum(measures.get(name, 0) for name in columns.STAGES.values())
    return measures | {REST: max(measures["elapsed_ms"] - staged, 0)}


def sections(cells: Sequence[Cell]) -> list[view.Section]:
    stages = columns.stages_in(cells) | {"the rest": REST}
    rows = []
    for label, name in stages.items():
        for cell in cells:
            samples = columns.samples(cell, name)
            rows.append(
                [
                    label if cell is cells[0] else "",
                    columns.scheme(cell),
                    view.interval(stats.median(samples)),
                    columns.mean(cell, name),
                    view.figure(stats.p95(samples).value),
                    columns.overhead(cell, cells, name)[0],
                ]
            )
    headers = "Stage", "Scheme", "Median ms [95% CI]", "Mean ms", "p95 ms"
    whole = [[columns.scheme(cell), *view.timing(cell), *columns.cpu(cell)] for cell in cells]
    tables = [
        view.Table("", [*headers, columns.OVERHEAD_HEADERS[0]], rows, labels=2),
        view.Table("Whole", ["Scheme", *view.TIMING_HEADERS, *columns.CPU_HEADERS], whole),
    ]

    plot = view.Plot("stages", "Time of each stage, by scheme.", partial(draw, cells))
    return [view.Section("Stages", METHOD + columns.setting(cells), tables, [plot])]


def draw(cells: Sequence[Cell], figure: "Figure") -> None:
    series = {
        columns.scheme(cell): {
            label.replace(" ", "\n"): stats.median(cell.series[name])
            for label, name in (columns.STAGES | {"the rest": REST}).items()
            if name in cell.series
        }
        for cell in cells
    }
    axes = figure.subplots()
    plots.bars(axes, series, "Median time, ms (logarithmic)")
    axes.tick_params(axis="x", labelsize=8)
    plots.logarithmic(axes)
    plots.share_legend(figure)
