"""What a home knows about itself and its peers."""

from contextlib import suppress
from typing import NamedTuple

from ska.common.documents import Damaged
from ska.device import refusals
from ska.device.home.contact import Moment
from ska.device.home.folder import Files, Home
from ska.device.home.links import Links
from ska.protocol.names import SERVER
from ska.protocol.reasons import Reason
from ska.protocol.scheme import Terms
from ska.protocol.structures import unpack
from ska.protocol.trust import Charter

_VERDICTS = {
    None: "ok",
    Reason.PEER_REVOKED: "revoked",
    Reason.PEER_SUSPENDED: "suspended",
    Reason.PEER_REPLACED: "replaced",
    Reason.DENIED: "denied",
}


class Status(NamedTuple):
    """Times are Unix times by the server's clock."""

    name: str
    scheme: str
    quantum_safe: bool
    fingerprint: str
    authority: str | None
    """Its fingerprint."""
    authority_confirmed: bool
    urls: tuple[str, ...]
    standing: str
    """`active`, `waiting` to rejoin, or the reason for which the server last refused the device."""
    keyed_at: float
    """The enrolment or the last rekey."""
    synced_at: float | None
    sync_failure: str | None
    clock_offset: float | None
    """How many seconds this machine's clock is ahead of the server's."""
    links_run_out_at: float | None
    """When the first peer would have no more keys, if the server stayed away from now on."""
    calls: int
    pending_call: str | None
    link_lifetime: int
    server_link_expires_at: int | None
    peers: int
    problems: list[str]
    """What is wrong with this home, each with its remedy."""


class Peer(NamedTuple):
    name: str
    fingerprint: str
    outgoing_expires_at: int | None
    incoming_links: int
    status: str
    """ok, suspended, denied, revoked, replaced or damaged."""
    problem: str | None


def status(home: Home) -> Status:
    with home.files() as files:
        own = files.state()
        now, contact = own.contact.now(home.clock), own.contact
        server_link = files.links(SERVER).expiries(now)[0]
        problems = files.damaged()
        try:
            files.check_credential(own.credential_check)
        except Damaged as error:
            problems.append(str(error))
        problems += filter(None, [own.trust.problem])
        linked, pinned = files.linked(), files.pinned()
    ends = []
    for name in linked:
        with suppress(Damaged), home.files() as files:
            outgoing, incoming = files.links(name).expiries(now)
            # An idle issuer does not renew, so what it left here says nothing of an outage.
            ends.append(None if name == SERVER else outgoing or incoming)
    scheme = Terms.decode(own.terms).scheme
    return Status(
        own.name,
        scheme.name,
        scheme.quantum_safe,
        own.fingerprint.hex(),
        unpack(Charter, own.trust.charter).origin.hex() if own.trust.charter else None,
        own.trust.confirmed,
        tuple(dict.fromkeys(url for route in own.routes for url in route.urls)),
        Reason.WAITING if own.application else contact.standing or "active",
        own.keyed.server,
        contact.synced.server or None,
        contact.failure or None,
        round(contact.offset, 1) + 0.0 if contact.heard.boot else None,
        min(filter(None, ends), default=None),
        own.chain.counter if own.chain else 0,
        own.pending.operation if own.pending else None,
        own.link_lifetime,
        round(server_link) if server_link else None,
        len(pinned),
        [str(refusals.of_device(own)), *problems] if contact.standing else problems,
    )


def listing(home: Home) -> list[Peer]:
    with home.files() as files:
        pinned, now = files.pinned(), files.state().contact.now(home.clock)
    peers = []
    for name in pinned:
        # One peer at a time, so that a long list holds up no key.
        with home.files() as files:
            peers.append(_describe(files, name, now))
    return list(filter(None, peers))


def _describe(files: Files, name: str, now: Moment) -> Peer | None:
    try:
        pin, links = files.pin(name), files.links(name)
    except Damaged as error:
        return Peer(name, "", None, 0, "damaged", str(error))
    if not pin or pin.revoked:
        return None
    issuing = (links.for_issuing(1, now, cut_off=False) or Links()).outgoing
    return Peer(
        name,
        pin.fingerprint.hex(),
        issuing.expires if issuing else None,
        sum(each.left(now) > 0 for each in links.incoming),
        _VERDICTS[links.verdict],
        str(refusals.explain(links.verdict, name)) if links.verdict else None,
    )


def in_use(home: Home) -> list[str]:
    with home.files() as files:
        linked = files.linked()
    peers = []
    for name in linked:
        with suppress(Damaged), home.files() as files:
            peers += [name] * files.links(name).in_use
    return peers
