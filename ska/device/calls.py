"""Calls to the key server.

A call is saved before it is sent, and settled before the next is made. Settling steps the
chain and applies the reply's effects in one change, in whichever process gets there.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ska.common.documents import Damaged, Json
from ska.device import enrolment, refusals
from ska.device.home import state
from ska.device.home.folder import Files, Home, links_change, pin_change
from ska.device.home.state import Pending
from ska.device.transport import Transport
from ska.device.transport.https import Https
from ska.errors import Refused, SkaError, StorageError
from ska.protocol import calls, exchange, identity, links, operations
from ska.protocol.calls import Reply
from ska.protocol.crypto.secret import Secret
from ska.protocol.encoding import join, split
from ska.protocol.identity import Identity
from ska.protocol.invite import read_wrap_keys
from ska.protocol.links import Span
from ska.protocol.names import SERVER
from ska.protocol.observer import Observer
from ska.protocol.operations import NAMES, Call, Deposit, Fetch, Lookup, Rekey, Renew, WrapKeys
from ska.protocol.reasons import Reason

Changes = dict[str, Json]


class Caller:
    """Makes the calls of one home. Use it only inside `turn`."""

    def __init__(self, home: Home, observer: Observer, transport: Transport | None) -> None:
        self._home = home
        self._clock = home.clock
        self._observer = observer
        self._state, self._chain = state.load(home)
        with home.files() as files:
            files.check_credential(self._state.credential_check)
        self._transport = transport or Https(self._state.urls, self._state.ca, home.credential)
        self._deadline = 0.0

    def close(self) -> None:
        self._transport.close()

    @contextmanager
    def turn(self, patience: float, *, wait: bool = True) -> Iterator[None]:
        """Hold the home's chain, with any call that an earlier process left settled."""
        # The wait for the lock counts, or a queue behind a hung server would wait in turns.
        deadline = self._clock.monotonic() + patience
        with self._home.calling(patience if wait else 0):
            self._deadline = deadline
            self._state, self._chain = state.load(self._home)
            if pending := self._state.pending:
                # Its outcome was for the process that made it.
                self._settle(pending)
            yield

    def lookup(self, peer: str) -> bytes:
        return self._call(Lookup(peer), peer)

    def open_link(self, peer: str) -> None:
        if peer == SERVER:
            self._call(Renew(), peer)
            return
        with self._home.files() as files:
            pinned = files.pin(peer)
        theirs = pinned or self.lookup(peer)
        try:
            self._offer(peer, theirs)
        except Refused as refusal:
            if refusal.reason is not Reason.LIFETIME:
                raise
            # That reply brought the server's new lifetime.
            self._offer(peer, theirs)

    def fetch(self, peer: str, link_id: int) -> None:
        with self._home.files() as files:
            pinned = files.pin(peer)
        fingerprint = identity.fingerprint(pinned) if pinned else b""
        call = Fetch(peer, link_id, fingerprint, int(self._clock.now()))
        self._call(call, peer, link_id.to_bytes(links.LINK_ID_BYTES))

    def rekey(self) -> None:
        try:
            self._rekey()
        except refusals.KeysChanged:
            self._rekey()

    def _rekey(self) -> None:
        terms = self._state.terms
        wrap_keys = read_wrap_keys(terms, self._call(WrapKeys(), SERVER))
        proposed, proposal = exchange.propose(
            terms._replace(wrap_key_ids=tuple(key.id for key in wrap_keys)),
            wrap_keys,
            self._state.identity.fingerprint,
            self._chain.rekey_authority,
            os.urandom,
            self._observer,
        )
        request = self._request(Rekey(proposal))
        self._make(enrolment.pending_exchange(NAMES[Rekey], request, proposed))

    def _offer(self, peer: str, theirs: bytes) -> None:
        own = self._state
        span = Span.starting(self._clock.now(), own.link_lifetime, os.urandom)
        with _explained(peer):
            secrets, signed = links.create_offer(
                own.terms, own.identity, peer, Identity.decode(theirs), span
            )
        self._call(Deposit(signed), peer, join(signed, theirs), secrets)

    def _request(self, call: Call) -> bytes:
        return calls.create_request(self._chain, self._state.terms.device_id, call, os.urandom)

    def _call(
        self, call: Call, peer: str, context: bytes = b"", secrets: tuple[Secret, ...] = ()
    ) -> bytes:
        return self._make(
            Pending(operations.name(call), self._request(call), peer, context, secrets)
        )

    def _make(self, pending: Pending) -> bytes:
        with self._home.files() as files:
            files.save(self._state._replace(pending=pending).change())
        outcome = self._settle(pending)
        if isinstance(outcome, SkaError):
            raise outcome
        return outcome

    def _settle(self, pending: Pending) -> bytes | SkaError:
        """Return the call's outcome. If this raises instead, the call is still pending."""
        answer = self._transport.exchange(pending.request, self._deadline - self._clock.monotonic())
        with _explained(pending.peer):
            reply = calls.consume_reply(self._chain, pending.request, answer)
        chain, keyed_at = self._chain.step(), self._state.keyed_at
        agreement = None
        if pending.operation == NAMES[Rekey] and not reply.reason:
            accept = enrolment.expect_grant(self._state, pending, chain.counter, self._observer)
            agreement = accept(reply.result)
            chain, keyed_at = agreement.chain, self._clock.now()
        settled = self._state._replace(
            chain=chain,
            keyed_at=keyed_at,
            link_lifetime=min(reply.link_lifetime, links.MAX_LIFETIME),
            pending=None,
        )
        outcome: bytes | SkaError = reply.result
        with self._home.files() as files:
            changes: Changes = {}
            try:
                with _explained(pending.peer):
                    changes = self._effects(files, pending, reply, agreement)
            except SkaError as error:
                # A peer's damaged file costs this call, which must not stay to block the next.
                if isinstance(error, StorageError) and not isinstance(error, Damaged):
                    raise
                outcome = error
            files.save(settled.change() | changes)
        self._state, self._chain = settled, chain
        return outcome

    def _effects(
        self, files: Files, pending: Pending, reply: Reply, agreement: exchange.Agreement | None
    ) -> Changes:
        peer = pending.peer
        if reply.reason:
            raise Refused(reply.reason)
        if agreement:
            return _without_outgoing(files, self._clock.now()) | links_change(
                peer, files.links(peer).issuing_on(agreement.link, self._clock.now())
            )
        if pending.operation == NAMES[Renew]:
            link = links.server_link(self._chain.key, Span.decode(reply.result))
            return links_change(peer, files.links(peer).issuing_on(link, self._clock.now()))
        if pending.operation == NAMES[Deposit]:
            signed, theirs = split(pending.context, 2)
            offer = links.unverified_offer(signed)
            link = links.peer_link(offer, pending.secrets, Secret(reply.result))
            pin = {} if files.pin(peer) else pin_change(peer, theirs)
            return pin | links_change(peer, files.links(peer).issuing_on(link, link.created))
        if pending.operation == NAMES[Fetch]:
            return self._install(files, peer, links.read_link_id(pending.context), reply)
        return {}

    def _install(self, files: Files, peer: str, link_id: int, reply: Reply) -> Changes:
        theirs, signed, part = split(reply.result, 3)
        pinned, now = files.pin(peer), self._clock.now()
        if pinned and pinned != theirs:
            raise Refused(Reason.IDENTITY)
        link = links.consume_offer(
            self._state.terms,
            self._state.identity,
            peer,
            Identity.decode(theirs),
            link_id,
            signed,
            Secret(part),
            now,
            reply.link_lifetime,
        )
        held = files.links(peer).without_expired(now)
        if link.id in held.incoming or link.expires <= held.horizon:
            raise Refused(Reason.UNKNOWN_LINK)
        pin = {} if pinned else pin_change(peer, theirs)
        return pin | links_change(peer, held._replace(incoming=held.incoming | {link.id: link}))


def _without_outgoing(files: Files, now: float) -> Changes:
    changes: Changes = {}
    for peer in files.linked():
        with suppress(Damaged):
            held = files.links(peer)
            kept = held.without_expired(now)._replace(outgoing=None)
            if kept != held:
                changes |= links_change(peer, kept)
    return changes


@contextmanager
def _explained(peer: str) -> Iterator[None]:
    try:
        yield
    except Refused as refusal:
        raise refusals.explain(refusal.reason, peer) from None
