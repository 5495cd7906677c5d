"""Checking who a peer is, by the authority and not by the server's word."""

from collections.abc import Sequence

from ska.device.home.state import Trust
from ska.errors import ProtocolError, Refused
from ska.protocol import trust
from ska.protocol.reasons import Reason
from ska.protocol.structures import pack, unpack
from ska.protocol.trust import Card, Charter


def charter_number(own: Trust) -> int:
    return unpack(Charter, own.charter).number if own.charter else 0


def followed(own: Trust, later: Sequence[bytes]) -> Trust:
    if not (own.charter and later):
        return own
    return own._replace(charter=pack(trust.follow(unpack(Charter, own.charter), later)))


def check(own: Trust, card: Card | None, peer: str, fingerprint: bytes) -> tuple[bytes, ...]:
    """Return the fingerprints whose pins give way. With no authority, take the server's word."""
    if not own.charter:
        return ()
    if not card:
        raise Refused(Reason.UNSIGNED)
    try:
        replaces = trust.verify_card(unpack(Charter, own.charter), card, peer, fingerprint)
    except ProtocolError:
        raise Refused(Reason.CARD) from None
    return replaces if own.confirmed else ()
