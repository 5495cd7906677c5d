"""`bench run`: a whole agreement, as a library call and as a process."""

import argparse
from collections.abc import Sequence
from typing import TYPE_CHECKING

from bench import options, plots, view
from bench.agreement import columns, setup, target, trial
from bench.results import Cell
from bench.session import Session

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MODES = {"library": trial.library_with_bytes, "process": trial.process}

serve = target.serve


def add_options(parser: argparse.ArgumentParser) -> None:
    options.add_runs(parser)
    parser.add_argument(
        "--mode",
        type=options.list_of(options.one_of(MODES)),
        default=list(MODES),
        metavar="LIST",
        help="library, the call; or process, `ska enroll` under GNU time (default: both)",
    )
    target.add_options(parser)


def check(sweeps: Sequence[argparse.Namespace]) -> None:
    for args in sweeps:
        if "process" in args.mode:
            trial.gnu_time()
        target.check(args, len(args.mode) * (args.runs + trial.WARM_UPS * args.replicates))


def run(args: argparse.Namespace, session: Session) -> None:
    for chosen in setup.chosen(args):
        with target.opened(args, chosen) as server:
            for mode in args.mode:
                trial.warm_up(server, MODES[mode])
                cells = trial.open_cells(session, server, "run", mode=mode)
                trial.repeat(session, server, MODES[mode], cells, args.runs, f"Agreement, {mode}")


def sections(cells: Sequence[Cell]) -> list[view.Section]:
    by_mode = view.group(cells, lambda cell: str(cell.params["mode"]))
    return [each for own in by_mode.values() for each in columns.by_setup(own, _section)]


def _section(cells: Sequence[Cell]) -> view.Section:
    mode = cells[0].params["mode"]
    if mode == "library":
        title = "Agreement: the library call"
        method = (
            "Each run is one Device.enroll in a warm process: it reads an invite, makes the "
            "device's keys, opens a new TLS connection and writes a new home durably. Bytes are "
            "TCP payload, TLS included."
        )
        costs = {"Bytes sent": "tcp_sent_bytes", "Bytes received": "tcp_received_bytes"}
    else:
        title = "Agreement: the process"
        method = "Each run is a new `ska enroll` under GNU time, its start and imports included."
        costs = {
            "GNU elapsed ms": "gnu_elapsed_ms",
            "User ms": "user_ms",
            "System ms": "system_ms",
            "CPU %": "cpu_pct",
            "Peak MiB": "peak_rss_mib",
        }
    times = [[columns.scheme(cell), *view.timing(cell)] for cell in cells]
    means = [
        [columns.scheme(cell), *columns.cpu(cell), *(columns.mean(cell, n) for n in costs.values())]
        for cell in cells
    ]
    tables = [
        view.Table("Elapsed time", ["Scheme", *view.TIMING_HEADERS], times),
        view.Table("Mean cost", ["Scheme", *columns.CPU_HEADERS, *costs], means),
    ]
    if overheads := [
        [columns.scheme(cell), *columns.overhead(cell, cells)]
        for cell in cells
        if columns.baseline(cell, cells)
    ]:
        tables.insert(1, view.Table("Overhead", ["Scheme", *columns.OVERHEAD_HEADERS], overheads))

    def draw(figure: Figure) -> None:
        (axes,) = plots.grid(figure, 1)
        samples = {columns.scheme(cell): cell.samples_ms for cell in cells}
        plots.distributions(axes, samples, "Elapsed time of a run, ms")
        plots.share_legend(figure)

    plot = view.Plot(f"run-{mode}", "The distribution of elapsed time, by scheme.", draw)
    method += " Afterwards the kit checks that both ends hold the same key. "
    return view.Section(title, method + columns.setting(cells), tables, [plot])
