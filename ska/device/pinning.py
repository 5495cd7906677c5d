"""Changing a pin by hand, which also mends a peer's damaged files."""

from contextlib import suppress

from ska.common.documents import Damaged
from ska.device import linking
from ska.device.calls import Caller
from ska.device.home.contact import Moment
from ska.device.home.folder import links_change, pin_change, state_change
from ska.device.home.links import FOR_EVER, Bar, Links
from ska.errors import InputError, Refused
from ska.protocol import keyid, prekeys
from ska.protocol.crypto.symmetric import DIGEST_BYTES
from ska.protocol.identity import Identity
from ska.protocol.reasons import Reason


def read_fingerprint(text: str) -> bytes:
    fingerprint = keyid.read_hex(text)
    if len(fingerprint) != DIGEST_BYTES:
        raise InputError(
            f"that is not a fingerprint; copy all {2 * DIGEST_BYTES} hexadecimal digits "
            "from `ska status` on the peer"
        )
    return fingerprint


def repin(caller: Caller, peer: str, expected: bytes) -> None:
    caller.catch_up()
    new, _ = linking.ask_keys(caller, peer)
    if new.fingerprint != expected:
        raise Refused(
            Reason.IDENTITY,
            f"the key server holds keys with another fingerprint for {peer}, so the pin is "
            f"unchanged; compare yours with `ska status` on {peer}, and tell the operator if it is "
            "right",
        )
    prekeys.verify(caller.terms.deployment, Identity.decode(new.identity), new.prekey)
    state, old, held = caller.state, None, None
    with caller.home.files() as files:
        with suppress(Damaged):
            old = files.pin(peer)
        with suppress(Damaged):
            held = None if old and old.revoked == expected else files.links(peer)
        if forgotten := held is None:
            # Which offers were installed is lost, so none to a prekey held now may come again.
            held = Links(bar=Bar(state.prekey_number, FOR_EVER))
        elif old and old.identity == new.identity:
            # The server's prekey is taken, as the pinned one may be lost to its owner.
            held = held._replace(verdict=None)
        else:
            # Every link was made with the old keys. Only the ids stay, so that none comes back.
            held = Links(installed=held.installed, bar=held.bar, in_use=held.in_use)
        state = state._replace(
            contact=state.contact._replace(synced=Moment()),
            agenda=state.agenda.stating(peer)._replace(rekey=state.agenda.rekey or forgotten),
        )
        files.save(state_change(state) | pin_change(peer, new) | links_change(peer, held))
    caller.state = state
