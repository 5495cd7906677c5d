"""Encoding typed values, so that a structure's definition is also its format.

A `NamedTuple` is the list of its fields, `tuple[X, ...]` a list of any length, and `X | None` a
list of none or one. `Annotated[X, check]` passes each decoded value through `check`.
"""

import struct
from collections.abc import Callable, Mapping
from enum import StrEnum
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from ska.errors import Malformed
from ska.protocol.crypto.secret import Secret
from ska.protocol.encoding import join, number, read_number, read_text, sized, split
from ska.protocol.names import read_name

Pair = tuple[Callable[[Any], Any], Callable[[Any], Any]]
"""How to encode, and how to decode."""

Name = Annotated[str, lambda text: read_name(text.encode())]
Digest = Annotated[bytes, lambda data: sized(data, 32)]
Id = Annotated[bytes, lambda data: sized(data, 16)]


class Codec:
    def __init__(self, leaves: Mapping[type, Pair], lists: Pair) -> None:
        self._leaves = leaves
        self._join, self._split = lists
        self._pair: Callable[[Any], Pair] = cache(self._compile)

    def encode(self, value: object, kind: object = None) -> Any:
        return self._pair(kind or type(value))[0](value)

    def decode[T](self, kind: type[T], data: Any) -> T:
        decoded: T = self._pair(kind)[1](data)
        return decoded

    def _compile(self, kind: Any) -> Pair:
        origin, arguments = get_origin(kind), get_args(kind)
        if origin is Annotated:
            encode, decode = self._pair(arguments[0])
            return encode, lambda data: arguments[1](decode(data))
        if origin in (tuple, list):
            encode, decode = self._pair(arguments[0])
            return (
                lambda values: self._join(list(map(encode, values))),
                lambda data: origin(map(decode, self._split(data))),
            )
        if origin in (Union, UnionType):
            [some] = (each for each in arguments if each is not NoneType)
            encode, decode = self._pair(tuple[some, ...])  # type: ignore[valid-type]
            return lambda value: encode(() if value is None else (value,)), _at_most_one(decode)
        if kind in self._leaves:
            return self._leaves[kind]
        if issubclass(kind, StrEnum):
            encode, decode = self._leaves[str]
            return encode, lambda data: kind(decode(data))
        return self._record(kind)

    def _record(self, kind: Any) -> Pair:
        pairs = [self._pair(each) for each in kind.__annotations__.values()]

        def encode(value: Any) -> Any:
            return self._join([pair[0](field) for pair, field in zip(pairs, value, strict=True)])

        def decode(data: Any) -> Any:
            if len(fields := self._split(data)) != len(pairs):
                raise Malformed
            return kind(*(pair[1](field) for pair, field in zip(pairs, fields, strict=True)))

        return encode, decode


def _at_most_one[T](decode: Callable[[Any], tuple[T, ...]]) -> Callable[[Any], T | None]:
    def first(data: Any) -> T | None:
        if len(values := decode(data)) > 1:
            raise Malformed
        return values[0] if values else None

    return first


def _read_flag(field: bytes) -> bool:
    if field not in (b"\0", b"\1"):
        raise Malformed
    return field == b"\1"


_DOUBLE = struct.Struct(">d")
_WIRE = Codec(
    {
        bytes: (bytes, bytes),
        int: (number, read_number),
        bool: (lambda flag: bytes([flag]), _read_flag),
        float: (_DOUBLE.pack, lambda data: _DOUBLE.unpack(sized(data, 8))[0]),
        str: (str.encode, read_text),
        Secret: (Secret.reveal, Secret),
    },
    (lambda fields: join(*fields), split),
)


def pack(value: object, kind: object = None) -> bytes:
    packed: bytes = _WIRE.encode(value, kind)
    return packed


unpack = _WIRE.decode
