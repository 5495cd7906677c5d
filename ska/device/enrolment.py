"""Turning an invite or a token into a home."""

import os
import shutil
import socket
import time
from contextlib import suppress
from typing import NamedTuple

from ska.common import files
from ska.common.documents import Damaged
from ska.device import courier, exchanges, invites, refusals
from ska.device.home.folder import (
    CARD,
    CREDENTIAL,
    DEVICE,
    Changes,
    Home,
    card_change,
    credential_check,
    links_change,
    state_change,
)
from ska.device.home.links import GONE, Held, Links
from ska.device.home.state import ENROL, OwnPrekey, Recovery, State, Trust
from ska.device.transport import Transport
from ska.errors import InputError, Refused, StorageError, Unavailable
from ska.protocol import exchange, identity, invite, labels, messages, names
from ska.protocol import observer as stages
from ska.protocol.encoding import join, split
from ska.protocol.envelope import Receipt
from ska.protocol.invite import Invite
from ska.protocol.messages import Header, Kind
from ska.protocol.names import SERVER
from ska.protocol.observer import Observer
from ska.protocol.reasons import Reason
from ska.protocol.scheme import Terms
from ska.protocol.structures import pack
from ska.protocol.trust import Attestation, Card, Key

# After one of these, the server holds nothing of the request, and never will.
_FINAL = (
    *(Reason.SPENT, Reason.EXPIRED, Reason.REVOKED, Reason.MALFORMED, Reason.TERMS),
    *(Reason.NAME, Reason.USED_UP, Reason.LIBOQS),
)
_NEXT = "next"
"""The folder of a home in which a replacement enrols, while the old device goes on working."""
_WAIT_PAUSE_SECONDS = 0.2


class Way(NamedTuple):
    observer: Observer
    patience: float
    wait: float
    transport: Transport | None
    detour: courier.Detour | None


def enrol(invitation: Invite, typed_name: str | None, home: Home, way: Way) -> bool:
    """Return False if the home already holds the device."""
    name = _name(invitation, typed_name)
    files.make_directory(home.path, home.state)
    with home.calling(way.patience):
        try:
            with home.files() as locked:
                locked.migrate()
                saved = locked.find_state()
        except Damaged:
            if not invitation.replaces:
                raise
            return _replace(invitation, name, home, way)
        if saved and not _is_from(saved, invitation, name if typed_name else saved.name):
            same = Terms.decode(saved.terms).deployment == invitation.terms.deployment
            if invitation.replaces and same and saved.name == name:
                return _replace(invitation, name, home, way)
            if saved.chain:
                raise StorageError(
                    f"{home.path} already holds the device {saved.name}; "
                    "choose another --home, as keys are never overwritten"
                )
            raise StorageError(
                f"{home.path} holds an unfinished enrolment of {saved.name} on another "
                "invite; finish it with that invite, or choose another --home"
            )
        if saved and saved.chain:
            shutil.rmtree(os.path.join(home.path, _NEXT), ignore_errors=True)
            return False
        _exchange(invitation, name, home, saved, way)
        return True


def _name(invitation: Invite, typed: str | None) -> str:
    own, prefix = invitation.terms.name, invitation.prefix
    if prefix is None:
        if typed is not None and names.normalise(typed) != own:
            raise InputError(
                f"this invite is for {own}, and only a token takes a name; leave it out"
            )
        return own
    if typed is None:
        host = socket.gethostname().partition(".")[0].lower()
        typed = host if host.startswith(prefix) else prefix + host
    if not (name := names.normalise(typed)).startswith(prefix) or name == SERVER:
        raise InputError(f"this token is for names that start with {prefix}; give one with --name")
    return name


def _terms(invitation: Invite, name: str, fingerprint: bytes) -> Terms:
    terms = invitation.terms
    return invite.terms_from_token(terms, name, fingerprint) if invitation.prefix else terms


def _is_from(saved: State, invitation: Invite, name: str) -> bool:
    return saved.terms == _terms(invitation, name, saved.fingerprint).encode()


def _replace(invitation: Invite, name: str, home: Home, way: Way) -> bool:
    """Pins stay, and so does the agent's folder. A rerun finishes whatever a crash left."""
    following = Home(os.path.join(home.path, _NEXT), home.clock)
    with suppress(StorageError), following.files() as locked:
        # That of an earlier replacement, which this one supersedes.
        if (left := locked.find_state()) and not _is_from(left, invitation, name):
            shutil.rmtree(following.path)
    enrol(invitation._replace(replaces=False), name, following, way)
    with following.files() as new, home.files() as old:
        changes = state_change(new.state()) | links_change(SERVER, new.links(SERVER))
        changes |= card_change(card) if (card := new.card()) else {}
        for peer in old.linked():
            kept = Links()
            with suppress(Damaged):
                held = old.links(peer)
                gone = held.verdict if held.verdict in GONE else None
                kept = Links(in_use=held.in_use, verdict=gone)
            changes = links_change(peer, kept) | changes
        old.replace({CREDENTIAL: invitation.credential.reveal()})
        old.save_from(new, changes)
    shutil.rmtree(following.path)
    return True


def _exchange(invitation: Invite, name: str, home: Home, saved: State | None, way: Way) -> None:
    begun, card = (saved, {}) if saved else _begin(invitation, name, way.observer)
    if not (pending := begun.pending):
        raise Damaged(f"the enrolment in {home.path} is damaged; choose another --home")
    # A crash in 0.1 may have left the keys without the certificate.
    begun = begun._replace(credential_check=credential_check(invitation.credential.reveal()))
    accept = exchanges.expect_grant(begun, pending, 0, way.observer)
    with home.files() as locked:
        locked.write(card | state_change(begun), {CREDENTIAL: invitation.credential.reveal()})
    key = messages.invite_mac_key(invitation.secret)
    try:
        receipt, begun = _send(home, begun, invitation, way)
        grant = messages.consume_answer(key, pending.request, courier.answer(receipt))
    except refusals.NeverSent:
        if not saved:
            _abandon(home)
        raise
    except Refused as refusal:
        if refusal.reason in _FINAL or (refusal.reason is Reason.UNRECOGNISED and not saved):
            _abandon(home)
        raise _explain(refusal.reason) from None
    contact = begun.contact
    now, agreement = contact.heard, accept(grant)
    done = exchanges.granted(begun, pending, agreement, now)._replace(
        identity=split(messages.unverified_body(pending.request))[0],
        link_lifetime=max(agreement.link.expires - agreement.link.created, 1),
        # A repeated reply is no fresh sync.
        contact=contact if saved else contact._replace(synced=now),
    )
    first = Links().issuing_on(Held.new(agreement.link, 0, now, fetched=True))
    with home.files() as locked:
        # No journal: without the second file a rerun writes both, and a lost link is renewed.
        locked.write(links_change(SERVER, first) | state_change(done))


def _send(home: Home, begun: State, invitation: Invite, way: Way) -> tuple[Receipt, State]:
    assert begun.pending  # noqa: S101
    key, deadline = messages.invite_mac_key(invitation.secret), time.monotonic() + way.wait
    carrier, was_sent = courier.Courier(home, way.transport), False
    carrier.detour = way.detour
    try:
        while True:
            try:
                return carrier.send(begun, key, begun.pending.request, way.patience)
            except Unavailable as error:
                was_sent |= not isinstance(error, refusals.NeverSent)
                if time.monotonic() >= deadline:
                    raise (Unavailable(str(error)) if was_sent else error) from None
            time.sleep(_WAIT_PAUSE_SECONDS)
    finally:
        carrier.close()


def _begin(invitation: Invite, name: str, observer: Observer) -> tuple[State, Changes]:
    with observer.stage(stages.KEY_GENERATION):
        signer, kem_keys, public = identity.generate(invitation.terms.scheme, os.urandom, observer)
    terms = _terms(invitation, name, signer.fingerprint)
    proposed, proposal = exchange.propose(
        terms, invitation.wrap_keys, signer.fingerprint, invitation.secret, os.urandom, observer
    )
    trust, card, attestation = Trust(), {}, b""
    if vouching := invitation.vouching:
        if vouching.voucher == invites.ERASED:
            # A store that went back would enrol it, with a card that no peer accepts.
            raise _explain(Reason.SPENT)
        # The voucher is used this once, and is not kept.
        attestation = Key(vouching.voucher).sign(
            labels.ATTESTATION, pack(Attestation(terms.deployment, name, signer.fingerprint))
        )
        card, number = card_change(Card(vouching.warrants, attestation)), vouching.charter.number
        trust = Trust(
            pack(vouching.charter),
            True,
            vouching.signing,
            number,
            signing_warrant=vouching.signing_warrant,
        )
    request = messages.create(
        messages.invite_mac_key(invitation.secret),
        Header(Kind.ENROL, invitation.terms.device_id, 0),
        join(public.encode(), proposal, attestation, name.encode()),
    )
    state = State(
        name=name,
        terms=terms.encode(),
        routes=(invitation.route,),
        credential_check="",
        fingerprint=signer.fingerprint,
        identity=b"",
        signature_keys=signer.keys,
        prekeys=(OwnPrekey(0, kem_keys),),
        prekey_number=0,
        recovery=Recovery(invitation.sealed_pass),
        pending=exchanges.pending(ENROL, request, proposed),
        trust=trust,
    )
    return state, card


def _explain(reason: Reason) -> Exception:
    if reason is Reason.UNRECOGNISED:
        return Refused(
            reason,
            "the key server does not know this invite, which expired long ago or was lost in a "
            "restore; ask for a new one",
        )
    return refusals.explain(reason, SERVER)


def _abandon(home: Home) -> None:
    """Forget keys that no server holds or ever will, so that the home can take another invite."""
    with home.files() as locked:
        locked.remove(DEVICE, CREDENTIAL, *filter(locked.has, [CARD]))
