"""Names and colours for contenders, and words for the setting of a cell."""

import tomllib
from functools import cache
from pathlib import Path
from typing import Any

from bench import view
from bench.cell import Cell
from bench.net import Conditions
from bench.tls.contenders import Contender
from bench.tls.sweep import SKA, USUAL_PAIRS
from ska_kit import figures


@cache
def fix_colours() -> None:
    """Give the usual contenders, and those of the presets, the same style in every report."""
    families: list[Any] = [USUAL_PAIRS]
    for file in sorted(Path(__file__).with_name("presets").glob("*.toml")):
        preset = tomllib.loads(file.read_text(encoding="utf-8"))
        for table in preset.get("defaults", {}), *preset["sweep"]:
            families.append([pair.split("/") for pair in table.get("contender", [])])
    slots: dict[str, int] = {}
    for family in families:
        names = [Contender(group, sig).label for group, sig in (SKA, *family)]
        for each in names:
            if each not in slots:
                slots[each] = min(set(range(len(names))) - set(map(slots.get, names)))
            # A name's place in the call is its slot, and SKA already has the first.
            figures.reserve(*[names[0]] * slots[each], each)


def name(cell: Cell, *, padding: bool = True) -> view.Name:
    params = cell.params
    label = Contender(params["group"], params["sig"]).label
    label += f" + {params['pad_kb']} kB" if padding and params["pad_kb"] else ""
    shown = view.name(label + (", mutual" if params["mutual"] else ""), cell)
    # It keeps its colour whether or not the client shows a chain.
    shown.contender = label
    return shown


def _size(count: int) -> str:
    units = {"GB": 10**9, "GiB": 2**30, "MB": 10**6, "MiB": 2**20, "kB": 1000, "KiB": 1024}
    unit = next((unit for unit, factor in units.items() if count % factor == 0), None)
    return f"{count // units[unit]} {unit}" if unit else f"{count:,} bytes"


def setting(cell: Cell, without: str | None = None) -> str:
    """All that a cell shares with its rivals, less the parameter that a plot runs along."""
    params = {name: value for name, value in cell.params.items() if name != without}
    if cell.params["initcwnd"] is None:
        parts = ["two hosts" if cell.info.get("server_host") else "loopback"]
    else:
        # Without its round trip, a jitter is no condition of a path.
        jitter = params.pop("jitter_ms") if without == "rtt_ms" else 0
        network = str(Conditions.from_params(params))
        parts = [] if without and network == "ideal" else [network]
        parts += [f"±{jitter:g} ms"] if jitter else []
    if params.get("initcwnd"):
        parts.append(f"initcwnd {params['initcwnd']}")
    if params.get("size_bytes"):
        parts.append(_size(params["size_bytes"]))
    if clients := params.get("clients"):
        parts.append(f"{clients} client{'s' * (clients > 1)}")
    return ", ".join(parts)


def baselines(cells: list[Cell]) -> dict[int, Cell]:
    """For the id of each cell, the first cell of its setting and its file."""
    groups = view.group(cells, lambda cell: (setting(cell), cell.params.get("file")))
    return {id(cell): rivals[0] for rivals in groups.values() for cell in rivals}
