"""`bench network`: enrolment under delay, loss, jitter and limited bandwidth."""

import argparse
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from bench import options, plots, stats, view
from bench.agreement import columns, target, trial
from bench.net import Conditions
from bench.results import Cell, Results

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PAPER_CELLS = [
    Conditions(),
    *(Conditions(rtt_ms=ms) for ms in (30.0, 70.0, 200.0)),
    *(Conditions(loss_pct=pct) for pct in (5.0, 10.0, 15.0, 20.0)),
    *(Conditions(rate_mbit=mbit) for mbit in (10.0, 50.0, 100.0)),
]
AXES = {
    "rtt_ms": "Added round trip, ms",
    "loss_pct": "Loss in each direction, %",
    "rate_mbit": "Bandwidth, Mbit/s",
    "jitter_ms": "Jitter, ms",
}
MODES = {"library": trial.library, "process": trial.process}
SUBJECTS = {"library": "the library call", "process": "the `ska enroll` process"}


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Without network options, it runs the paper's delay, loss and bandwidth cells."
    options.add_runs(parser)
    options.add_server(parser)
    options.add_network(parser)
    parser.add_argument(
        "--mode",
        choices=list(MODES),
        default="library",
        help="time the library call, or `ska enroll` under GNU time (default: %(default)s)",
    )


def run(args: argparse.Namespace, results: Results) -> None:
    sweep = options.conditions(args) or PAPER_CELLS
    if args.mode == "process":
        trial.gnu_time()
    with target.open_target(args, 0, emulate=True) as server:
        trial.warm_up(server, MODES[args.mode])
        for conditions in sweep:
            info = server.shape(conditions)
            params = {"mode": args.mode, **conditions.params}
            cells = trial.open_cells(results, server, "network", info, **params)
            trial.repeat(server, MODES[args.mode], cells, args.runs, f"Network, {conditions}")
            results.save()


def path_of(cell: Cell) -> Conditions:
    return Conditions.from_params(cell.params)


def sections(cells: Sequence[Cell]) -> list[view.Section]:
    times, costs = [], []
    for cell in cells:
        path, median = path_of(cell), stats.median(cell.samples_ms).value
        names = str(path), columns.scheme(cell)
        round_trips = f"{median / path.rtt_ms:.2f}" if path.rtt_ms and cell.samples_ms else None
        times.append([*names, *view.timing(cell), round_trips or view.MISSING])
        costs.append(
            [
                *names,
                *columns.overhead(cell, cells),
                *columns.cpu(cell),
                columns.mean(cell, "ip_sent_bytes"),
                columns.mean(cell, "ip_received_bytes"),
                view.figure(cell.info["measured_rtt_ms"]),
            ]
        )
    cost_headers = *columns.OVERHEAD_HEADERS, *columns.CPU_HEADERS, "Bytes sent", "Bytes received"
    tables = [
        view.Table(
            "Elapsed time", ["Path", "Scheme", *view.TIMING_HEADERS, "Round trips"], times, 2
        ),
        view.Table(
            "Overhead and mean cost", ["Path", "Scheme", *cost_headers, "Checked RTT ms"], costs, 2
        ),
    ]
    subject = SUBJECTS[cells[0].params["mode"]]
    method = (
        f"Each run times {subject} on a new connection across the emulated path. Bytes are the "
        f"client's IP packets, resends included. {columns.setting(cells)}"
    )
    note = f"Emulator: {cells[0].info['emulator']}."
    return [view.Section(f"Network: {subject}", method, tables, _plots(cells), [note])]


def _plots(cells: Sequence[Cell]) -> list[view.Plot]:
    """One plot for each condition that varies while the others stay put."""
    found = []
    for axis, label in AXES.items():
        sweeps: dict[str, list[Cell]] = {}
        for cell in cells:
            if cell.params[axis] is not None:
                others = (f"{n} {cell.params[n]:g}" for n in AXES if n != axis and cell.params[n])
                sweeps.setdefault(", ".join(others), []).append(cell)
        for fixed, own in sweeps.items():
            if len({cell.params[axis] for cell in own}) > 1:
                caption = f"{label}: the median with its interval, and the 95th percentile."
                name = f"network-{axis.partition('_')[0]}"
                at = f" At {fixed}." if fixed else ""
                found.append(view.Plot(name, caption + at, partial(_draw_sweep, own, axis)))
    caption = "The distribution of elapsed time in each cell, in ms."
    return [*found, view.Plot("network-distributions", caption, partial(_draw_all, cells))]


def _draw_sweep(cells: Sequence[Cell], axis: str, figure: "Figure") -> None:
    left, right = figure.subplots(1, 2)
    tails = {
        scheme: {
            cell.params[axis]: stats.Estimate(stats.p95(cell.samples_ms).value) for cell in own
        }
        for scheme, own in view.group(cells, columns.scheme).items()
    }
    medians = columns.medians(cells, lambda cell: cell.params[axis])
    plots.lines(left, medians, AXES[axis], "Median, ms")
    plots.lines(right, tails, AXES[axis], "95th percentile, ms")
    for axes in left, right:
        axes.set_ylim(bottom=0)


def _draw_all(cells: Sequence[Cell], figure: "Figure") -> None:
    by_path = view.group(cells, path_of)
    for axes, (path, own) in zip(plots.grid(figure, len(by_path)), by_path.items(), strict=True):
        plots.distributions(axes, {columns.scheme(cell): cell.samples_ms for cell in own}, "")
        axes.set_title(str(path))
    plots.share_legend(figure)
