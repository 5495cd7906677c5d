"""The names of devices, groups and schemes."""

import re

from ska.errors import InputError, Malformed

SERVER = "server"
_NAME = re.compile(r"[a-z0-9][a-z0-9._-]{0,62}", re.ASCII | re.IGNORECASE)


def normalise(name: str, kind: str = "device") -> str:
    """Return a name as typed in its one spelling, which is lower case."""
    name = name.strip()
    if not _NAME.fullmatch(name):
        raise InputError(
            f"{name[:70]!r} is not a {kind} name; use 1 to 63 of a-z, 0-9, '.', '_' and '-', "
            "starting with a letter or digit"
        )
    return name.lower()


def read_name(field: bytes) -> str:
    name = field.decode("latin-1")
    if not _NAME.fullmatch(name) or name != name.lower():
        raise Malformed
    return name


def token_id(row_id: bytes) -> str:
    return row_id[:6].hex()


def token_name(prefix: str, row_id: bytes) -> str:
    """No device can have this name, so a token holds none."""
    return f"{prefix}*{token_id(row_id)}"
