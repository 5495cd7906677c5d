"""Turning an invite into a home."""

import os

from ska.common import files
from ska.device import calls, courier, exchanges, refusals
from ska.device.home.folder import (
    CREDENTIAL,
    DEVICE,
    Home,
    credential_check,
    links_change,
    state_change,
)
from ska.device.home.links import Held, Links
from ska.device.home.state import ENROL, OwnPrekey, Recovery, State
from ska.device.transport import Transport
from ska.errors import Refused, StorageError
from ska.protocol import exchange, identity, messages
from ska.protocol import observer as stages
from ska.protocol.encoding import join, split
from ska.protocol.invite import Invite
from ska.protocol.messages import Header, Kind
from ska.protocol.names import SERVER
from ska.protocol.observer import Observer
from ska.protocol.reasons import Reason

# After one of these, no copy of the request can ever be accepted.
_FINAL = (Reason.SPENT, Reason.EXPIRED, Reason.REVOKED, Reason.MALFORMED, Reason.TERMS)


def enrol(
    invitation: Invite, home: Home, observer: Observer, patience: float, transport: Transport | None
) -> None:
    files.make_directory(home.path, home.state)
    with home.calling(patience):
        with home.files() as locked:
            locked.migrate()
            saved = locked.find_state()
        begun = saved or _begin(invitation, observer)
        if begun.chain or not (pending := begun.pending):
            raise StorageError(
                f"{home.path} already holds the device {begun.name}; "
                "choose another --home, as keys are never overwritten"
            )
        if begun.terms != invitation.terms.encode():
            raise StorageError(
                f"{home.path} holds an unfinished enrolment of {begun.name} on another "
                "invite; finish it with that invite, or choose another --home"
            )
        accept = exchanges.expect_grant(begun, pending, 0, observer)
        with home.files() as locked:
            locked.replace({CREDENTIAL: invitation.credential.reveal()})
            locked.write(state_change(begun))
        key = messages.invite_mac_key(invitation.secret)
        carrier = transport or calls.connect(home, begun)
        try:
            receipt = courier.send(carrier, begun, key, pending.request, patience)
            grant = messages.consume_answer(key, pending.request, courier.answer(receipt))
        except refusals.NeverSent:
            if not saved:
                _abandon(home)
            raise
        except Refused as refusal:
            if refusal.reason in _FINAL or (refusal.reason is Reason.UNRECOGNISED and not saved):
                _abandon(home)
            raise _explain(refusal.reason) from None
        finally:
            carrier.close()
        contact = courier.heard(begun.contact, receipt, home.clock)
        now, agreement = contact.heard, accept(grant)
        done = exchanges.granted(begun, pending, agreement, now)._replace(
            identity=split(messages.unverified_body(pending.request), 2)[0],
            link_lifetime=agreement.link.expires - agreement.link.created,
            # A repeated reply is no fresh sync.
            contact=contact if saved else contact._replace(synced=now),
        )
        first = Links().issuing_on(Held.new(agreement.link, 0, now, fetched=True))
        with home.files() as locked:
            # No journal: without the second file a rerun writes both, and a lost link is renewed.
            locked.write(links_change(SERVER, first) | state_change(done))


def _begin(invitation: Invite, observer: Observer) -> State:
    terms = invitation.terms
    with observer.stage(stages.KEY_GENERATION):
        signer, kem_keys, public = identity.generate(terms.scheme, os.urandom, observer)
    proposed, proposal = exchange.propose(
        terms, invitation.wrap_keys, signer.fingerprint, invitation.secret, os.urandom, observer
    )
    request = messages.create(
        messages.invite_mac_key(invitation.secret),
        Header(Kind.ENROL, terms.device_id, 0),
        join(public.encode(), proposal),
    )
    return State(
        name=terms.name,
        terms=terms.encode(),
        urls=invitation.urls,
        ca=invitation.ca.decode(),
        credential_check=credential_check(invitation.credential.reveal()),
        fingerprint=signer.fingerprint,
        identity=b"",
        signature_keys=signer.keys,
        prekeys=(OwnPrekey(0, kem_keys),),
        prekey_number=0,
        recovery=Recovery(invitation.sealed_pass),
        pending=exchanges.pending(ENROL, request, proposed),
    )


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
        locked.remove(DEVICE, CREDENTIAL)
