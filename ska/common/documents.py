"""Stored JSON objects that carry their format and a checksum, and are migrated as they are read."""

import hashlib
import json
from collections.abc import Callable, Mapping
from typing import Any

from ska.errors import Malformed, StorageError

Json = dict[str, Any]
Step = Callable[[str, Json], Json]
"""Takes a file's name and content from one format to the next."""

_OPENING = b'{"check": "'
_BODY_AT = len(_OPENING) + len('", ') + 32
_MISFITS = ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError


class Damaged(StorageError):
    """A file is not as SKA wrote it."""


class Format:
    def __init__(self, steps: Mapping[int, Step]) -> None:
        """`steps` go by the format that each starts from. Format 1 had no checksum."""
        self.number = len(steps) + 1
        self._steps = steps

    def encode(self, name: str, data: Json) -> bytes:
        body = json.dumps({"format": self.number} | data).encode()[1:]
        return _heading(name, body) + body

    def is_current(self, name: str, raw: bytes) -> bool:
        """Whether the file is whole and of today's format. This parses nothing."""
        body = raw[_BODY_AT:]
        return raw.startswith(_heading(name, body)) and body.startswith(
            b'"format": %d,' % self.number
        )

    def decode[T](
        self, path: str, raw: bytes, read: Callable[[Json], T], remedy: str, name: str | None = None
    ) -> T:
        """`name` is the one that the file was encoded under, if users may rename it."""
        name = path.rpartition("/")[2] if name is None else name
        try:
            data = json.loads(raw)
            if "check" in data and not raw.startswith(_heading(name, raw[_BODY_AT:])):
                raise Malformed
            found, checked = data.pop("format", 1), data.pop("check", None)
            if found > self.number:
                raise StorageError(
                    f"{path} has format {found} and this SKA reads {self.number}; update SKA"
                )
            if found > 1 and not checked:
                raise Malformed
            return read(self.upgraded(name, data, found))
        except (*_MISFITS, Malformed):
            raise Damaged(f"{path} is damaged; {remedy}") from None

    def upgraded(self, name: str, data: Json, found: int) -> Json:
        for number in range(found, self.number):
            data = self._steps[number](name, data)
        return data


def _heading(name: str, body: bytes) -> bytes:
    """The name counts too, so that one file does not pass for another."""
    check = hashlib.sha256(b"%s\0%s" % (name.encode(), body)).hexdigest()[:32]
    return _OPENING + check.encode() + b'", '
