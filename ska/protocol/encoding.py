"""The one encoding of the protocol: a list of byte strings, each behind its length."""

import struct
from collections.abc import Iterable

from ska.errors import Malformed

_LENGTH = struct.Struct(">I")


def join(*fields: bytes) -> bytes:
    return b"".join([len(field).to_bytes(4) + field for field in fields])


def split(data: bytes, count: int | None = None) -> list[bytes]:
    """Undo `join`. With `count`, any other number of fields is malformed."""
    fields, end, size = [], 0, len(data)
    while (start := end + 4) <= size:
        end = start + _LENGTH.unpack_from(data, end)[0]
        fields.append(data[start:end])
    if end != size or count not in (None, len(fields)):
        raise Malformed
    return fields


def sized(field: bytes, length: int) -> bytes:
    if len(field) != length:
        raise Malformed
    return field


def number(value: int) -> bytes:
    return value.to_bytes(8)


def read_number(field: bytes) -> int:
    # The top bit stays clear so that every number fits a database's signed integer.
    if sized(field, 8)[0] & 0x80:
        raise Malformed
    return int.from_bytes(field)


def read_text(field: bytes) -> str:
    """Text may end up in an error message, so it is printable ASCII."""
    text = field.decode("latin-1")
    if not (text.isascii() and text.isprintable()):
        raise Malformed
    return text


def printable(text: str) -> str:
    """Make any text fit for `read_text`."""
    return (
        "".join(each if " " <= each <= "~" else ascii(each)[1:-1] for each in text)
        if not (text.isascii() and text.isprintable())
        else text
    )


def texts(values: Iterable[str]) -> bytes:
    return join(*(value.encode() for value in values))


def read_texts(field: bytes) -> tuple[str, ...]:
    return tuple(map(read_text, split(field)))
