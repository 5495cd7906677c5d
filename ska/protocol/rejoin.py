"""Rejoining: how a device comes back when the server has lost it, or its home is stale.

device                                            server
R1 the ticket                         -->
                                      <--  Opening: wrap keys
R2 the ticket, a signed Application   -->  runs the exchange, and keeps the result aside
                                      <--  `waiting`, until the operator confirms; then a grant
"""

from typing import NamedTuple

from ska.protocol import labels, messages
from ska.protocol.crypto.secret import Random, Secret
from ska.protocol.crypto.symmetric import derive, seal, unseal
from ska.protocol.messages import Header, Kind
from ska.protocol.structures import Digest, pack, unpack
from ska.protocol.trust import Card

OPENING, APPLYING = 0, 1
"""The counters of R1 and R2."""


class Ticket(NamedTuple):
    """A device's record, which it keeps for the server and cannot read."""

    terms: bytes
    fingerprint: Digest
    groups: str
    prekey_number: int
    floor: int
    recovery: Secret
    role: str
    prefix: str
    silence: int | None
    signing: bytes

    def seal(self, ticket_key: Secret, random: Random) -> bytes:
        return seal(ticket_key, labels.TICKET, pack(self), b"", random)

    @classmethod
    def open(cls, ticket_key: Secret, sealed: bytes) -> Ticket:
        return unpack(cls, unseal(ticket_key, labels.TICKET, sealed, b""))


class Papers(NamedTuple):
    """What each exchange gives a device besides its chain."""

    sealed_pass: bytes
    ticket: bytes


class Request(NamedTuple):
    ticket: bytes
    identity: bytes
    application: bytes
    """Signed. This and the identity are empty in R1."""


class Opening(NamedTuple):
    wrap_keys: bytes
    prekey_number: int
    """That of the server's record, which the new prekey's number must pass."""


class Application(NamedTuple):
    prekey: bytes
    keeps_links: bool
    proposal: bytes
    card: Card | None
    signing_warrant: bytes
    """These two are in case the store has lost them."""


def mac_key(recovery: Secret) -> Secret:
    return derive(recovery, labels.REJOIN_MAC_KEY)


def create_request(recovery: Secret, device_id: bytes, request: Request) -> bytes:
    header = Header(Kind.REJOIN, device_id, APPLYING if request.application else OPENING)
    return messages.create(mac_key(recovery), header, pack(request))


def code(request_digest: bytes) -> str:
    """What device and operator compare, if two requests claim one name."""
    return request_digest[:8].hex()
