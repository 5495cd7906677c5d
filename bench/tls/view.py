"""The tables and notes of `bench tls`."""

import math
from collections.abc import Iterator, Sequence

from bench import stats, view
from bench.cell import Cell
from bench.tls import charts, labels
from bench.tls.charts import last_byte, transfer_rate
from bench.tls.contenders import RESUMED, SKA_PSK
from bench.tls.sweep import SEGMENT_BYTES

METHOD = (
    "Each connection is a new TCP connection with a TLS 1.3 handshake, one request and a streamed "
    "download. Times start with the TCP connect, and the handshake ends when the client can send. "
    "Both ends then report the version, cipher suite, group, signatures and use of a PSK, which "
    "must be those asked for, and must hold the same keys. Contenders take turns."
)


def _tables(cells: list[Cell]) -> Iterator[view.Table]:
    baselines = labels.baselines(cells)
    for setting, rivals in view.group(cells, labels.setting).items():
        headers = ["Group / signature", *view.TIMING_HEADERS, "Handshakes/s", "Handshake bytes"]
        rows = [
            [
                labels.name(cell),
                *view.timing(cell),
                view.interval(stats.median(cell.series.get("handshakes_per_second", []))),
                view.typical(cell, "handshake_bytes"),
            ]
            for cell in rivals
        ]
        yield view.Table(f"Handshake: {setting}", headers, rows)

        headers = ["Group / signature", "First byte ms", "Last byte ms [95% CI]"]
        headers += ["% over first row", "Mbit/s", "Client CPU ms", "Server CPU ms", "Wire bytes"]
        rows = [
            [
                labels.name(cell),
                view.typical(cell, "first_byte_ms"),
                view.interval(stats.median(last_byte(cell))),
                _longer(cell, baselines[id(cell)]),
                view.figure(stats.median(transfer_rate(cell)).value),
                *(view.typical(cell, f"{end}_cpu_ms") for end in ("client", "server")),
                view.typical(cell, "wire_bytes"),
            ]
            for cell in rivals
        ]
        yield view.Table(f"Whole connection, medians: {setting}", headers, rows)


def _longer(cell: Cell, baseline: Cell) -> str:
    if cell is baseline:
        return view.MISSING
    return view.interval(stats.overhead(last_byte(cell), last_byte(baseline))[1], signed=True)


def _median(cell: Cell, series: str) -> float:
    return stats.median(cell.series.get(series, [])).value


def _flights(cell: Cell) -> float:
    """How many round trips slow start needs for the download, from the window that it began at."""
    segments = cell.params["size_bytes"] / SEGMENT_BYTES
    windows = math.log2(segments / _median(cell, "server_window_segments") + 1)
    return windows if math.isnan(windows) else math.ceil(windows)


def head_start(cells: list[Cell]) -> str:
    """Explain the first case in which a larger handshake ends its download a round trip sooner."""
    baselines = labels.baselines(cells)
    for cell in cells:
        first, rtt = baselines[id(cell)], cell.params["rtt_ms"]
        sooner = _median(first, "last_byte_ms") - _median(cell, "last_byte_ms")
        larger = _median(cell, "handshake_bytes") > _median(first, "handshake_bytes")
        if larger and 0 < rtt / 2 < sooner and _flights(cell) < _flights(first):
            ours, theirs = (_median(each, "server_window_segments") for each in (cell, first))
            return (
                f"At {labels.setting(cell)}, {labels.name(cell)} finishes {sooner:.0f} ms before "
                f"{labels.name(first)} because its handshake is larger. In TCP's slow start the "
                "window grows to twice what has been in flight, certificates included. So the "
                f"download begins with a window of {ours:.0f} segments, not {theirs:.0f}, and "
                f"takes {_flights(cell)} flights, not {_flights(first)}."
            )
    return ""


def _notes(cells: list[Cell]) -> Iterator[str]:
    if keys := [ms for cell in cells for ms in cell.series.get("ska_key_ms", [])]:
        yield (
            f"{SKA_PSK} authenticates both ends with a new SKA session key each time. Issuing and "
            f"collecting it ({view.figure(stats.median(keys).value)} ms) is inside the handshake. "
            "Enrolment and calls to the key server are not: `bench traffic` counts those."
        )
    if any(cell.params["sig"].endswith(RESUMED) for cell in cells):
        yield "A resumed contender's first, full handshake is not counted."
    if any(cell.params.get("no_intermediate") for cell in cells):
        yield "A chain is one certificate, signed by the root."
    if libraries := sorted({str(cell.info.get("client_tls") or "") for cell in cells} - {""}):
        yield f"Library: {', '.join(libraries)}."
    if emulators := {cell.info.get("emulator", "none") for cell in cells} - {"none"}:
        yield f"Emulator: {', '.join(sorted(emulators))}."


def sections(cells: Sequence[Cell]) -> list[view.Section]:
    labels.fix_colours()
    found = []
    for sweep, own in view.group(cells, lambda cell: cell.params.get("sweep")).items():
        title, stem = (f"TLS 1.3: {sweep}", f"tls-{sweep}") if sweep else ("TLS 1.3", "tls")
        remark = head_start(own)
        plots = list(charts.plots_of(own, stem.replace(",", ""), remark))
        notes = [*filter(None, [remark]), *_notes(own)]
        found.append(view.Section(title, METHOD, list(_tables(own)), plots, notes))
    return found
