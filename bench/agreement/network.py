"""`bench network`: enrolment under delay, loss, jitter and limited bandwidth."""

import argparse
import math
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from bench import options, plots, stats, view
from bench.agreement import columns, setup, target, trial
from bench.net import Conditions
from bench.results import Cell
from bench.session import Session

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
SUBJECTS = {"library": "the library call", "process": "the process"}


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


def check(sweeps: Sequence[argparse.Namespace]) -> None:
    for args in sweeps:
        options.conditions(args)
        setup.check(args)
        if args.mode == "process":
            trial.gnu_time()


def run(args: argparse.Namespace, session: Session) -> None:
    measure = MODES[args.mode]
    for chosen in setup.chosen(args):
        with target.opened(args, chosen, emulate=True) as server:
            trial.warm_up(server, measure)
            for path in options.conditions(args) or PAPER_CELLS:
                cells = trial.open_cells(session, server, "network", mode=args.mode, **path.params)
                shape = partial(server.shape, path)
                trial.repeat(session, server, measure, cells, args.runs, f"Network, {path}", shape)


def path_of(cell: Cell) -> Conditions:
    return Conditions.from_params(cell.params)


def sections(cells: Sequence[Cell]) -> list[view.Section]:
    by_mode = view.group(cells, lambda cell: str(cell.params["mode"]))
    return [each for own in by_mode.values() for each in columns.by_setup(own, _section)]


def _section(cells: Sequence[Cell]) -> view.Section:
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
    note = f"Emulator: {', '.join(sorted({cell.info['emulator'] for cell in cells}))}."
    return view.Section(f"Network: {subject}", method, tables, _plots(cells), [note])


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
                caption = f"Elapsed time by {label.partition(',')[0].lower()}, with 95% intervals."
                name = f"network-{axis.partition('_')[0]}"
                at = f" At {fixed}." if fixed else ""
                found.append(view.Plot(name, caption + at, partial(_draw_sweep, own, axis)))
    caption = "The distribution of elapsed time on each path."
    return [*found, view.Plot("network-distributions", caption, partial(_draw_all, cells))]


def _draw_sweep(cells: Sequence[Cell], axis: str, figure: Figure) -> None:
    statistics = {"Median": stats.median}
    if not any(math.isnan(stats.p95(cell.samples_ms).value) for cell in cells):
        statistics["95th percentile"] = stats.p95
    elif axis == "loss_pct":
        # Under loss, the median hides the runs that waited for a resend.
        statistics["Mean"] = stats.mean
    panels = plots.grid(figure, len(statistics))
    for axes, (name, statistic) in zip(panels, statistics.items(), strict=True):
        series = {
            scheme: {cell.params[axis]: statistic(cell.samples_ms) for cell in own}
            for scheme, own in view.group(cells, columns.scheme).items()
        }
        plots.lines(axes, series, AXES[axis], f"{name} time, ms")
    plots.from_zero(panels[0])
    plots.share_legend(figure)


def _draw_all(cells: Sequence[Cell], figure: Figure) -> None:
    by_path = view.group(cells, path_of)
    panels = plots.grid(figure, len(by_path))
    for axes, (path, own) in zip(panels, by_path.items(), strict=True):
        samples = {columns.scheme(cell): cell.samples_ms for cell in own}
        plots.distributions(axes, samples, "Elapsed time of a run, ms")
        axes.set_title(str(path))
    times = [ms for cell in cells for ms in cell.samples_ms]
    if times and max(times) > 10 * min(times) > 0:
        for axes in panels:
            axes.set(xscale="log", xlabel="Elapsed time, ms (logarithmic)")
        plots.plain_ticks(panels[0].xaxis)
    plots.share_legend(figure)
