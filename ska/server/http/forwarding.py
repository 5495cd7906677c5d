"""Reading what a proxy says of its client's address. Only a listed proxy is ever asked."""

import ipaddress
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ska.common.addresses import read_ip
from ska.common.listener import Unwelcome

_V1 = b"PROXY "
_V1_BYTES = 107
_V2 = b"\r\n\r\n\0\r\nQUIT\n"
_V2_FIXED = 16
_LOCAL, _PROXY = 0x20, 0x21
_ADDRESS_BYTES = {1: 4, 2: 16}
_PORTS_BYTES = 4
_MAX_BYTES = 4096
_WITH_PORT = re.compile(r"\[(.*)\](?::.*)?|([^:]*):[^:]*")


class BadHeader(Unwelcome):
    def __init__(self) -> None:
        super().__init__("its header of the PROXY protocol is malformed")


class Header(NamedTuple):
    """One of the PROXY protocol, version 1 or 2."""

    length: int
    """0 if the connection has none."""
    client: str = ""
    """Empty if the proxy speaks for itself, as in a health check."""


def read_header(opening: bytes) -> Header | None:
    """Return None if a connection's first bytes are too few to tell."""
    if opening.startswith(_V1):
        return _read_text(opening)
    if opening.startswith(_V2):
        return _read_binary(opening)
    return None if _V1.startswith(opening) or _V2.startswith(opening) else Header(0)


def _read_text(opening: bytes) -> Header | None:
    line, ended, _ = opening[:_V1_BYTES].partition(b"\r\n")
    if not ended and len(opening) < _V1_BYTES:
        return None
    match line.decode("latin-1").split(" ") if ended else []:
        case [_, "UNKNOWN", *_]:
            return Header(len(line) + 2)
        case [_, "TCP4" | "TCP6", source, _, _, _] if ip := read_ip(source):
            return Header(len(line) + 2, str(ip))
    raise BadHeader


def _read_binary(opening: bytes) -> Header | None:
    if len(opening) < _V2_FIXED:
        return None
    command, size = opening[12], _ADDRESS_BYTES.get(opening[13] >> 4, 0)
    length = _V2_FIXED + int.from_bytes(opening[14:_V2_FIXED])
    if command not in (_LOCAL, _PROXY) or length > _MAX_BYTES:
        raise BadHeader
    if len(opening) < length:
        return None
    if command == _LOCAL or not size:
        return Header(length)
    if length < _V2_FIXED + 2 * size + _PORTS_BYTES:
        raise BadHeader
    source = ipaddress.ip_address(opening[_V2_FIXED : _V2_FIXED + size])
    return Header(length, str(read_ip(str(source))))


def first_stranger(hops: Sequence[str], is_proxy: Callable[[str], bool]) -> str:
    """Go back from the last hop, as each proxy appends, and the client can write all the rest."""
    client = ""
    for hop in map(str.strip, reversed(hops)):
        bare = _WITH_PORT.fullmatch(hop)
        if not (ip := read_ip((bare[1] or bare[2] or "") if bare else hop)):
            break
        if not is_proxy(client := str(ip)):
            break
    return client
