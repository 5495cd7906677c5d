"""The tables and plots of `bench tls`."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

from bench import plots, stats, view
from bench.net import Conditions
from bench.results import Cell
from bench.tls.contenders import SKA_PSK as PSK
from bench.tls.contenders import Contender
from bench.tls.studies import STUDIES

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

METHOD = (
    "Each run is a new TCP connection with a full TLS 1.3 handshake, one request and a streamed "
    "download. Times start with the TCP connect, and the handshake ends when the client can send. "
    "Both ends then check the version, cipher suite, group, signatures and use of a PSK, and that "
    "they hold the same keys. Contenders take turns. A chain is a leaf and an intermediate."
)
# Parameters that a plot can run along: the label of the axis, and its unit.
AXES = {
    "pad_kb": ("Dummy certificates (kB)", 1),
    "size_bytes": ("Download (KiB)", 1024),
    "loss_pct": ("Loss each way (%)", 1),
    "rtt_ms": ("Round trip (ms)", 1),
    "rate_mbit": ("Bandwidth (Mbit/s)", 1),
    "jitter_ms": ("Jitter (ms)", 1),
    "initcwnd": ("Initial window (segments)", 1),
}
# What the studies plot, where that is not the parameter with the most values.
STUDY_AXES = {
    "key exchange": "loss_pct",
    "signature": "loss_pct",
    "networks": None,
    "stable": "size_bytes",
    "loss and jitter": "size_bytes",
}
MAX_PANELS = 12

Measure = Callable[[Cell], stats.Estimate]


def _name(cell: Cell, *, padding: bool = True) -> str:
    params = cell.params
    name = Contender(params["group"], params["sig"]).label
    name += " (stand-in)" if cell.info["size_only"] else ""
    name += ", mutual" if params["mutual"] else ""
    return name + (f" + {params['pad_kb']} kB" if padding and params["pad_kb"] else "")


def _size(count: int) -> str:
    units = {"GB": 10**9, "GiB": 2**30, "MB": 10**6, "MiB": 2**20, "kB": 1000, "KiB": 1024}
    unit = next((unit for unit, factor in units.items() if count % factor == 0), None)
    return f"{count // units[unit]} {unit}" if unit else f"{count:,} bytes"


def _setting(cell: Cell, without: str | None = None) -> str:
    """All that a cell shares with its rivals, less the parameter that a plot runs along."""
    params = {name: value for name, value in cell.params.items() if name != without}
    if without == "rtt_ms":
        params["jitter_ms"] = 0
    network = str(Conditions.from_params(params)) if cell.params["initcwnd"] else "loopback"
    parts = [] if without and network == "ideal" else [network]
    if without == "rtt_ms" and cell.params["jitter_ms"]:
        parts.append(f"±{cell.params['jitter_ms']:g} ms")
    if params.get("initcwnd"):
        parts.append(f"initcwnd {params['initcwnd']}")
    if params.get("size_bytes"):
        parts.append(_size(params["size_bytes"]))
    return ", ".join(parts)


def _last_byte(cell: Cell) -> list[float]:
    return cell.series.get("last_byte_ms", [])


def _tables(cells: Sequence[Cell]) -> Iterator[view.Table]:
    for setting, rivals in view.group(cells, _setting).items():
        yield view.Table(
            f"Handshake: {setting}",
            ["Group / signature", *view.TIMING_HEADERS, "Handshake bytes"],
            [[_name(c), *view.timing(c), view.typical(c, "handshake_bytes")] for c in rivals],
        )
        series = "client_cpu_ms", "server_cpu_ms", "wire_bytes"
        rows = [
            [
                _name(cell),
                view.typical(cell, "first_byte_ms"),
                view.interval(stats.median(_last_byte(cell))),
                "" if cell is rivals[0] else view.interval(_share(cell, rivals[0]), signed=True),
                *(view.typical(cell, name) for name in series),
            ]
            for cell in rivals
        ]
        headers = [
            "Group / signature",
            "First byte ms",
            "Last byte ms [95% CI]",
            "% over first row",
            "Client CPU ms",
            "Server CPU ms",
            "Wire bytes",
        ]
        yield view.Table(f"Whole connection, medians: {setting}", headers, rows)


def _share(cell: Cell, baseline: Cell) -> stats.Estimate:
    if cell is baseline:
        return stats.Estimate(0.0)
    return stats.overhead(_last_byte(cell), _last_byte(baseline))[1]


def _panels(
    figure: "Figure",
    panels: dict[str, list[Cell]],
    draw: Callable[["Axes", list[Cell]], None],
) -> None:
    columns = min(2, len(panels))
    rows = math.ceil(len(panels) / columns)
    figure.set_size_inches(4 + 4 * columns, 4 * rows)
    for index, (title, cells) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, index)
        draw(axes, cells)
        axes.set_title(title, fontsize="medium")
        # The first panel's legend serves them all.
        if index > 1 and (legend := axes.get_legend()):
            legend.remove()


def _lines(axis: str, measure: Measure, ylabel: str, axes: "Axes", cells: list[Cell]) -> None:
    xlabel, unit = AXES[axis]
    series = {
        name: {cell.params[axis] / unit: measure(cell) for cell in own}
        for name, own in view.group(cells, partial(_name, padding=axis != "pad_kb")).items()
    }
    plots.lines(axes, series, xlabel, ylabel)
    # The interval of a mean of few runs can reach below zero, where no time lies.
    if ylabel.endswith("(ms)") and axes.get_ylim()[0] < 0:
        axes.set_ylim(bottom=0)


def _boxes(
    samples: Callable[[Cell], list[float]], ylabel: str, axes: "Axes", cells: list[Cell]
) -> None:
    plots.boxes(axes, {_name(cell).replace(" / ", "\n"): samples(cell) for cell in cells}, ylabel)
    axes.tick_params(axis="x", labelsize="x-small", labelrotation=90 if len(cells) > 6 else 0)


def _axis(cells: Sequence[Cell]) -> str | None:
    if cells[0].params["sweep"] in STUDY_AXES:
        return STUDY_AXES[cells[0].params["sweep"]]
    counts = {axis: len({cell.params[axis] for cell in cells}) for axis in AXES}
    axis = max(counts, key=counts.__getitem__)
    return axis if counts[axis] > 1 else None


def _plots(cells: Sequence[Cell], stem: str) -> Iterator[view.Plot]:
    axis = _axis(cells)
    downloads = any(cell.params["size_bytes"] for cell in cells)
    baselines = {setting: own[0] for setting, own in view.group(cells, _setting).items()}
    kinds: dict[str, tuple[str, Callable[[Axes, list[Cell]], None]]] = {}

    def line(name: str, caption: str, measure: Measure, ylabel: str) -> None:
        if axis:
            kinds[name] = f"{caption}, with 95% intervals.", partial(_lines, axis, measure, ylabel)

    line("median", "Median handshake", lambda c: stats.median(c.samples_ms), "Handshake (ms)")
    if any(cell.params["loss_pct"] for cell in cells):
        line("p95", "95th percentile", lambda c: stats.p95(c.samples_ms), "Handshake (ms)")
    if downloads:
        line(
            "last-byte",
            "Mean time to last byte",
            lambda c: stats.mean(_last_byte(c)),
            "Last byte (ms)",
        )
    if axis == "size_bytes":
        line(
            "share",
            f"Median time to last byte against that of {_name(cells[0])}",
            lambda cell: _share(cell, baselines[_setting(cell)]),
            "Longer by (%)",
        )
    if not axis:
        kinds["handshake"] = "Handshake.", partial(_boxes, lambda c: c.samples_ms, "Handshake (ms)")
        if downloads:
            kinds["last-byte"] = "Time to last byte.", partial(_boxes, _last_byte, "Last byte (ms)")

    measured = [cell for cell in cells if cell.samples_ms]
    panels = list(view.group(measured, partial(_setting, without=axis)).items())
    for name, (caption, draw) in kinds.items():
        for start in range(0, len(panels), MAX_PANELS):
            page = partial(_panels, panels=dict(panels[start : start + MAX_PANELS]), draw=draw)
            yield view.Plot(f"{stem}-{name}" + (f"-{start}" if start else ""), caption, page)


def _notes(cells: Sequence[Cell]) -> Iterator[str]:
    if study := STUDIES.get(cells[0].params["study"]):
        yield f"{study.citation}, reports {study.published}. {study.differences}."
    if any(cell.info.get("size_only") for cell in cells):
        yield "Stand-ins send the algorithm's bytes, and spend its CPU if liboqs has it."
    if keys := [ms for cell in cells for ms in cell.series.get("ska_key_ms", [])]:
        yield (
            f"{PSK} authenticates both ends with a new SKA session key each time. Issuing and "
            f"collecting it ({view.figure(stats.median(keys).value)} ms) is inside the handshake; "
            "enrolment and opening the link are not."
        )
    emulators = {cell.info.get("emulator", "none") for cell in cells} - {"none"}
    if emulators:
        yield f"Emulator: {', '.join(sorted(emulators))}."


def sections(cells: Sequence[Cell]) -> list[view.Section]:
    found = []
    for key, own in view.group(cells, lambda c: (c.params["study"], c.params["sweep"])).items():
        words = [word for word in key if word]
        title = ": ".join(["TLS 1.3", ", ".join(words)]) if words else "TLS 1.3"
        stem = "-".join(["tls", *words]).replace(" ", "-")
        found.append(
            view.Section(
                title, METHOD, list(_tables(own)), list(_plots(own, stem)), list(_notes(own))
            )
        )
    return found
