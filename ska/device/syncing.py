"""A sync: state what has changed, fetch what waits, rekey if it is time, erase what is over."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial

import ska
from ska.common.documents import Damaged
from ska.device import adopting, linking, refusals, rekeying
from ska.device.calls import Caller
from ska.device.home.contact import Moment
from ska.device.home.folder import Files, links_change, pin_change
from ska.device.home.pins import Pin
from ska.errors import KeyUnavailable, ProtocolError, Refused, SkaError, Unavailable
from ska.protocol.encoding import join, printable
from ska.protocol.names import SERVER
from ska.protocol.reasons import Reason
from ska.protocol.structures import pack
from ska.protocol.sync import Output, Statement, Sync

Outputs = Mapping[str, Sequence[Output]]

_PAGE_BYTES = 32 * 1024
_MAX_STATED = 256
_MAX_OUTPUTS = 16
_MAX_TEXT = 300
_SWEEP_SECONDS = 3600


class Syncer:
    def __init__(self, caller: Caller, outputs: Outputs) -> None:
        self._caller = caller
        self._outputs = dict(outputs)
        self.stated: set[str] = set()
        self.problems: list[SkaError] = []
        """What failed with one peer, or in the rekey, and held up nothing else."""

    def run(self, first: Sequence[str], rekey_every: float, *, may_rejoin: bool) -> None:
        """`first` are peers whose verdicts are needed even if time runs out."""
        caller = self._caller
        try:
            try:
                self._run(first, rekey_every)
            except Refused as refusal:
                state = caller.state
                can = state.recovery.ticket and not state.application
                if not (may_rejoin and can and refusal.reason in refusals.REJOINABLE):
                    raise
                rekeying.apply(caller)
                self._run(first, rekey_every)
        except (Unavailable, ProtocolError, Refused) as error:
            # More to hear is no outage: the next key request goes on with it.
            if not isinstance(error, refusals.OutOfTime):
                caller.note_failure(error)
            self._sweep()
            raise
        self._sweep()

    def _run(self, first: Sequence[str], rekey_every: float) -> None:
        caller = self._caller
        caller.catch_up()
        if not caller.state.recovery.ticket:
            with suppress(refusals.Halted):
                rekeying.get_papers(caller)
        self._reconcile(first)
        if caller.time_left() > 0 and rekeying.is_due(caller.state, caller.now(), rekey_every):
            try:
                rekeying.rekey(caller, renew_links=False)
            except Unavailable as error:
                # An answered call has failed, as for want of the vault. The next sync tries again.
                if caller.state.pending:
                    raise
                self.problems.append(error)
            else:
                self._reconcile(())

    def _reconcile(self, first: Sequence[str]) -> None:
        caller = self._caller
        self._hear([*first, *self._outputs])
        with caller.home.files() as files:
            needs_card = (
                files.card_problem() or caller.state.trust.offered > caller.state.trust.checked
            )
        if needs_card and caller.time_left() > 0:
            self._apart(lambda: adopting.catch_up(caller))
        if replaced := self._replaced():
            for peer in replaced:
                self._apart(partial(linking.follow, caller, peer))
            self._hear(())
        fetched = bool(caller.state.agenda.offers)
        for peer, link_id in caller.state.agenda.offers:
            if caller.time_left() <= 0:
                return
            self.stated.add(peer)
            self._apart(partial(linking.fetch, caller, peer, link_id))
        state = caller.state
        # Tell the server of links that could not be installed, and hear which prekeys may go.
        if fetched and (state.agenda.changed or len(state.prekeys) > 1):
            self._hear(())

    def _apart(self, work: Callable[[], None]) -> None:
        """A failure that the server has answered holds up nothing else."""
        try:
            work()
        except (Damaged, KeyUnavailable, Refused, ProtocolError, Unavailable) as error:
            if self._caller.state.pending:
                raise
            self.problems.append(error)

    def _replaced(self) -> list[str]:
        found = []
        with self._caller.home.files() as files:
            for peer in self.stated:
                with suppress(Damaged):
                    found += [peer] * (files.links(peer).verdict is Reason.PEER_REPLACED)
        return sorted(found)

    def _hear(self, first: Sequence[str]) -> None:
        """Make sync calls until the server has nothing more to tell, or time is up."""
        caller, started = self._caller, self._caller.now()
        queue = list(dict.fromkeys(first))
        while True:
            stated = self._call(queue)
            queue = [peer for peer in queue if peer not in stated]
            agenda = caller.state.agenda
            if not (queue or agenda.changed or agenda.walk):
                break
            if caller.time_left() <= 0:
                raise refusals.OutOfTime
        # Its start, as the server's word is no newer than the request.
        server = caller.now().server - (caller.now().running - started.running)
        contact = caller.state.contact._replace(synced=started._replace(server=server), failure="")
        caller.save(caller.state._replace(contact=contact))

    def _call(self, queue: Sequence[str]) -> set[str]:
        caller, agenda = self._caller, self._caller.state.agenda
        statements: dict[str, Statement | None] = {}
        size, walked_to, walked = 0, agenda.walked_to, b""
        with caller.home.files() as files:
            for peer, walking in self._candidates(files, queue):
                if size > _PAGE_BYTES:
                    break
                if peer not in statements:
                    statement = statements[peer] = self._statement(files, peer)
                    size += len(pack(statement)) if statement else 0
                walked_to = peer if walking else walked_to
            else:
                walked = agenda.walk
        wall_clock = min(max(int(caller.now().wall), 0), 2**62)
        stated, route = tuple(filter(None, statements.values())), caller.state.routes[0].digest
        call = Sync(ska.__version__, wall_clock, stated, walked, route)
        caller.call(call, SERVER, join(" ".join(statements).encode(), walked_to.encode()))
        self.stated.update(statements)
        for peer in statements:
            self._outputs.pop(peer, None)
        return set(statements)

    def _candidates(self, files: Files, queue: Sequence[str]) -> Iterator[tuple[str, bool]]:
        agenda = self._caller.state.agenda
        yield from ((peer, False) for peer in (*queue, *agenda.changed))
        if agenda.walk:
            yield from ((peer, True) for peer in files.linked() if peer > agenda.walked_to)

    def _statement(self, files: Files, peer: str) -> Statement | None:
        try:
            pin, held = files.pin(peer), files.links(peer)
        except Damaged as error:
            self.problems.append(error)
            # With no statement comes no verdict, so links must not outlast a damaged pin.
            with suppress(Damaged):
                if (held := files.links(peer)) != (ended := held.ended()):
                    files.save(links_change(peer, ended))
            return None
        outputs = self._outputs.get(peer)
        return Statement(
            peer,
            pin.fingerprint if pin else b"",
            tuple(each.stated() for each in (held.outgoing, held.successor) if each),
            tuple(each.stated() for each in held.incoming[-_MAX_STATED:]),
            None if outputs is None else tuple(map(_plain, outputs[:_MAX_OUTPUTS])),
        )

    def _sweep(self) -> None:
        """Erase links and prekeys that are over. A link goes only by an earlier sweep's time."""
        caller = self._caller
        state, now = caller.state, caller.now()
        interval = min(_SWEEP_SECONDS, state.link_lifetime / 8)
        if abs(now.running - state.agenda.swept) < interval and state.agenda.swept:
            return
        oldest = now.running + interval - state.link_lifetime
        prekeys = (each for each in state.prekeys if (each.replaced_at or now.running) > oldest)
        caller.save(
            state._replace(
                prekeys=tuple(prekeys),
                contact=state.contact._replace(seen=now),
                agenda=state.agenda._replace(swept=now.running),
            )
        )
        with caller.home.files() as files:
            peers = files.linked()
        for peer in peers:
            # One peer at a time, so that a long list holds up no key.
            with suppress(Damaged), caller.home.files() as files:
                self._sweep_peer(files, peer, now, min(now.running, state.agenda.swept))

    def _sweep_peer(self, files: Files, peer: str, now: Moment, certain: float) -> None:
        state, held = self._caller.state, files.links(peer)
        if held.verdict is Reason.PEER_REVOKED and held.judged_at + state.link_lifetime <= certain:
            if pin := files.pin(peer):
                files.save(pin_change(peer, Pin(b"", revoked=pin.fingerprint)))
            files.erase_links(peer)
        elif (aged := held.aged(now, certain, state.oldest_prekey)) != held:
            files.save(links_change(peer, aged))


def _plain(output: Output) -> Output:
    return Output(*(printable(text)[:_MAX_TEXT] for text in output))
