"""Calls to the key server.

A call is saved before it is sent, and settled before the next is made. Settling steps the
chain and applies the reply's effects in one change, in whichever process gets there.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ska.device import enrolment, refusals, state
from ska.device.home import Files, Home, Json, links_change, pin_change
from ska.device.state import Pending
from ska.device.transport import Transport
from ska.errors import Refused, SkaError, StorageError
from ska.protocol import calls, exchange, identity, links
from ska.protocol.calls import Call, Reply
from ska.protocol.encoding import join, number, split
from ska.protocol.identity import Identity
from ska.protocol.invite import read_wrap_keys
from ska.protocol.links import Span
from ska.protocol.names import SERVER
from ska.protocol.observer import Observer
from ska.protocol.secret import Secret

Changes = dict[str, Json]


class Caller:
    """Makes the calls of one home. Use it only inside `turn`."""

    def __init__(self, home: Home, observer: Observer) -> None:
        self._home = home
        self._observer = observer
        self._state, self._chain = state.load(home)
        self._transport = Transport(self._state.urls, self._state.ca, home.credential)
        self._deadline = 0.0

    def close(self) -> None:
        self._transport.close()

    @contextmanager
    def turn(self, patience: float, *, wait: bool = True) -> Iterator[None]:
        """Hold the home's chain, with any call that an earlier process left settled."""
        # The wait for the lock counts, or a queue behind a hung server would wait in turns.
        deadline = time.monotonic() + patience
        with self._home.calling(wait=wait):
            self._deadline = deadline
            self._state, self._chain = state.load(self._home)
            if pending := self._state.pending:
                # Its outcome was for the process that made it.
                self._settle(pending)
            yield

    def lookup(self, peer: str) -> bytes:
        return self._call(Call(calls.LOOKUP, peer.encode()), peer)

    def open_link(self, peer: str) -> None:
        if peer == SERVER:
            self._call(Call(calls.RENEW, b""), peer)
            return
        with self._home.files() as files:
            pinned = files.pin(peer)
        theirs = pinned or self.lookup(peer)
        try:
            self._offer(peer, theirs)
        except Refused as refusal:
            if refusal.reason != "lifetime":
                raise
            # That reply brought the server's new lifetime.
            self._offer(peer, theirs)

    def fetch(self, peer: str, link_id: int) -> None:
        with self._home.files() as files:
            pinned = files.pin(peer)
        # With our pin and our clock, the server keeps an offer that we would have to refuse.
        fingerprint = identity.fingerprint(pinned) if pinned else b""
        name = link_id.to_bytes(links.LINK_ID_BYTES)
        arguments = join(peer.encode(), name, fingerprint, number(int(time.time())))
        self._call(Call(calls.FETCH, arguments), peer, name)

    def rekey(self) -> None:
        try:
            self._rekey()
        except refusals.KeysChanged:
            self._rekey()

    def _rekey(self) -> None:
        terms = self._state.terms
        wrap_keys = read_wrap_keys(terms, self._call(Call(calls.WRAP_KEYS, b""), SERVER))
        proposed, proposal = exchange.propose(
            terms._replace(wrap_key_ids=tuple(key.id for key in wrap_keys)),
            wrap_keys,
            self._state.identity.fingerprint,
            self._chain.rekey_authority,
            os.urandom,
            self._observer,
        )
        request = self._request(Call(calls.REKEY, proposal))
        self._make(enrolment.pending_exchange(calls.REKEY, request, proposed))

    def _offer(self, peer: str, theirs: bytes) -> None:
        own = self._state
        span = Span.starting(time.time(), own.link_lifetime, os.urandom)
        with _explained(peer):
            secrets, signed = links.create_offer(
                own.terms, own.identity, peer, Identity.decode(theirs), span
            )
        self._call(Call(calls.OFFER, signed), peer, join(signed, theirs), secrets)

    def _request(self, call: Call) -> bytes:
        return calls.create_request(self._chain, self._state.terms.device_id, call, os.urandom)

    def _call(
        self, call: Call, peer: str, context: bytes = b"", secrets: tuple[Secret, ...] = ()
    ) -> bytes:
        return self._make(Pending(call.operation, self._request(call), peer, context, secrets))

    def _make(self, pending: Pending) -> bytes:
        with self._home.files() as files:
            files.save(self._state._replace(pending=pending).change())
        outcome = self._settle(pending)
        if isinstance(outcome, SkaError):
            raise outcome
        return outcome

    def _settle(self, pending: Pending) -> bytes | SkaError:
        """Return the call's outcome. If this raises instead, the call is still pending."""
        answer = self._transport.exchange(pending.request, self._deadline - time.monotonic())
        with _explained(pending.peer):
            reply = calls.consume_reply(self._chain, pending.request, answer)
        chain, keyed_at = self._chain.step(), self._state.keyed_at
        agreement = None
        if pending.operation == calls.REKEY and reply.status == calls.OK:
            accept = enrolment.expect_grant(self._state, pending, chain.counter, self._observer)
            agreement = accept(reply.result)
            chain, keyed_at = agreement.chain, time.time()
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
            except StorageError:
                raise
            except SkaError as error:
                outcome = error
            files.save(settled.change() | changes)
        self._state, self._chain = settled, chain
        return outcome

    def _effects(
        self, files: Files, pending: Pending, reply: Reply, agreement: exchange.Agreement | None
    ) -> Changes:
        peer = pending.peer
        if reply.status != calls.OK:
            raise Refused(reply.status)
        if agreement:
            return _without_outgoing(files) | links_change(
                peer, files.links(peer).issuing_on(agreement.link, time.time())
            )
        if pending.operation == calls.RENEW:
            link = links.server_link(self._chain.key, Span.decode(reply.result))
            return links_change(peer, files.links(peer).issuing_on(link, time.time()))
        if pending.operation == calls.OFFER:
            signed, theirs = split(pending.context, 2)
            offer = links.unverified_offer(signed)
            link = links.peer_link(offer, pending.secrets, Secret(reply.result))
            pin = {} if files.pin(peer) else pin_change(peer, theirs)
            return pin | links_change(peer, files.links(peer).issuing_on(link, link.created))
        if pending.operation == calls.FETCH:
            return self._install(files, peer, links.read_link_id(pending.context), reply)
        return {}

    def _install(self, files: Files, peer: str, link_id: int, reply: Reply) -> Changes:
        theirs, signed, part = split(reply.result, 3)
        pinned, now = files.pin(peer), time.time()
        if pinned and pinned != theirs:
            raise Refused("identity")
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
            raise Refused("unknown link")
        pin = {} if pinned else pin_change(peer, theirs)
        return pin | links_change(peer, held._replace(incoming=held.incoming | {link.id: link}))


def _without_outgoing(files: Files) -> Changes:
    changes: Changes = {}
    now = time.time()
    for peer in files.linked():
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
