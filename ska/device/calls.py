"""Calls to the key server.

A call is saved before it is sent, and settled before the next is made. Settling steps the
chain and applies the reply's effects in one change, in whichever process gets there.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ska.common.documents import Damaged
from ska.device import courier, exchanges, refusals
from ska.device.effects import Effects
from ska.device.home.contact import Moment
from ska.device.home.folder import Home, state_change
from ska.device.home.state import Agenda, Pending, State
from ska.device.transport import Transport
from ska.errors import Refused, SkaError, StorageError
from ska.protocol import calls, links, messages, operations, rejoin
from ska.protocol.chain import Chain
from ska.protocol.crypto.secret import Secret
from ska.protocol.names import SERVER
from ska.protocol.observer import Observer
from ska.protocol.operations import NAMES, Call, Rekey
from ska.protocol.reasons import Reason
from ska.protocol.scheme import Terms

RENEWING_REKEY = "rekey by hand"
"""The name under which a rekey is saved if it also drops the outgoing links."""


class Caller:
    """Makes the calls of one home. Use it only inside `turn`, but for `watch`."""

    def __init__(self, home: Home, observer: Observer, transport: Transport | None) -> None:
        self.home = home
        self.observer = observer
        self.state = self._load()
        self.terms = Terms.decode(self.state.terms)
        with home.files() as files:
            files.check_credential(self.state.credential_check)
        self._courier = courier.Courier(home, transport)
        self._deadline = 0.0

    def close(self) -> None:
        self._courier.close()

    def watch(self, state: State) -> bool:
        return self._courier.watch(state)

    @property
    def chain(self) -> Chain:
        assert self.state.chain  # noqa: S101
        return self.state.chain

    def now(self) -> Moment:
        return self.state.contact.now(self.home.clock)

    def time_left(self) -> float:
        return self._deadline - self.home.clock.monotonic()

    @contextmanager
    def turn(
        self, patience: float, *, wait: bool = True, detour: courier.Detour | None = None
    ) -> Iterator[None]:
        """Hold the home's chain."""
        # The wait for the lock counts, or a queue behind a hung server would wait in turns.
        deadline = self.home.clock.monotonic() + patience
        with self.home.calling(patience if wait else 0):
            before, self._deadline, self.state = self.state, deadline, self._load()
            # A replacement may have enrolled in this home.
            if self.state.terms != before.terms:
                self.terms = Terms.decode(self.state.terms)
            self._courier.detour = detour
            yield

    def save(self, state: State) -> None:
        with self.home.files() as files:
            files.save(state_change(state))
        self.state = state

    def note_failure(self, error: SkaError) -> None:
        now = self.now()
        contact = self.state.contact._replace(seen=now, failed=now, failure=str(error))
        self.save(self.state._replace(contact=contact))

    def catch_up(self) -> None:
        """Settle what an earlier process left. Its outcome was for that process."""
        if self.state.application:
            self._ask_after_application(self.state.application)
        if self.state.pending:
            self._settle(self.state.pending)

    def call(
        self, call: Call, peer: str = SERVER, context: bytes = b"", secrets: tuple[Secret, ...] = ()
    ) -> bytes:
        """Call `catch_up` first, and only then read from the home what the call needs."""
        return self.make(Pending(operations.name(call), self.request(call), peer, context, secrets))

    def request(self, call: Call) -> bytes:
        assert not self.state.pending  # noqa: S101
        return calls.create_request(self.chain, self.terms.device_id, call, os.urandom)

    def make(self, pending: Pending) -> bytes:
        self.save(self.state._replace(pending=pending))
        outcome = self._settle(pending)
        if isinstance(outcome, SkaError):
            raise outcome
        return outcome

    def send(self, message: bytes) -> bytes:
        """Return the answer inside the envelope. `state` takes note of it, but is not saved."""
        receipt, self.state = self._courier.send(
            self.state, self.chain.mac_key, message, self.time_left()
        )
        return courier.answer(receipt)

    def _load(self) -> State:
        with self.home.files() as files:
            return files.state()

    def _settle(self, pending: Pending) -> bytes | SkaError:
        """Return the call's outcome. If this raises instead, the call is still pending."""
        chain = self.chain
        try:
            reply = calls.consume_reply(chain, pending.request, self.send(pending.request))
        except Refused as refusal:
            if refusal.reason is Reason.STALE and self.state.application and self.state.prekeys:
                # The later chain may be this home's own, confirmed since it last asked.
                self._ask_after_application(self.state.application)
                if not self.state.pending:
                    return refusals.KeysChanged("this device has just rejoined; try again")
            raise self._shut_out(refusal.reason) from None
        now, agreement = self.now(), None
        state = self.state._replace(
            chain=chain.step(),
            link_lifetime=max(min(reply.link_lifetime, links.MAX_LIFETIME), 1),
            pending=None,
            application=None,
            contact=self.state.contact._replace(standing=None, failure=""),
        )
        if pending.operation in (NAMES[Rekey], RENEWING_REKEY) and not reply.reason:
            accept = exchanges.expect_grant(state, pending, chain.counter + 1, self.observer)
            agreement = accept(reply.result)
            state = exchanges.granted(state, pending, agreement, now)
        outcome: bytes | SkaError = reply.result
        with self.home.files() as files:
            effects = Effects(files, state, chain, pending, now)
            try:
                if reply.reason:
                    effects.refused(reply.reason)
                    raise Refused(reply.reason)
                if agreement:
                    # A rekey that 0.1 saved has no prekey, and was by hand.
                    if pending.operation == RENEWING_REKEY or not pending.prekey:
                        effects.drop_outgoing()
                    effects.keep_server_link(agreement.link)
                effects.apply(reply.result)
            except Refused as refusal:
                outcome = refusals.explain(refusal.reason, pending.peer)
            except SkaError as error:
                # A peer's damaged file costs this call, which must not stay to block the next.
                if isinstance(error, StorageError) and not isinstance(error, Damaged):
                    raise
                outcome = error
            files.save(state_change(effects.state) | effects.changes)
        self.state = effects.state
        return outcome

    def _shut_out(self, reason: Reason) -> SkaError:
        """The refusal came in a fresh envelope, so it is no replay, and may erase."""
        state = self.state
        state = state._replace(contact=state.contact._replace(standing=reason))
        if final := reason in refusals.FINAL:
            # The prekeys go too, as the memory of installed offers goes with the links.
            state = state._replace(prekeys=(), agenda=Agenda())
        with self.home.files() as files:
            files.save(state_change(state))
            if final:
                files.erase_links(*files.linked())
        self.state = state
        return refusals.of_device(state)

    def _ask_after_application(self, application: Pending) -> None:
        key = rejoin.mac_key(self.state.recovery.secret)
        try:
            grant = messages.consume_answer(
                key, application.request, self.send(application.request)
            )
        except Refused as refusal:
            if refusal.reason is Reason.WAITING:
                return
            self.save(self.state._replace(application=None))
            if refusal.reason is Reason.REVOKED:
                raise self._shut_out(refusal.reason) from None
            raise refusals.explain(refusal.reason, SERVER) from None
        agreement = exchanges.expect_grant(self.state, application, 0, self.observer)(grant)
        state = exchanges.granted(self.state, application, agreement, self.now())
        with self.home.files() as files:
            # The server has kept no link to itself, and a crash may have spared a stale home's.
            with suppress(StorageError):
                files.erase_links(SERVER)
            if not self.state.prekeys:
                files.erase_links(*files.linked())
            state = state._replace(contact=state.contact._replace(synced=Moment(), failure=""))
            files.save(state_change(state))
        self.state = state
