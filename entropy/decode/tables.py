"""Keys in one column of a table, or in a TLS key log."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from typing import NamedTuple

from entropy.decode.lines import from_cells
from entropy.decode.text import Text
from entropy.sample import InputError, Sample

Row = tuple[int, list[str]]  # A line's number, and its cells.

KEY_LOG = re.compile(r"(?m)^(?:CLIENT_RANDOM|[A-Z_]+_SECRET(?:_\d+)?) [0-9A-Fa-f]{64} ")
_LOG_LINE = re.compile(r"\s*([A-Z_0-9]+) +[0-9A-Fa-f]+ +([0-9A-Fa-f]+)\s*")
_KEY = re.compile(r"[\w+/-]{16,}={0,6}|[0-9A-Fa-f]{2}(?:[ :][0-9A-Fa-f]{2}){7,}", re.ASCII)
_NUMBER = re.compile(r"-?\d{1,40}", re.ASCII)
_PART_OF_A_KEY = re.compile(
    r"(?=[A-Za-z]{0,15}[\d+/])[A-Za-z\d+/]{16}|[A-Za-z]{24}|(?=\S{0,15}\d)(?=\S{0,15}[a-z][A-Z])[\w-]{20}"
)
_ONLY_HEX = re.compile(r"[\s\dA-Fa-fxX,;:\"'\[\]\\-]*")
# A space stands for any run of blanks, and a newline for a table of one column.
_DELIMITERS = ",;\t| =:\n"
_ROWS = 200  # That are read to find the column.
_MAX_HEADINGS = 20
_MAX_COLUMNS = 1000
_ALL = -1


@dataclass(frozen=True)
class Column:
    delimiter: str
    index: int
    heading: Row | None  # The last line above the keys.


class _Reading(NamedTuple):
    """The start of a table, cut at one delimiter."""

    delimiter: str
    heading: Row | None
    names: list[str]
    columns: list[list[str]]


def looks_like_keys(cells: Sequence[str]) -> bool:
    """Are most of these long words in some encoding, and not numbers that count up?"""
    return 2 * sum(bool(_KEY.fullmatch(cell)) for cell in cells) > len(cells) and not _counts(cells)


def looks_like_numbers(cells: Sequence[str]) -> bool:
    return 2 * sum(bool(_NUMBER.fullmatch(cell)) for cell in cells) > len(cells) and not _counts(
        cells
    )


def safe_name(name: str, otherwise: str) -> str:
    """Return a heading or a field's name for a message, unless it could be a key."""
    is_safe = 0 < len(name) <= 40 and name.isprintable() and not _PART_OF_A_KEY.search(name)
    return name if is_safe else otherwise


def find_column(text: Text, wanted: str | None, is_table: bool = False) -> Column | None:
    """Return the column that holds the keys, or None if the text is nothing but keys."""
    lines = [(n, line[:65_536]) for n, line in islice(text.lines(), _ROWS)]
    if not (wanted or is_table) and _is_grouped_hex([line for _, line in lines]):
        return None
    readings = [found for delimiter in _DELIMITERS if (found := _reading(lines, delimiter))]
    # A decimal comma cuts the rows too, but not into as many cells as the heading has.
    readings.sort(key=lambda r: bool(r.heading) and len(r.names) != len(r.columns))
    for reading in readings:
        index = _choose(reading.columns, reading.names, wanted, is_table or bool(reading.heading))
        if index == _ALL:
            return None
        if index is not None:
            return Column(reading.delimiter, index, reading.heading)
    if wanted or is_table:
        raise InputError(
            "it has no such column; give --column a heading, or a number from 1"
            if wanted
            else "no column of it looks like keys; name one with --column"
        )
    return None


def from_table(text: Text, column: Column, format: str | None, width: int | None) -> Sample:
    last, names = column.heading or (0, [])

    def cells() -> Iterator[tuple[int, str]]:
        below = ((number, line) for number, line in text.lines() if number > last)
        for number, row in _rows(below, column.delimiter):
            if row != names:  # Files that were joined repeat their heading.
                if column.index >= len(row) or not row[column.index]:
                    raise InputError(
                        f"line {number} has no key in column {column.index + 1}; remove it"
                    )
                yield number, row[column.index]

    sample = from_cells(cells(), format, width)
    below = f", below line {last}" if last else ""
    note = f"The keys are column {_title(column.index, names)}{below}, in {sample.format}."
    return replace(sample, format="csv", notes=(note, *sample.notes))


def from_key_log(text: Text) -> Sample:
    """Read the secrets of an SSLKEYLOGFILE (RFC 9850)."""
    labels, twice = set(), 0

    def secrets() -> Iterator[tuple[int, str]]:
        nonlocal twice
        recent: dict[str, None] = {}
        for number, line in text.lines():
            if not (found := _LOG_LINE.fullmatch(line)):
                raise InputError(
                    f"line {number} is not a label, a client random and a secret; fix or remove it"
                )
            # Both ends of a connection may write the same line to one log.
            if line in recent:
                twice += 1
                continue
            if len(recent) >= 20_000:
                recent = dict.fromkeys(islice(recent, 10_000, None))
            recent[line] = None
            # An ECH configuration is no secret, and a premaster secret starts with a version.
            if found[1] != "ECH_CONFIG":
                labels.add(found[1] == "CLIENT_RANDOM")
                yield number, found[2][4:] if found[1] == "RSA" else found[2]

    sample = from_cells(secrets(), "hex", None)
    notes = (f"{twice:,} lines repeat an earlier line whole, and are left out.",) * bool(twice)
    advice = "A resumed TLS 1.2 session has its first session's secret, and counts as a duplicate."
    return replace(sample, format="keylog", notes=notes, advice=(advice,) * (True in labels))


def _is_grouped_hex(lines: Sequence[str]) -> bool:
    """Is each line hex in groups of one length, but for a shorter last one that is no number?"""
    if not all(map(_ONLY_HEX.fullmatch, lines)):
        return False
    rows = [groups for line in lines if (groups := re.findall(r"[\w\\-]+", line))]
    is_even = all({len(group) for group in row[:-1]} <= {len(rows[0][0])} for row in rows)
    ends = [row[-1] for row in rows]
    return (
        is_even
        and not "".join(ends).replace("-", "").isdigit()
        and all(len(row[-1]) <= len(row[0]) for row in rows)
    )


def _reading(lines: Sequence[tuple[int, str]], delimiter: str) -> _Reading | None:
    try:
        rows = list(_rows(lines, delimiter))
    except InputError:
        return None
    headings = _headings(rows)
    heading = headings[-1] if headings else None
    names = heading[1] if heading else []
    body = [cells for _, cells in rows[len(headings) :] if cells != names]
    width = Counter(map(len, body)).most_common(1)[0][0] if body else 0
    if not (1 if delimiter == "\n" else 2) <= width <= _MAX_COLUMNS:
        return None
    columns = [[cells[i] for cells in body if i < len(cells)] for i in range(width)]
    return _Reading(delimiter, heading, names, columns)


def _rows(lines: Iterable[tuple[int, str]], delimiter: str) -> Iterator[Row]:
    """Yield the rows that are not empty. A quoted cell may run over several lines."""
    numbers: list[int] = []

    def texts() -> Iterator[str]:
        for number, line in lines:
            numbers.append(number)
            yield line

    rows: Iterable[list[str]]
    if delimiter in ",;\t|":
        rows = csv.reader(texts(), delimiter=delimiter, skipinitialspace=True)
    elif delimiter == "=":
        rows = (re.split(r"=(?=[^=\s])", line, maxsplit=1) for line in texts())
    else:
        rows = (line.split(None if delimiter == " " else delimiter) for line in texts())
    try:
        for row in rows:
            if any(cells := [cell.strip(" \t\"'[]") for cell in row]):
                yield numbers[0], cells
            numbers.clear()
    except csv.Error:
        raise InputError(
            f"line {numbers[0]} has an unclosed quote or too long a cell; fix it"
        ) from None


def _headings(rows: Sequence[Row]) -> list[Row]:
    """Return the rows of titles and names at the top. A damaged key is never among them."""
    for count, (_, cells) in enumerate(rows[: _MAX_HEADINGS + 1]):
        line = " ".join(cells)
        # "a,b" may be a heading, but "ab" alone is hex.
        is_hex = _ONLY_HEX.fullmatch(line) and (len(cells) == 1 or re.search(r"\d", line))
        # Short keys and numbers show by having the shape of the rows below them.
        like_next = [_shape(other) == _shape(cells) for _, other in rows[count + 1 : count + 9]]
        has_key = any(len(cell) >= 20 and _ONLY_HEX.fullmatch(cell) for cell in cells)
        is_alike = any(_shape(cells)) and 2 * sum(like_next) > len(like_next)
        above = rows[count - 1][1] if count else []
        is_record = len(above) == len(cells) and all(above) and any(map(_NUMBER.fullmatch, cells))
        if is_hex or has_key or is_alike or is_record or _PART_OF_A_KEY.search(line):
            return list(rows[:count])
    return []


def _shape(cells: Sequence[str]) -> list[bool]:
    return [bool(re.search(r"\d", cell) or _KEY.fullmatch(cell)) for cell in cells if cell]


def _choose(
    columns: list[list[str]], names: list[str], wanted: str | None, is_table: bool
) -> int | None:
    """Return the index of the keys' column, None if there is none, or `_ALL` if all are keys."""
    folded = [name.casefold() for name in names[: len(columns)]]
    if wanted:
        if wanted.casefold() in folded:
            return folded.index(wanted.casefold())
        numbers = [str(number) for number in range(1, len(columns) + 1)]
        return numbers.index(wanted) if wanted in numbers else None
    filled = [index for index, cells in enumerate(columns) if any(cells)]
    keys = [index for index in filled if looks_like_keys(columns[index])]
    if not keys and all(map(_NUMBER.fullmatch, columns[filled[0]][:1])) | is_table:
        keys = [index for index in filled if looks_like_numbers(columns[index])]
        if not is_table and not any(_counts(columns[i]) for i in filled):
            return None
    lengths = {max(map(len, columns[index])) for index in keys}
    if not is_table and keys == filled and len(lengths) == 1:
        return _ALL
    if "key" in folded and (not keys or folded.index("key") in keys):
        return folded.index("key")
    if len(keys) > 1 or "key" in folded:
        choices = sorted({*keys, *(i for i, name in enumerate(folded) if name == "key")})
        titles = ", ".join(_title(index, names) for index in choices[:8])
        raise InputError(f"several columns could hold the keys: {titles}; name one with --column")
    return keys[0] if keys else None


def _counts(cells: Sequence[str]) -> bool:
    """Are these row numbers or times? Random numbers are in order once in 10! files."""
    numbers = [cell for cell in cells if _NUMBER.fullmatch(cell)]
    if len(numbers) < max(10, len(cells) / 2):
        return False
    is_padded = len(numbers[0]) >= 16 and numbers[0][0] == "0"
    is_sorted = all(a <= b for a, b in pairwise(map(int, numbers)))
    return is_sorted and numbers[0] != numbers[-1] and not is_padded


def _title(index: int, names: Sequence[str]) -> str:
    name = safe_name(names[index], "") if index < len(names) else ""
    return f"{index + 1} ({name})" if name else str(index + 1)
