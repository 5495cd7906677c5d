"""Cells as flat rows, for CSV and JSON. Each row says by itself where and how it was measured."""

import csv
import io
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from bench import stats
from bench.cell import Cell, Samples
from bench.results import Results

Row = dict[str, Any]


def summary(run: Results, cell: Cell) -> Row:
    figures: dict[str, float] = {}
    for name, estimate in (("median", stats.median), ("mean", stats.mean), ("p95", stats.p95)):
        keys = f"{name}_ms", f"{name}_low_ms", f"{name}_high_ms"
        figures |= dict(zip(keys, estimate(cell.samples_ms), strict=True))
    figures |= {f"median_{name}": stats.median(each).value for name, each in cell.series.items()}
    counts = {
        "runs": len(cell.samples_ms) + cell.failures,
        "failures": cell.failures,
        "replicates": len(cell.samples_ms.by_replicate()),
        "skipped_replicates": len(cell.skipped),
    }
    known = {name: None if math.isnan(x) else round(x, 6) for name, x in figures.items()}
    return _identity(cell) | counts | known | _origin(run, cell)


def samples(run: Results, cell: Cell) -> Iterator[Row]:
    identity, origin = _identity(cell), _origin(run, cell)
    measures: dict[str, Sequence[object]] = {"elapsed_ms": cell.samples_ms, **cell.series}
    for name, values in (measures | {"failure": cell.errors}).items():
        sizes = values.sizes if isinstance(values, Samples) else []
        replicates = (number for number, size in enumerate(sizes) for _ in range(size))
        for index, value in enumerate(values):
            own = {"measure": name, "index": index, "value": value}
            yield identity | own | {"replicate": next(replicates, None)} | origin


def as_csv(rows: Sequence[Row]) -> bytes:
    def inert(value: Any) -> Any:
        """Spreadsheets would run text that starts like a formula."""
        risky = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if risky else value

    columns = list(dict.fromkeys(name for row in rows for name in row))
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(inert, columns))
    writer.writerows([inert(row.get(name)) for name in columns] for row in rows)
    return text.getvalue().encode(errors="backslashreplace")


def _identity(cell: Cell) -> Row:
    return {"experiment": cell.experiment, **cell.params, "stand_in": cell.stand_in}


def _origin(run: Results, cell: Cell) -> Row:
    machine = dict(run.machine)
    versions = machine.pop("versions", {})
    facts = {"profile": None, "emulator": None, **cell.info}
    return {
        **_flat({name: value for name, value in facts.items() if name not in cell.params}),
        "file": str(run.path),
        "started_at": run.started_at,
        **_flat(machine, "machine_"),
        **_flat(versions, "version_"),
    }


def _flat(facts: Mapping[str, Any], prefix: str = "") -> Row:
    return {
        prefix + name: json.dumps(value) if isinstance(value, dict | list) else value
        for name, value in facts.items()
    }
