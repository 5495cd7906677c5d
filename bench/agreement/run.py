"""`bench run`: a whole agreement, as a library call and as a process."""

import argparse
from collections.abc import Sequence
from typing import TYPE_CHECKING

from bench import options, plots, view
from bench.agreement import columns, target, trial
from bench.results import Cell, Results

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MODES = {"library": trial.library_with_bytes, "process": trial.process}


def add_options(parser: argparse.ArgumentParser) -> None:
    options.add_runs(parser)
    target.add_options(parser)


def run(args: argparse.Namespace, results: Results) -> None:
    trial.gnu_time()
    with target.open_target(args, len(MODES) * (args.runs + trial.WARM_UPS)) as server:
        for mode, measure in MODES.items():
            trial.warm_up(server, measure)
            cells = trial.open_cells(results, server, "run", {}, mode=mode)
            trial.repeat(server, measure, cells, args.runs, f"Agreement, {mode}")
            results.save()


def sections(cells: Sequence[Cell]) -> list[view.Section]:
    by_mode = view.group(cells, lambda cell: str(cell.params["mode"]))
    return [_section(mode, own) for mode, own in by_mode.items()]


def _section(mode: str, cells: Sequence[Cell]) -> view.Section:
    if mode == "library":
        title = "Agreement: the library call"
        method = (
            "Each run is one Device.enroll in a warm process: it reads an invite, makes the "
            "device's keys, opens a new TLS connection and writes a new home durably. Bytes are "
            "TCP payload, TLS included."
        )
        costs = {"Bytes sent": "tcp_sent_bytes", "Bytes received": "tcp_received_bytes"}
    else:
        title = "Agreement: the `ska enroll` process"
        method = "Each run is a new process under GNU time, interpreter start and imports included."
        costs = {
            "GNU elapsed ms": "gnu_elapsed_ms",
            "User ms": "user_ms",
            "System ms": "system_ms",
            "CPU %": "cpu_pct",
            "Peak MiB": "peak_rss_mib",
        }
    times = [[columns.scheme(cell), *view.timing(cell)] for cell in cells]
    overheads = [[columns.scheme(cell), *columns.overhead(cell, cells)] for cell in cells]
    means = [
        [columns.scheme(cell), *columns.cpu(cell), *(columns.mean(cell, n) for n in costs.values())]
        for cell in cells
    ]
    tables = [
        view.Table("Elapsed time", ["Scheme", *view.TIMING_HEADERS], times),
        view.Table("Mean cost", ["Scheme", *columns.CPU_HEADERS, *costs], means),
    ]
    if len(cells) > 1 and columns.BASELINE in map(columns.scheme, cells):
        others = [row for row in overheads if row[0] != columns.BASELINE]
        tables.insert(1, view.Table("Overhead", ["Scheme", *columns.OVERHEAD_HEADERS], others))

    def draw(figure: "Figure") -> None:
        left, right = figure.subplots(1, 2)
        samples = {columns.scheme(cell): cell.samples_ms for cell in cells}
        plots.boxes(left, samples, "Elapsed time, ms")
        plots.distributions(right, samples, "Elapsed time, ms")

    plot = view.Plot(f"run-{mode}", "Elapsed time of each scheme, and its distribution.", draw)
    method += " Afterwards the kit checks that both ends hold the same key. "
    return view.Section(title, method + columns.setting(cells), tables, [plot])
