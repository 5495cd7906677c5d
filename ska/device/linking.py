"""Making links: steps L1 to L4."""

import os
from collections.abc import Callable

from ska.device import cards, exchanges, refusals
from ska.device.calls import Caller
from ska.device.home.folder import links_change, pin_change, state_change
from ska.device.home.links import GONE, Links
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
        _following(caller, peer, lambda: _offer(caller, peer))
    except refusals.KeysChanged:
        _offer(caller, peer)


def fetch(caller: Caller, peer: str, link_id: int) -> None:
    caller.catch_up()
    _following(caller, peer, lambda: _fetch(caller, peer, link_id))


def ask_keys(caller: Caller, peer: str) -> tuple[Pin, Found]:
    """Return the keys that the server holds for a name. Nothing vouches for them yet."""
    found = unpack(
        Found, caller.call(Lookup(peer, b"", 0, cards.charter_number(caller.state.trust)), peer)
    )
    return Pin(found.identity, found.prekey), found


def follow(caller: Caller, peer: str) -> None:
    """Pin a replacement, if the authority itself has named the old fingerprint."""
    new, found = ask_keys(caller, peer)
    replaces = _check_card(caller, peer, new, found)
    with caller.home.files() as files:
        old, held = files.pin(peer), files.links(peer)
        if not old or old.fingerprint not in replaces:
            raise refusals.explain(Reason.PEER_REPLACED, peer)
        state = caller.state._replace(agenda=caller.state.agenda.stating(peer))
        kept = Links(installed=held.installed, bar=held.bar, in_use=held.in_use)
        files.save(state_change(state) | pin_change(peer, new) | links_change(peer, kept))
    caller.state = state


def _following(caller: Caller, peer: str, work: Callable[[], None]) -> None:
    try:
        work()
    except Refused as refusal:
        if refusal.reason is not Reason.PEER_REPLACED:
            raise
        follow(caller, peer)
        work()


def _check_card(caller: Caller, peer: str, pin: Pin, found: Found) -> tuple[bytes, ...]:
    prekeys.verify(caller.terms.deployment, Identity.decode(pin.identity), pin.prekey)
    try:
        own = cards.followed(caller.state.trust, found.charters)
        return cards.check(own, found.card, peer, pin.fingerprint)
    except Refused as refusal:
        raise refusals.explain(refusal.reason, peer) from None


def _lookup(caller: Caller, peer: str, pin: Pin | None) -> tuple[Pin, int]:
    """Return the peer's keys with its latest prekey, and the lifetime of a link to it."""
    if not pin:
        pin, found = ask_keys(caller, peer)
        _check_card(caller, peer, pin, found)
    else:
        known = prekeys.unverified(pin.prekey).number if pin.prekey else 0
        found = unpack(Found, caller.call(Lookup(peer, pin.fingerprint, known, 0), peer))
        if pin.revoked:
            raise refusals.explain(Reason.PEER_REVOKED, peer)
        if found.prekey and prekeys.unverified(found.prekey).number > known:
            pin = pin._replace(prekey=found.prekey)
    return pin, min(found.lifetime, links.MAX_LIFETIME)


def _fetch(caller: Caller, peer: str, link_id: int) -> None:
    with caller.home.files() as files:
        # Reading the links first keeps the offer at the server if their file is damaged.
        pin, held = files.pin(peer), files.links(peer)
    if any(each.id == link_id for each in held.incoming):
        return
    context = link_id.to_bytes(links.LINK_ID_BYTES)
    if not pin:
        pin, _ = _lookup(caller, peer, None)
        context += join(pin.identity, pin.prekey)
    caller.call(Fetch(peer, link_id, pin.fingerprint), peer, context)


def _offer(caller: Caller, peer: str) -> None:
    with caller.home.files() as files:
        pinned, held = files.pin(peer), files.links(peer)
    if held.verdict in GONE:
        raise refusals.explain(held.verdict, peer)
    pin, lifetime = _lookup(caller, peer, pinned)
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
