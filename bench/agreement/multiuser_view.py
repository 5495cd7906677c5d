"""Tables and plots of `bench multiuser`."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from bench import plots, stats, view
from bench.agreement import columns
from bench.agreement.stages import draw as draw_stage_rows
from bench.net import Conditions
from bench.results import Cell

if TYPE_CHECKING:
    from matplotlib.figure import Figure

ALL_DONE = "all_done_ms"
MODES = {
    "threads": "Users are threads, spread over one warm process per core.",
    "processes": "Each user is a new process, released before it imports SKA.",
}


def sections(cells: Sequence[Cell]) -> list[view.Section]:
    alike = view.group(cells, lambda c: (Conditions.from_params(c.params), c.params["mode"]))
    return [each for own in alike.values() for each in columns.by_setup(own, _section, ALL_DONE)]


def _section(cells: Sequence[Cell]) -> view.Section:
    path = Conditions.from_params(cells[0].params)
    stages = columns.stages_in(cells)
    rounds, users, by_stage = [], [], []
    for cell in cells:
        names = str(cell.params["cpus"]), str(cell.params["users"]), columns.scheme(cell)
        all_done = columns.samples(cell, ALL_DONE)
        rounds.append(
            [
                *names,
                str(len(all_done)),
                str(cell.failures),
                view.interval(stats.median(all_done)),
                view.typical(cell, "throughput_per_s"),
                columns.overhead(cell, cells, ALL_DONE)[1],
            ]
        )
        quantiles = [stats.quantile(cell.samples_ms, q).value for q in (0.5, 0.95, 0.99)]
        mean, slowest = stats.mean(cell.samples_ms).value, max(cell.samples_ms, default=None)
        users.append([*names, *map(view.figure, [mean, *quantiles, slowest]), *columns.cpu(cell)])
        by_stage.append([*names, *(view.typical(cell, name) for name in stages.values())])
    keys = "Cores", "Users", "Scheme"
    whole = "Runs", "Failed", "Median ms [95% CI]", "Enrolments/s", columns.OVERHEAD_HEADERS[1]
    each = "Mean ms", "Median ms", "p95 ms", "p99 ms", "Max ms", *columns.CPU_HEADERS
    tables = [
        view.Table("Until all finish", [*keys, *whole], rounds, 3),
        view.Table("Each user", [*keys, *each], users, 3),
        view.Table("Median of each stage, ms", [*keys, *stages], by_stage, 3),
    ]
    by_cores = view.group(cells, lambda cell: int(cell.params["cpus"]))
    caption = "Median time until all users finish, with its 95% interval."
    figures = [view.Plot("multiuser", caption, partial(_draw, cells))]
    figures += [
        view.Plot(
            f"multiuser-stages-{_cores(cores)}",
            f"Median time of each stage, on {_cores(cores)}.",
            partial(_draw_stages, own),
        )
        for cores, own in by_cores.items()
    ]
    if any(gain(cell, cells) for cell in cells):
        tables.append(_scaling(cells))
    method = (
        f"{MODES[cells[0].params['mode']]} Each has its own invite, home and connection, and its "
        "time runs from the common release. Stages include waits for a core. Session keys are "
        f"taken and checked after all have finished. {columns.setting(cells)}"
    )
    title = "Concurrent users" + (f": {path}" if "emulator" in cells[0].info else "")
    return view.Section(title, method, tables, figures, _notes(cells))


def _notes(cells: Sequence[Cell]) -> list[str]:
    notes = []
    if emulator := cells[0].info.get("emulator"):
        checked = view.figure(cells[0].info["measured_rtt_ms"])
        notes.append(f"Emulator: {emulator}, with a checked round trip of {checked} ms.")
    if bound := [cell for cell in cells if cell.info.get("generator_bound")]:
        counts = ", ".join(map(str, sorted({cell.params["users"] for cell in bound})))
        notes.append(
            f"The load generator is the bottleneck in {len(bound)} of {len(cells)} cells (users: "
            f"{counts}): the cores were busy, and the users took more CPU. The server may do "
            "more; to find how much, give it a host of its own with --serve and --ticket."
        )
    return notes


def gain(cell: Cell, cells: Sequence[Cell]) -> stats.Estimate | None:
    """The change in time until all finish, in per cent, from the fewest cores measured."""
    fewest = cell.params | {"cpus": min(other.params["cpus"] for other in cells)}
    base = next((other for other in cells if other.params == fewest), cell)
    if base is cell:
        return None
    return stats.overhead(columns.samples(cell, ALL_DONE), columns.samples(base, ALL_DONE))[1]


def _scaling(cells: Sequence[Cell]) -> view.Table:
    rows = [
        [
            str(cell.params["cpus"]),
            str(cell.params["users"]),
            columns.scheme(cell),
            view.interval(change, signed=True),
        ]
        for cell in cells
        if (change := gain(cell, cells))
    ]
    headers = "Cores", "Users", "Scheme", "Change in time until all finish, % [95% CI]"
    fewest = min(cell.params["cpus"] for cell in cells)
    return view.Table(f"CPU scaling, against {_cores(fewest)}", headers, rows, 3)


def _cores(count: int) -> str:
    return "1 core" if count == 1 else f"{count} cores"


def _users(cell: Cell) -> float:
    return float(cell.params["users"])


def _draw(cells: Sequence[Cell], figure: Figure) -> None:
    label = "Median time until all users finish, ms"
    if len(set(map(_users, cells))) == 1:
        by_row = columns.medians(cells, lambda cell: _cores(cell.params["cpus"]), ALL_DONE)
        plots.points(figure.subplots(), by_row, label)
    else:
        by_cores = view.group(cells, lambda cell: int(cell.params["cpus"]))
        panels = plots.grid(figure, len(by_cores))
        for axes, (cores, own) in zip(panels, by_cores.items(), strict=True):
            plots.lines(axes, columns.medians(own, _users, ALL_DONE), "Users", label)
            axes.set_title(_cores(cores))
        plots.from_zero(panels[0])
    plots.share_legend(figure)


def _draw_stages(cells: Sequence[Cell], figure: Figure) -> None:
    stages = columns.stages_in(cells)
    if len(set(map(_users, cells))) == 1 or not stages:
        draw_stage_rows(cells, figure)
        return
    panels = plots.grid(figure, len(stages))
    for axes, (label, name) in zip(panels, stages.items(), strict=True):
        plots.lines(axes, columns.medians(cells, _users, name), "Users", "Median, ms (log.)")
        axes.set(title=label, yscale="log")
    plots.plain_ticks(panels[0].yaxis)
    plots.share_legend(figure)
