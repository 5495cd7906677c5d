"""What a home knows about itself and its peers."""

import time
from typing import NamedTuple

from ska.device import state
from ska.device.home import Home, links_change, pin_change
from ska.errors import InputError, Refused
from ska.protocol import identity, keyid
from ska.protocol.names import SERVER
from ska.protocol.secret import Secret
from ska.protocol.symmetric import DIGEST_BYTES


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


class Peer(NamedTuple):
    name: str
    fingerprint: str
    outgoing_expires_at: int | None
    incoming_links: int


def status(home: Home) -> Status:
    own, chain = state.load(home)
    with home.files() as files:
        link, pinned = files.live_links(SERVER, time.time()).outgoing, files.pinned()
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
    )


def listing(home: Home) -> list[Peer]:
    with home.files() as files:
        pinned = files.pinned()
    peers = []
    for name in pinned:
        # One peer at a time, so that a long list holds up no key.
        with home.files() as files:
            pin, links = files.pin(name) or b"", files.live_links(name, time.time())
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
            "identity",
            f"the key server holds keys with another fingerprint for {peer}, so the pin is "
            f"unchanged; compare yours with `ska status` on {peer}, and tell the operator if it is "
            "right",
        )
    with home.files() as files:
        if files.pin(peer) != theirs:
            # Every link was made with the old keys. Only the ids stay, so that none comes back.
            links = files.links(peer)
            emptied = {at: link._replace(nodes=Secret(b"")) for at, link in links.incoming.items()}
            links = links._replace(outgoing=None, incoming=emptied)
            files.save(pin_change(peer, theirs) | links_change(peer, links))
