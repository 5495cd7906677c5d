"""Printing for people and for programs. A field named `at` or `..._at` holds a Unix time."""

import json
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, islice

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
    rest = iter(records)
    if (first := next(rest, None)) is None:
        print("[]" if as_json else when_empty)
    elif not as_json:
        Lines(as_json).show(chain([first], rest))
    else:
        print("[" + json.dumps(_dated(first)), end="")
        while page := list(map(_dated, islice(rest, _PAGE))):
            print(",", json.dumps(page)[1:-1], end="")
        print("]")


class Lines:
    """A table that grows for as long as the command runs."""

    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        self._widths: list[int] = []

    def show(self, records: Iterable[Record]) -> None:
        dated = map(_dated, records)
        while page := list(islice(dated, _PAGE)):
            if self._as_json:
                print(*map(json.dumps, page), sep="\n")
            else:
                heading = [] if self._widths else [[_label(key).upper() for key in page[0]]]
                cells = [[_cell(value) for value in record.values()] for record in page]
                self._widths = _align(heading + cells, self._widths)
        sys.stdout.flush()


def advise(as_json: bool, *lines: str) -> None:
    if not as_json:
        print("", *lines, sep="\n")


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
    widths = list(map(max, widths, least or widths, strict=True))
    print("\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows))
    return widths
