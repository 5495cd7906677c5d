"""The tables and plot of `bench traffic`."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

from bench import plots, stats, view
from bench.cell import Cell
from bench.tls import labels
from bench.tls.contenders import SKA_PSK, Contender

if TYPE_CHECKING:
    from matplotlib.figure import Figure

METHOD = (
    "Two real devices use a real key server, and the kernel counts every IP byte between them, in "
    "both directions. The first device issues a key to the second for each connection. All three "
    "run on a clock that jumps whenever they rest, so their own timers decide what is sent. A "
    "connection is mutual TLS with an empty download, from its SYN to its last ACK."
)
_ONCE = {
    "enrolment": "Enrol both devices",
    "first_link": "Open the first link",
    "sync": "Sync one device",
    "rekey": "Rekey both devices",
}


def _median(cell: Cell, series: str) -> float:
    return stats.median(cell.series.get(series, [])).value


def _calls(calls: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in calls.items()) or "none"


def _name(cell: Cell) -> view.Name:
    return view.name(Contender(cell.params["group"], cell.params["sig"]).label, cell)


def _how(cell: Cell) -> str:
    return "with agents" if cell.params["agents"] else "without agents"


def break_even(upkeep: float, saving: float) -> int | None:
    """The fewest connections whose savings exceed the upkeep, if any number does."""
    return math.floor(upkeep / saving) + 1 if saving > 0 else None


def _spending(once: list[Cell], upkeep: list[Cell]) -> Iterator[view.Table]:
    if rows := [
        [title, view.typical(cell, f"{name}_ip_bytes"), _calls(cell.info["calls"][name])]
        for cell in once
        for name, title in _ONCE.items()
    ]:
        yield view.Table("Single events", ["Event", "IP bytes", "Calls"], rows, remarks=1)
    if rows := [
        [
            f"{cell.params['per_day']:,}, {_how(cell)}",
            view.typical(cell, "ip_bytes_a_day"),
            f"{_calls(cell.info['calls'])} in {cell.params['hours']} h",
        ]
        for cell in upkeep
    ]:
        headers = ["Connections a day", "IP bytes a day", "Calls"]
        yield view.Table("Upkeep of one pair", headers, rows, remarks=1)


def _breaking_even(ska: Cell, rivals: list[Cell], upkeep: list[Cell]) -> view.Table:
    most = {
        how: max(_median(cell, "ip_bytes_a_day") for cell in own)
        for how, own in view.group(upkeep, _how).items()
    }
    rows = [[_name(ska), view.typical(ska, "ip_bytes"), *[view.MISSING] * (1 + len(most))]]
    for rival in rivals:
        saving = _median(rival, "ip_bytes") - _median(ska, "ip_bytes")
        counts = (break_even(spent, saving) for spent in most.values())
        shown = (f"{count:,}" if count else "never" for count in counts)
        rows.append([_name(rival), view.typical(rival, "ip_bytes"), f"{saving:,.0f}", *shown])
    headers = ["Contender", "IP bytes a connection", "SKA saves"]
    headers += [f"Break-even, {how}" for how in most]
    note = (
        "The break-even is the number of connections a day from which SKA's savings exceed the "
        "highest upkeep that was measured. A pair that connects seldom may need less upkeep."
    )
    return view.Table("Where SKA breaks even", headers, rows, note=note)


def _draw(ska: Cell, rivals: list[Cell], upkeep: list[Cell], figure: Figure) -> None:
    def day(per_day: int, connection: Cell, spent: float = 0) -> stats.Estimate:
        return stats.Estimate((per_day * _median(connection, "ip_bytes") + spent) / 1000)

    paces = [cell.params["per_day"] for cell in upkeep]
    series: dict[str, dict[float, stats.Estimate]] = {
        _name(rival): {pace: day(pace, rival) for pace in paces} for rival in rivals
    }
    for cell, pace in zip(upkeep, paces, strict=True):
        name = view.name("SKA with agents", cell) if cell.params["agents"] else _name(ska)
        series.setdefault(name, {})[pace] = day(pace, ska, _median(cell, "ip_bytes_a_day"))
    (axes,) = plots.grid(figure, 1)
    figure.set_figheight(1.2 + 0.4 * figure.get_figwidth())
    plots.lines(axes, series, "Connections a day", "IP traffic a day, with SKA's upkeep (kB)")
    axes.set(xscale="log", yscale="log")
    plots.plain_ticks(axes.xaxis)
    plots.plain_ticks(axes.yaxis)
    plots.share_legend(figure)


def _section(cells: list[Cell]) -> view.Section:
    items = view.group((cell for cell in cells if cell.samples_ms), lambda c: c.params["item"])
    upkeep, connections = items.get("upkeep", []), items.get("connection", [])
    params = cells[0].params
    title = ", ".join(filter(None, ["SKA's traffic", params.get("sweep"), params.get("file")]))
    section = view.Section(title, METHOD, list(_spending(items.get("once", []), upkeep)))
    ska = next((cell for cell in connections if cell.params["sig"] == SKA_PSK), None)
    if ska and upkeep:
        rivals = [cell for cell in connections if cell is not ska]
        section.tables.append(_breaking_even(ska, rivals, upkeep))
        caption = "All that two devices send and receive in a day to set up their connections."
        section.plots.append(view.Plot("traffic", caption, partial(_draw, ska, rivals, upkeep)))
        section.notes.append(
            f"Links live {upkeep[0].info['link_lifetime_s']:,} s. TLS is not charged for issuing "
            "certificates, for revocation checks, or for the full handshake before a resumed one."
        )
    return section


def sections(cells: Sequence[Cell]) -> list[view.Section]:
    def setting(cell: Cell) -> tuple[object, ...]:
        return tuple(map(cell.params.get, ("sweep", "file", "link_lifetime")))

    labels.fix_colours()
    return list(map(_section, view.group(cells, setting).values()))
