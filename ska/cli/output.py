"""Printing for people and for programs. A field named `at` or `..._at` holds a Unix time."""

import json
import time
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

Record = Mapping[str, object]

_PAGE = 5000


def show(record: Record, as_json: bool) -> None:
    record = _dated(record)
    if as_json:
        print(json.dumps(record))
    else:
        _align([(_label(key), _cell(value)) for key, value in record.items()])


def show_all(records: Iterable[Record], as_json: bool, when_empty: str = "") -> None:
    """Print as the records come. Columns only ever widen, so a long table needs no memory."""
    dated = map(_dated, records)
    widths: list[int] = []
    opening = "["
    while page := list(islice(dated, _PAGE)):
        if as_json:
            print(opening, json.dumps(page)[1:-1], sep="", end="")
        else:
            heading = [] if widths else [[_label(key).upper() for key in page[0]]]
            cells = [[_cell(value) for value in record.values()] for record in page]
            widths = _align(heading + cells, widths)
        opening = ", "
    if opening == "[":
        print("[]" if as_json else when_empty)
    elif as_json:
        print("]")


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
        return ", ".join(map(str, value)) or "-"
    return "-" if value in (None, "") else str(value)


def _align(rows: Sequence[Sequence[str]], least: Sequence[int] = ()) -> list[int]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    widths = list(map(max, widths, least or widths))
    print("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows))
    return widths
