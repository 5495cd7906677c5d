"""What a call can ask for: each operation's name, arguments and result."""

from typing import NamedTuple

from ska.errors import Malformed
from ska.protocol.claims import Claims
from ska.protocol.encoding import join, read_text, split
from ska.protocol.rejoin import Papers
from ska.protocol.structures import Name, pack, unpack
from ska.protocol.sync import Sync
from ska.protocol.trust import Card


class Lookup(NamedTuple):
    peer: Name
    pinned: bytes
    """The peer's fingerprint, or empty on first contact."""
    prekey: int
    """The number of the latest prekey that the caller knows."""
    charter: int


class Found(NamedTuple):
    """Whatever the caller already has is left out."""

    identity: bytes
    prekey: bytes
    lifetime: int
    card: Card | None
    charters: tuple[bytes, ...]


class Deposit(NamedTuple):
    """The operation `offer`: leave a signed offer with the server. Its result is the part."""

    signed: bytes
    replaces: int | None
    """An earlier successor, on which no key was issued."""


class Fetch(NamedTuple):
    issuer: Name
    link_id: int
    pinned: bytes


class Fetched(NamedTuple):
    identity: bytes
    """Empty, but in a reply that 0.1 stored."""
    signed: bytes
    part: bytes


class Renew(NamedTuple):
    """Its result is the span of a new link to the server."""


class WrapKeys(NamedTuple):
    """Its result is the current wrap keys."""


class Rekey(NamedTuple):
    """Its result is a grant."""

    proposal: bytes
    prekey: bytes
    renews_links: bool
    """Whether issuers must stop using their links to earlier prekeys."""


class AskPapers(NamedTuple):
    """The operation `papers`, for a device whose last exchange gave it none."""


class Issued(NamedTuple):
    papers: Papers
    identity: bytes


class AskCards(NamedTuple):
    """The operation `cards`."""

    names: tuple[Name, ...]
    charter: int


class Cards(NamedTuple):
    cards: tuple[Card | None, ...]
    charters: tuple[bytes, ...]


class Administer(NamedTuple):
    """The operation `admin`: one of the requests in `ska.protocol.admin`."""

    request: str
    arguments: bytes


Call = (
    Lookup
    | Deposit
    | Fetch
    | Renew
    | WrapKeys
    | Rekey
    | AskPapers
    | Sync
    | AskCards
    | Claims
    | Administer
)

NAMES: dict[type[Call], str] = {
    Lookup: "lookup",
    Deposit: "offer",
    Fetch: "fetch",
    Renew: "renew",
    WrapKeys: "wrap keys",
    Rekey: "rekey",
    AskPapers: "papers",
    Sync: "sync",
    AskCards: "cards",
    Claims: "claims",
    Administer: "admin",
}
_TYPES = {name: kind for kind, name in NAMES.items()}


def name(call: Call) -> str:
    return NAMES[type(call)]


def encode(call: Call) -> bytes:
    return join(name(call).encode(), pack(call))


def decode(data: bytes) -> Call:
    operation, arguments = split(data, 2)
    if not (kind := _TYPES.get(read_text(operation))):
        raise Malformed
    call: Call = unpack(kind, arguments)
    return call
