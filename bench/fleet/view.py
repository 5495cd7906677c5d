"""The tables and plot of `bench fleet`, and the sizing that follows from them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from bench import plots, stats, view
from bench.cell import Cell
from bench.fleet.costs import WORK
from ska.agent.upkeep import ROUTINE_SECONDS
from ska.device.api import REKEY_SECONDS
from ska.protocol.links import DEFAULT_LIFETIME
from ska.server.http.watches import MEAN_SECONDS

if TYPE_CHECKING:
    from matplotlib.figure import Figure

METHOD = (
    "Real devices, each under the agent's own upkeep, use `ska serve` over mutual TLS on loopback. "
    "Watches and syncs run in real time, and rekeys and renewals faster. Unlike agents, the "
    "devices share a few processes and the server's cores, keep their homes in memory by default, "
    "and do not look each second for changes by other processes. A revocation is timed from the "
    "start of the operator's call until the peer's upkeep knows that the links are erased."
)
SIZED_FOR = 1_000_000
# A rekey comes early by up to a quarter of its period, and a renewal after a third of a lifetime.
_EVERY = {
    "watch": MEAN_SECONDS,
    "sync": ROUTINE_SECONDS,
    "rekey": REKEY_SECONDS * 7 / 8,
    "renewal": DEFAULT_LIFETIME / 3,
}
_Stages = Mapping[str, Cell]


class Sizing(NamedTuple):
    """For devices that each run an agent and issue to one peer."""

    cores: dict[str, float]
    memory_bytes: float
    store_bytes: float


def _median(cell: Cell, series: str) -> float:
    return stats.median(cell.series.get(series, [])).value


def sizing(stages: _Stages, devices: int) -> Sizing:
    set_up, steady = stages["set-up"], stages["steady"]
    cores = {at: devices * _median(set_up, f"{at}_ms") / 1000 / _EVERY[at] for at in WORK}
    held = _median(steady, "memory_bytes") - _median(stages["start"], "idle_memory_bytes")
    scale = devices / set_up.params["devices"]
    return Sizing(cores, held * scale, _median(set_up, "store_bytes") * scale)


def _goals(stages: _Stages) -> Iterator[list[str]]:
    def row(what: str, cell: Cell, value: float, most: float, unit: str) -> list[str]:
        verdict = "pass" if value <= most and not cell.errors else "fail"
        return [what, f"{view.figure(value)} {unit}", f"{most:,g} {unit}", verdict]

    def worst(cell: Cell) -> float:
        return max(cell.samples_ms, default=math.nan) / 1000

    if (steady := stages.get("steady")) and steady.params["nodes"] == 1:
        most = max(max(cell.series.get("memory_bytes", [0])) for cell in stages.values())
        watches = _median(steady, "watches")
        yield row(f"The node's memory, with {watches:,.0f} watches", steady, most / 1e6, 1000, "MB")
    if cell := stages.get("revocation"):
        median = stats.median(cell.samples_ms).value / 1000
        yield row("A revocation reaches its peer, median", cell, median, 1, "s")
        yield row(f"The same, worst of {len(cell.samples_ms)}", cell, worst(cell), 5, "s")
    if cell := stages.get("hub"):
        what = f"A hub's revocation reaches the last of {cell.params['spokes']:,} spokes"
        yield row(what, cell, worst(cell), 5, "s")
    if cell := stages.get("kill"):
        yield row("All watch again after one of two nodes is killed", cell, worst(cell), 60, "s")
    if cell := stages.get("restart"):
        yield row("All watch again after a restart", cell, worst(cell), 60, "s")
    totals = {
        name: int(sum(sum(cell.series.get(name, [])) for cell in stages.values()))
        for name in ("keys", "failed_keys", "losses")
    }
    for what, count in (
        (f"Failed key requests, of {totals['keys'] + totals['failed_keys']:,}", "failed_keys"),
        ("Calls or decisions that the store lost", "losses"),
    ):
        yield [what, str(totals[count]), "0", "fail" if totals[count] else "pass"]


def _sized(stages: _Stages) -> view.Table:
    sized, set_up = sizing(stages, SIZED_FOR), stages["set-up"]
    rows = [
        [
            what,
            f"{view.typical(set_up, f'{at}_ms')} ms every {_EVERY[at]:,.0f} s",
            f"{view.figure(sized.cores[at])} cores",
        ]
        for at, what in WORK.items()
    ]
    rows.append(["All of those", "", f"{view.figure(sum(sized.cores.values()))} cores"])
    for what, size in ("Memory", sized.memory_bytes), ("Store", sized.store_bytes):
        rows.append(
            [what, f"{view.figure(size / SIZED_FOR / 1e3)} kB", f"{view.figure(size / 1e9)} GB"]
        )
    note = (
        "Scaled from this run, for devices that each run an agent and issue to one peer, with the "
        "default timers. It leaves no room for a rush, and counts no CPU of PostgreSQL's own."
    )
    headers = ["The server's cost", "For one device", f"For {SIZED_FOR:,}"]
    return view.Table("Sizing", headers, rows, note=note)


def _notes(steady: Cell) -> Iterator[str]:
    elapsed = stats.median(steady.samples_ms).value
    server, load = (_median(steady, f"{side}_cpu_ms") / elapsed for side in ("server", "load"))
    requests = ", ".join(f"{count:,} {name}" for name, count in steady.info["requests"].items())
    yield (
        f"Left alone for {elapsed / 1000:.0f} s, with rekeys and renewals {steady.params['speed']} "
        f"times as often as usual, the server used {view.figure(server)} cores and the devices "
        f"{view.figure(load)}. It answered {requests}."
    )
    if steady.params["nodes"] > 1:
        yield f"Each node held at least {_median(steady, 'fewest_watches'):,.0f} watches."


def _draw(cells: Mapping[str, Cell], figure: Figure) -> None:
    (axes,) = plots.grid(figure, 1)
    for label, cell in cells.items():
        axes.ecdf([each / 1000 for each in cell.samples_ms], label=label)
    axes.set(xlabel="Seconds since the revocation", ylabel="Share of peers that know")
    axes.set_xlim(left=0)
    plots.share_legend(figure)


def _section(cells: list[Cell]) -> view.Section:
    stages, params = {cell.params["stage"]: cell for cell in cells}, cells[0].params
    where = "one node on SQLite" if params["nodes"] == 1 else "two nodes on PostgreSQL"
    parts = f"{params['devices']:,} devices", where, params.get("sweep"), params.get("file")
    goals = view.Table("", ["What", "Measured", "At most", "Result"], list(_goals(stages)))
    section = view.Section(", ".join(filter(None, parts)), METHOD, [goals])
    if "steady" in stages:
        section.tables.append(_sized(stages))
        section.notes += _notes(stages["steady"])
    labels = {"revocation": "A device with one peer", "hub": "The hub"}
    if drawn := {labels[at]: stages[at] for at in labels if at in stages and stages[at].samples_ms}:
        caption = "How soon peers end their links with a revoked device."
        section.plots.append(view.Plot("fleet", caption, partial(_draw, drawn)))
    return section


def sections(cells: Sequence[Cell]) -> list[view.Section]:
    def setting(cell: Cell) -> tuple[object, ...]:
        return tuple(value for name, value in cell.params.items() if name != "stage")

    return list(map(_section, view.group(cells, setting).values()))
