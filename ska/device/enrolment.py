"""Turning an invite into a home."""

import os
from collections.abc import Callable
from functools import partial

from ska.common import files
from ska.device import refusals
from ska.device.home import state
from ska.device.home.folder import CREDENTIAL, DEVICE, Home, credential_check, links_change
from ska.device.home.links import NO_LINKS
from ska.device.home.state import Pending, State
from ska.device.transport import Transport
from ska.errors import Refused, StorageError
from ska.protocol import exchange, identity, messages
from ska.protocol import observer as stages
from ska.protocol.crypto.secret import Secret
from ska.protocol.encoding import join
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
            saved = state.find(locked)
        begun = saved or _begin(invitation, observer)
        if begun.chain or not begun.pending:
            raise StorageError(
                f"{home.path} already holds the device {begun.terms.name}; "
                "choose another --home, as keys are never overwritten"
            )
        if begun.terms != invitation.terms:
            raise StorageError(
                f"{home.path} holds an unfinished enrolment of {begun.terms.name} on another "
                "invite; finish it with that invite, or choose another --home"
            )
        accept = expect_grant(begun, begun.pending, 0, observer)
        with home.files() as locked:
            locked.replace({CREDENTIAL: invitation.credential.reveal()})
            locked.write(begun.change())
        try:
            grant = _send(invitation, begun.pending.request, home, patience, transport)
        except refusals.NeverSent:
            if not saved:
                _abandon(home)
            raise
        except Refused as refusal:
            if refusal.reason in _FINAL:
                _abandon(home)
            raise refusals.explain(refusal.reason, SERVER) from None
        agreement = accept(grant)
        link = agreement.link
        done = begun._replace(
            chain=agreement.chain,
            keyed_at=home.clock.now(),
            link_lifetime=link.expires - link.created,
            pending=None,
        )
        with home.files() as locked:
            # No journal: without the second file a rerun writes both, and a lost link is renewed.
            locked.write(
                links_change(SERVER, NO_LINKS.issuing_on(link, home.clock.now())) | done.change()
            )


def pending_exchange(operation: str, request: bytes, proposed: exchange.Proposed) -> Pending:
    secrets = (proposed.combined.secret, *proposed.ephemeral)
    return Pending(operation, request, SERVER, proposed.combined.digest, secrets)


def expect_grant(
    current: State, pending: Pending, counter: int, observer: Observer
) -> Callable[[bytes], exchange.Agreement]:
    """Return step E4. A heavy Argon2id starts at once, and runs while the request travels."""
    terms = current.terms
    combined = exchange.Combined(pending.secrets[0], pending.context)
    proposed = exchange.Proposed(combined, pending.secrets[1:])
    derived: Callable[[], Secret] = partial(exchange.stretch, combined, terms.cost, observer)
    if terms.cost.is_heavy:
        from concurrent.futures import ThreadPoolExecutor

        pool = ThreadPoolExecutor(1)
        derived = pool.submit(derived).result
        pool.shutdown(wait=False)
    return lambda grant: exchange.consume_grant(
        terms.scheme, proposed, derived(), grant, counter, observer
    )


def _begin(invitation: Invite, observer: Observer) -> State:
    terms = invitation.terms
    with observer.stage(stages.KEY_GENERATION):
        private, public = identity.generate(terms.scheme, os.urandom, observer)
    proposed, proposal = exchange.propose(
        terms, invitation.wrap_keys, private.fingerprint, invitation.secret, os.urandom, observer
    )
    request = messages.create(
        messages.invite_mac_key(invitation.secret),
        Header(Kind.ENROL, terms.device_id, 0),
        join(public.encode(), proposal),
    )
    pending = pending_exchange(state.ENROL, request, proposed)
    check = credential_check(invitation.credential.reveal())
    return State(
        terms, invitation.urls, invitation.ca.decode(), check, private, None, 0, 0, pending
    )


def _send(
    invitation: Invite, request: bytes, home: Home, patience: float, transport: Transport | None
) -> bytes:
    from ska.device.transport.https import Https  # Slow to import, so after Argon2id has started.

    transport = transport or Https(invitation.urls, invitation.ca.decode(), home.credential)
    try:
        answer = transport.exchange(request, patience)
    finally:
        transport.close()
    return messages.consume_answer(messages.invite_mac_key(invitation.secret), request, answer)


def _abandon(home: Home) -> None:
    """Forget keys that no server holds or ever will, so that the home can take another invite."""
    with home.files() as locked:
        locked.remove(DEVICE, CREDENTIAL)
