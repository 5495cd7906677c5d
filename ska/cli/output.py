"""Printing for people and for programs. A field named `at` or `..._at` holds a Unix time."""

import json
import time
from collections.abc import Mapping, Sequence

Record = Mapping[str, object]


def show(record: Record, as_json: bool) -> None:
    record = _dated(record)
    if as_json:
        print(json.dumps(record))
    else:
        _align([(_label(key), _cell(value)) for key, value in record.items()])


def show_all(records: Sequence[Record], as_json: bool, when_empty: str = "") -> None:
    records = [_dated(record) for record in records]
    if as_json:
        print(json.dumps(records))
    elif records:
        heading = [_label(key).upper() for key in records[0]]
        _align([heading, *([_cell(value) for value in record.values()] for record in records)])
    else:
        print(when_empty)


def timestamp(seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def _dated(record: Record) -> Record:
    return {
        key: timestamp(value)
        if f"_{key}".endswith("_at") and isinstance(value, int | float)
        else value
        for key, value in record.items()
    }


def _label(key: str) -> str:
    return key.removesuffix("_at").replace("_", " ")


def _cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list | tuple):
        return ", ".join(map(str, value))
    return "-" if value in (None, "") else str(value)


def _align(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows))
