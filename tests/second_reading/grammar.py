"""Reads the specification's own definitions of lists, and applies them to data.

So a test that uses a field by its name fails if the text and the data differ.
"""

import base64
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

from .notation import flag, need, sized, split, text, u64

FOLDER = Path(__file__).parents[2] / "docs/specification"
TYPE = re.compile(r"(u64|f64|text|flag):? ")


class Shape(NamedTuple):
    kind: str
    """`record`, `…` or `?` for a list, and else a type or `bytes`."""
    name: str
    fields: tuple = ()
    size: int = 0


def page(name):
    return (FOLDER / f"{name}.md").read_text()


def table(page_name, heading):
    """The cells of each row of the tables whose first column has this heading."""
    tables = re.findall(rf"(?m)^\| {heading} \|.*\n.*\n((?:\|.*\n)+)", page(page_name))
    rows = "".join(tables).splitlines()
    return [[cell.strip(" `") for cell in row.split("|")[1:-1]] for row in rows]


@cache
def definitions(page_name):
    code = re.sub(r"\n +", " ", "".join(page(page_name).split("```")[1::2]))
    return dict(re.findall(r"(?m)^(.*?) += (\[.*\])$", code))


def parse(written, *pages):
    """A name is looked up in `pages`, in their order."""
    if (named := re.match(r"(\w+): (.*)", written)) and named[1] != "flag":
        return parse(named[2], *pages)._replace(name=named[1])
    for known in map(definitions, pages):
        if written in known:
            return parse(known[written], *pages)._replace(name=written)
    if not (written.startswith("[") and written.endswith("]")):
        typed, size = TYPE.match(written), re.search(r" \((\d+)\)$", written)
        name = written[typed.end() if typed else 0 : size.start() if size else None]
        return Shape(typed[1] if typed else "bytes", name, size=int(size[1]) if size else 0)
    inner = written[1:-1]
    fields = list(_fields(inner))
    if len(fields) == 1 and inner[-1] in "…?":
        member = parse(inner[:-1], *pages)
        return Shape(inner[-1], member.name, (member,))
    return Shape("record", written, tuple(parse(field, *pages) for field in fields))


def _fields(inner):
    depth, start = 0, 0
    for at, letter in enumerate(inner + "," * bool(inner)):
        depth += (letter in "[(") - (letter in "])")
        if letter == "," and not depth:
            yield inner[start:at].strip()
            start = at + 1


def _read_list(shape, members, read):
    if shape.kind == "record":
        need(len(members) == len(shape.fields))
        pairs = zip(shape.fields, members, strict=True)
        return {field.name: read(field, member) for field, member in pairs}
    values = [read(shape.fields[0], member) for member in members]
    if shape.kind == "…":
        return values
    need(len(values) <= 1)
    return values[0] if values else None


def decode(shape, data):
    """A record becomes a dictionary, by the names of its fields."""
    if shape.kind in ("record", "…", "?"):
        return _read_list(shape, split(data), decode)
    readers = {"u64": u64, "flag": flag, "text": text, "f64": sized(8)}
    return readers.get(shape.kind, sized(shape.size) if shape.size else bytes)(data)


def from_json(shape, value):
    """`decode`, for the members of a document."""
    if shape.kind == "bytes":
        return decode(shape, base64.b64decode(value, validate=True))
    types = {"u64": [int], "f64": [int, float], "flag": [bool], "text": [str]}
    need(type(value) in types.get(shape.kind, [list]))
    return value if shape.kind in types else _read_list(shape, value, from_json)
