"""Making links: steps L1 to L4."""

import os

from ska.device import exchanges, refusals
from ska.device.calls import Caller
from ska.device.home.folder import links_change
from ska.device.home.pins import Pin
from ska.errors import Refused
from ska.protocol import links, prekeys
from ska.protocol.encoding import join
from ska.protocol.identity import Identity
from ska.protocol.links import Span
from ska.protocol.names import SERVER
from ska.protocol.operations import Deposit, Fetch, Found, Lookup, Renew
from ska.protocol.reasons import Reason
from ska.protocol.structures import unpack


def open_link(caller: Caller, peer: str) -> None:
    caller.catch_up()
    if peer == SERVER:
        caller.call(Renew())
        return
    try:
        _offer(caller, peer)
    except refusals.KeysChanged:
        _offer(caller, peer)


def lookup(caller: Caller, peer: str, pin: Pin | None) -> tuple[Pin, int]:
    """Return the peer's keys as the server has them, and the lifetime of a link to it."""
    known = prekeys.unverified(pin.prekey).number if pin and pin.prekey else 0
    result = caller.call(Lookup(peer, pin.fingerprint if pin else b"", known), peer)
    found = unpack(Found, result)
    if pin and pin.revoked:
        raise refusals.explain(Reason.PEER_REVOKED, peer)
    pin = pin or Pin(found.identity)
    if found.prekey and prekeys.unverified(found.prekey).number > known:
        pin = pin._replace(prekey=found.prekey)
    return pin, min(found.lifetime, links.MAX_LIFETIME)


def fetch(caller: Caller, peer: str, link_id: int) -> None:
    caller.catch_up()
    with caller.home.files() as files:
        # Reading the links first keeps the offer at the server if their file is damaged.
        pin, held = files.pin(peer), files.links(peer)
    if any(each.id == link_id for each in held.incoming):
        return
    call = Fetch(peer, link_id, pin.fingerprint if pin else b"")
    caller.call(call, peer, link_id.to_bytes(links.LINK_ID_BYTES))


def _offer(caller: Caller, peer: str) -> None:
    with caller.home.files() as files:
        pinned, held = files.pin(peer), files.links(peer)
    if held.verdict is Reason.PEER_REVOKED:
        raise refusals.explain(held.verdict, peer)
    pin, lifetime = lookup(caller, peer, pinned)
    theirs = Identity.decode(pin.identity)
    prekey = prekeys.verify(caller.terms.deployment, theirs, pin.prekey)
    span = Span.starting(caller.now().server, lifetime, os.urandom)
    try:
        secrets, signed = links.create_offer(
            caller.terms, exchanges.signer(caller.state), peer, theirs, prekey, span
        )
    except Refused as refusal:
        raise refusals.explain(refusal.reason, peer) from None
    with caller.home.files() as files:
        # Dropped first, under the lock, so that no key is issued on an offer that is withdrawn.
        held = files.links(peer)
        if unused := held.successor if held.successor and not held.successor.fetched else None:
            files.save(links_change(peer, held._replace(successor=None)))
    call = Deposit(signed, unused.id if unused else None)
    caller.call(call, peer, join(signed, pin.identity, pin.prekey), secrets)
