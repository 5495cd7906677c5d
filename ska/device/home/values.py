"""Values as a home's JSON holds them: bytes in base64, and a structure's fields by name."""

from binascii import a2b_base64, b2a_base64
from collections.abc import Callable
from typing import Any, NamedTuple

from ska.common.documents import Json
from ska.errors import Malformed
from ska.protocol.crypto.secret import Secret
from ska.protocol.structures import Codec

_LIMIT = 2**63


def _to_text(data: bytes) -> str:
    return b2a_base64(data, newline=False).decode()


def _to_bytes(text: str) -> bytes:
    return a2b_base64(text, strict_mode=True)


def _only(kind: type) -> Callable[[Any], Any]:
    def check(value: object) -> object:
        if type(value) is not kind:
            raise Malformed
        return value

    return check


def _number(lowest: int, *kinds: type) -> Callable[[Any], Any]:
    def check(value: Any) -> object:
        if type(value) not in kinds or not lowest <= value < _LIMIT:
            raise Malformed
        return value

    return check


_JSON = Codec(
    {
        bytes: (_to_text, _to_bytes),
        Secret: (lambda key: _to_text(key.reveal()), lambda text: Secret(_to_bytes(text))),
        int: (int, _number(0, int)),
        float: (float, _number(-_LIMIT, int, float)),
        bool: (bool, _only(bool)),
        str: (str, _only(str)),
    },
    (list, _only(list)),
)


def to_json(record: NamedTuple) -> Json:
    return dict(zip(record._fields, _JSON.encode(record), strict=True))


def from_json[R: NamedTuple](kind: type[R], data: Json) -> R:
    return _JSON.decode(kind, [data[name] for name in kind._fields])
