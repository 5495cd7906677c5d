"""Keys inside JSON: in one field of each record, in a list, or as JSON Web Keys."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, groupby, islice
from typing import Any, NamedTuple

from entropy.decode import framed, material, tables
from entropy.decode.lines import from_cells
from entropy.decode.text import Text
from entropy.sample import InputError, Sample

Path = tuple[str, ...]  # The names of the fields that lead to a value.

MAX_RECORD = 48 << 20  # Characters. A record is parsed in memory.
_SPACE = re.compile(r"\s*")
_TOKEN = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"(\s*:)?|[^\s\[\]{},"]+')
_USUAL_FIELDS = ("key", "randomStr")  # Of `ska session`, ETSI 014 and SKIP.
_SAMPLED = 2000
# Numbers stay text, and an object becomes a tuple, in which a repeated name hides nothing.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, object_pairs_hook=tuple)


class _Value(NamedTuple):
    record: int
    line: int
    path: Path
    value: Any  # A scalar, or the members of a JSON Web Key.


def from_json(text: Text, field: str | None, format: str | None, width: int | None) -> Sample:
    values = _values(text, web_keys=not field)
    first = list(islice(values, _SAMPLED))
    records = groupby(chain(first, values), key=lambda found: found.record)
    if not first:
        return Sample(b"")
    is_web = any(isinstance(found.value, dict) for found in first)
    paths = set() if is_web else _choose(first, field)
    title = "JSON Web Key" if is_web else _title(min(paths)) if len(paths) == 1 else "value"
    names = {path[-1:] for path in paths} if field is None or "." not in field else set()

    def chosen() -> Iterator[_Value]:
        for _, record in records:
            count = 0
            for found in record:
                if isinstance(found.value, dict) or found.path in paths or found.path[-1:] in names:
                    if not found.value or not isinstance(found.value, dict if is_web else str):
                        raise InputError(f"line {found.line} has no key in its {title}; remove it")
                    count += 1
                    yield found
            if not count:
                raise InputError(f"the record at line {found.line} has no {title}; remove it")

    if is_web:
        keys = ((found.line, material.of_web_key, found.value) for found in chosen())
        return framed.collect(keys, "json")
    sample = from_cells(((found.line, found.value) for found in chosen()), format, width)
    note = f"Each {title} is read as a key in {sample.format}."
    return replace(sample, format="json", notes=(note, *sample.notes))


def _choose(values: Sequence[_Value], field: str | None) -> set[Path]:
    columns: dict[Path, list[str]] = defaultdict(list)
    for found in values:
        columns[found.path].append(str(found.value))
    for name in [field] if field else _USUAL_FIELDS:
        if paths := {path for path in columns if name in (".".join(path), *path[-1:])}:
            if len(paths) > 1 and len({path[-2:] for path in paths}) <= 4:
                break  # Such as a public and a private "key".
            return paths
    else:
        if field:
            raise InputError("it has no such field; give --column a name, or a path such as a.b")
        paths = {path for path, cells in columns.items() if tables.looks_like_keys(cells)}
        paths = paths or {
            path
            for path, cells in columns.items()
            if not path or (len(cells) >= 10 and tables.looks_like_numbers(cells))
        }
    # An object that maps many names to one key each is a list of keys too.
    is_map = len(paths) >= 8 and all(len(columns[path]) == 1 for path in paths)
    if len(paths) == 1 or (is_map and len(values) < _SAMPLED and paths == set(columns)):
        return paths
    if not paths:
        raise InputError("no field of its JSON looks like a key; name one with --column")
    titles = ", ".join(map(_title, sorted(paths)[:8]))
    raise InputError(f"several fields could hold the keys: {titles}; name one with --column")


def _title(path: Path) -> str:
    return f'"{".".join(tables.safe_name(name, "…") for name in path)}"' if path else "item"


def _values(text: Text, web_keys: bool) -> Iterator[_Value]:
    for number, (line, source, record) in enumerate(_records(text)):
        # The parser gives no positions, but its scalars come in the order of the text's.
        starts = (token.start() for token in _TOKEN.finditer(source) if not token[1])
        position = 0
        try:
            for path, value, scalars in _walk(record, (), web_keys):
                start, *_ = islice(starts, scalars)
                line, position = line + source.count("\n", position, start), start
                yield _Value(number, line, path, value)
        except RecursionError:
            raise InputError("its JSON is nested too deeply") from None


def _walk(value: Any, path: Path, web_keys: bool) -> Iterator[tuple[Path, Any, int]]:
    """Yield each scalar or JSON Web Key, with its path and the number of scalars in it."""
    if isinstance(value, list):
        for item in value:
            yield from _walk(item, path, web_keys)
    elif not isinstance(value, tuple):
        yield path, value, 1
    elif web_keys and isinstance(dict(value).get("kty"), str):
        yield path, dict(value), sum(1 for _ in _walk(value, path, False))
    else:
        for name, item in value:
            yield from _walk(item, (*path, name), web_keys)


def _records(text: Text) -> Iterator[tuple[int, str, Any]]:
    """Yield the line, text and value of each document, or of each item if it is an array."""
    blocks = (block for _, block in text.blocks())
    buffer, position, line, in_array, after_item = "", 0, 1, False, False

    def advance(to: int) -> None:
        nonlocal position, line
        line, position = line + buffer.count("\n", position, to), to

    def read_more() -> bool:
        nonlocal buffer, position
        # Doubling keeps the time spent on one long record in proportion to it.
        more = "".join(islice(blocks, 1 + (len(buffer) - position >> 20)))
        buffer, position = buffer[position:] + more, 0
        return bool(more)

    def invalid(where: int) -> InputError:
        return InputError(f"line {where} is not valid JSON; fix or remove it")

    while True:
        advance(space.end() if (space := _SPACE.match(buffer, position)) else position)
        if position == len(buffer):
            if read_more():
                continue
            if in_array:
                raise invalid(line)
            return
        mark = buffer[position]
        if mark == ("]" if in_array else "[") or (after_item and mark == ","):
            in_array, after_item = mark != "]", False
            advance(position + 1)
            continue
        if after_item:
            raise invalid(line)
        try:
            record, end = _DECODER.raw_decode(buffer, position)
        except RecursionError:
            raise InputError("its JSON is nested too deeply") from None
        except json.JSONDecodeError as error:
            if min(error.pos, len(buffer)) - position > MAX_RECORD:
                raise InputError(
                    f"the JSON at line {line} is one value of over {MAX_RECORD >> 20} MiB; "
                    "save its keys one to a line, as `jq -r '.keys[].key'` does"
                ) from None
            where = line + buffer.count("\n", position, error.pos)
            if len(buffer) - error.pos > MAX_RECORD or not read_more():
                raise invalid(where) from None
            continue
        yield line, buffer[position:end], record
        advance(end)
        after_item = in_array
