"""Tables and plots of `bench multiuser`."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from bench import plots, stats, view
from bench.agreement import columns
from bench.agreement.stages import draw as draw_stage_bars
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
    by_path = view.group(cells, lambda cell: Conditions.from_params(cell.params))
    return [_section(path, own) for path, own in by_path.items()]


def _section(path: Conditions, cells: Sequence[Cell]) -> view.Section:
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
    figures = [
        view.Plot(f"{name}-{cores}-cores", f"{caption}, on {_cores(cores)}.", partial(draw, own))
        for cores, own in by_cores.items()
        for name, caption, draw in (
            ("multiuser", "Time until all finish, and each user's in the largest crowd", _draw),
            ("multiuser-stages", "Median time of each stage in ms", _draw_stages),
        )
    ]
    if len(by_cores) > 1:
        tables.append(_scaling(cells))
        users_on_fewest = _largest(by_cores[min(by_cores)])[0].params["users"]
        alike = [cell for cell in cells if cell.params["users"] == users_on_fewest]
        caption = f"Time until all {users_on_fewest} users finish, by cores."
        figures.append(view.Plot("multiuser-scaling", caption, partial(_draw_scaling, alike)))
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
            "more; to find how much, run it on a machine of its own and pass --invites."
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
            *(str(cell.params[n]) for n in ("cpus", "users", "scheme")),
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


def _largest(cells: Sequence[Cell]) -> list[Cell]:
    most = max(cell.params["users"] for cell in cells)
    return [cell for cell in cells if cell.params["users"] == most]


def _users(cell: Cell) -> float:
    return float(cell.params["users"])


def _draw(cells: Sequence[Cell], figure: "Figure") -> None:
    left, right = figure.subplots(1, 2)
    by_users = columns.medians(cells, lambda cell: str(cell.params["users"]), ALL_DONE)
    plots.bars(left, by_users, "Until all finish, ms")
    left.set_xlabel("Users")
    largest = _largest(cells)
    samples = {columns.scheme(cell): cell.samples_ms for cell in largest}
    plots.distributions(right, samples, f"Time of each of {largest[0].params['users']} users, ms")
    plots.share_legend(figure)


def _draw_stages(cells: Sequence[Cell], figure: "Figure") -> None:
    if len(set(map(_users, cells))) == 1:
        draw_stage_bars(cells, figure)
        return
    stages = columns.stages_in(cells)
    panels = plots.grid(figure, len(stages), across=3)
    for axes, (label, name) in zip(panels, stages.items(), strict=True):
        plots.lines(axes, columns.medians(cells, _users, name), "", "")
        axes.set(title=label, ylim=(0, None), xticks=sorted(set(map(_users, cells))))
    plots.share_legend(figure)


def _draw_scaling(cells: Sequence[Cell], figure: "Figure") -> None:
    axes = figure.subplots()
    ordered = sorted(cells, key=lambda cell: cell.params["cpus"])
    by_cores = columns.medians(ordered, lambda cell: str(cell.params["cpus"]), ALL_DONE)
    plots.bars(axes, by_cores, "Until all finish, ms")
    axes.set_xlabel("Cores")
    plots.share_legend(figure)
