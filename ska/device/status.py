"""What a home knows about itself and its peers."""

import time
from contextlib import suppress
from typing import NamedTuple

from ska.common.documents import Damaged
from ska.device.home import state
from ska.device.home.folder import Home, links_change, pin_change
from ska.device.home.links import NO_LINKS
from ska.errors import InputError, Refused
from ska.protocol import identity, keyid
from ska.protocol.crypto.secret import Secret
from ska.protocol.crypto.symmetric import DIGEST_BYTES
from ska.protocol.names import SERVER
from ska.protocol.reasons import Reason


class Status(NamedTuple):
    name: str
    scheme: str
    quantum_safe: bool
    fingerprint: str
    urls: tuple[str, ...]
    keyed_at: float
    """The Unix time of the enrolment or the last rekey."""
    calls: int
    pending_call: str | None
    link_lifetime: int
    server_link_expires_at: int | None
    peers: int
    problems: list[str]
    """What is damaged in the home, each with its remedy."""


class Peer(NamedTuple):
    name: str
    fingerprint: str
    outgoing_expires_at: int | None
    incoming_links: int
    problem: str | None = None


def status(home: Home) -> Status:
    own, chain = state.load(home)
    with home.files() as files:
        link, pinned = files.live_links(SERVER, home.clock.now()).outgoing, files.pinned()
        problems = files.damaged()
        try:
            files.check_credential(own.credential_check)
        except Damaged as error:
            problems.append(str(error))
    return Status(
        own.terms.name,
        own.terms.scheme.name,
        own.terms.scheme.quantum_safe,
        own.identity.fingerprint.hex(),
        own.urls,
        own.keyed_at,
        chain.counter,
        own.pending.operation if own.pending else None,
        own.link_lifetime,
        link.expires if link else None,
        len(pinned),
        problems,
    )


def listing(home: Home) -> list[Peer]:
    with home.files() as files:
        pinned = files.pinned()
    peers = []
    for name in pinned:
        # One peer at a time, so that a long list holds up no key.
        try:
            with home.files() as files:
                pin, links = files.pin(name) or b"", files.live_links(name, home.clock.now())
        except Damaged as error:
            peers.append(Peer(name, "", None, 0, str(error)))
            continue
        expires = links.outgoing.expires if links.outgoing else None
        peers.append(Peer(name, identity.fingerprint(pin).hex(), expires, len(links.incoming)))
    return peers


def read_fingerprint(text: str) -> bytes:
    fingerprint = keyid.read_hex(text)
    if len(fingerprint) != DIGEST_BYTES:
        raise InputError(
            f"that is not a fingerprint; copy all {2 * DIGEST_BYTES} hexadecimal digits "
            "from `ska status` on the peer"
        )
    return fingerprint


def repin(home: Home, peer: str, theirs: bytes, expected: bytes) -> None:
    if identity.fingerprint(theirs) != expected:
        raise Refused(
            Reason.IDENTITY,
            f"the key server holds keys with another fingerprint for {peer}, so the pin is "
            f"unchanged; compare yours with `ska status` on {peer}, and tell the operator if it is "
            "right",
        )
    lifetime = state.load(home)[0].link_lifetime
    lost = False
    with home.files() as files:
        try:
            links = files.links(peer)
        except Damaged:
            # Which links were installed is lost, so none that exists by now may come again.
            links = NO_LINKS._replace(horizon=int(home.clock.now()) + lifetime)
            lost = True
        pinned = None
        with suppress(Damaged):
            pinned = files.pin(peer)
        if pinned != theirs:
            # Every link was made with the old keys. Only the ids stay, so that none comes back.
            emptied = {at: link._replace(nodes=Secret(b"")) for at, link in links.incoming.items()}
            links = links._replace(outgoing=None, incoming=emptied)
        files.save(pin_change(peer, theirs) | links_change(peer, links))
    if lost:
        # The horizon also shuts out a link that is made within this second.
        time.sleep(1 - home.clock.now() % 1)
