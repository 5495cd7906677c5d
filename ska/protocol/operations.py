"""What a call can ask for: each operation's name and arguments."""

from typing import NamedTuple, Self, get_args

from ska.errors import Malformed
from ska.protocol.encoding import join, number, read_number, read_text, split
from ska.protocol.links import LINK_ID_BYTES, read_link_id
from ska.protocol.names import read_name


class Lookup(NamedTuple):
    peer: str

    def encode(self) -> bytes:
        return self.peer.encode()

    @classmethod
    def decode(cls, data: bytes) -> Self:
        return cls(read_name(data))


class Deposit(NamedTuple):
    """The operation `offer`: leave a signed offer with the server."""

    signed: bytes

    def encode(self) -> bytes:
        return self.signed

    @classmethod
    def decode(cls, data: bytes) -> Self:
        return cls(data)


class Fetch(NamedTuple):
    """With the collector's pin and clock, the server keeps an offer that it would refuse."""

    issuer: str
    link_id: int
    pinned: bytes
    """The issuer's fingerprint, or empty on first contact."""
    now: int

    def encode(self) -> bytes:
        link_id = self.link_id.to_bytes(LINK_ID_BYTES)
        return join(self.issuer.encode(), link_id, self.pinned, number(self.now))

    @classmethod
    def decode(cls, data: bytes) -> Self:
        issuer, link_id, pinned, now = split(data, 4)
        return cls(read_name(issuer), read_link_id(link_id), pinned, read_number(now))


class _Bare:
    def encode(self) -> bytes:
        return b""

    @classmethod
    def decode(cls, data: bytes) -> Self:
        return cls()


class Renew(_Bare):
    pass


class WrapKeys(_Bare):
    pass


class Rekey(NamedTuple):
    proposal: bytes

    def encode(self) -> bytes:
        return self.proposal

    @classmethod
    def decode(cls, data: bytes) -> Self:
        return cls(data)


Call = Lookup | Deposit | Fetch | Renew | WrapKeys | Rekey

NAMES: dict[type[Call], str] = dict(
    zip(get_args(Call), ("lookup", "offer", "fetch", "renew", "wrap keys", "rekey"), strict=True)
)
_TYPES = {name: kind for kind, name in NAMES.items()}


def name(call: Call) -> str:
    return NAMES[type(call)]


def encode(call: Call) -> bytes:
    return join(name(call).encode(), call.encode())


def decode(data: bytes) -> Call:
    operation, arguments = split(data, 2)
    if not (kind := _TYPES.get(read_text(operation))):
        raise Malformed
    return kind.decode(arguments)
