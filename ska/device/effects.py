"""What each reply changes in a home. The changes are saved together with the chain's step."""

from collections.abc import Callable, Mapping
from contextlib import suppress

from ska.common.documents import Damaged
from ska.device.home.contact import Moment
from ska.device.home.folder import Changes, Files, links_change, pin_change
from ska.device.home.links import GONE, Held, Links
from ska.device.home.pins import Pin
from ska.device.home.state import Pending, Recovery, State, Waiting
from ska.errors import Malformed, Refused
from ska.protocol import links, operations
from ska.protocol.chain import Chain
from ska.protocol.crypto.secret import Secret
from ska.protocol.encoding import split
from ska.protocol.identity import Identity
from ska.protocol.links import Span
from ska.protocol.names import SERVER
from ska.protocol.operations import NAMES, Fetched, Issued
from ska.protocol.reasons import Reason
from ska.protocol.scheme import Terms
from ska.protocol.structures import unpack
from ska.protocol.sync import Sync, Synced
from ska.protocol.tree import Link


class Effects:
    """`chain` is that of the call. `state` and `changes` hold the outcome, even after an error."""

    def __init__(
        self, files: Files, state: State, chain: Chain, saved: Pending, now: Moment
    ) -> None:
        self.state = state
        self.changes: Changes = {}
        self._files, self._chain, self._saved, self._now = files, chain, saved, now
        self._peer = saved.peer

    def apply(self, result: bytes) -> None:
        handlers: Mapping[str, Callable[[bytes], None]] = {
            NAMES[operations.Renew]: self._renewed,
            NAMES[operations.Deposit]: self._offered,
            NAMES[operations.Fetch]: self._fetched,
            NAMES[operations.AskPapers]: self._issued,
            NAMES[Sync]: self._synced,
        }
        if handler := handlers.get(self._saved.operation):
            handler(result)

    def refused(self, reason: Reason) -> None:
        verdicts = Reason.PEER_REVOKED, Reason.PEER_REPLACED, Reason.PEER_SUSPENDED, Reason.DENIED
        if self._saved.operation == NAMES[operations.Fetch]:
            self._forget_offer()
        if reason in verdicts and self._peer != SERVER and self._files.pin(self._peer):
            self._change(self._peer, lambda held: held.judged(reason, self._now))

    def keep_server_link(self, link: Link) -> None:
        new = Held.new(link, 0, self._now, fetched=True)
        self.changes |= links_change(SERVER, Links().issuing_on(new))

    def drop_outgoing(self) -> None:
        for peer in self._files.linked():
            with suppress(Damaged):
                self._change(peer, Links.without_outgoing)

    def _renewed(self, result: bytes) -> None:
        self.keep_server_link(links.server_link(self._chain.key, Span.decode(result)))

    def _offered(self, part: bytes) -> None:
        # A call that 0.1 saved has no prekey.
        signed, *pin = split(self._saved.context)
        offer = links.unverified_offer(signed)
        link = links.peer_link(offer, self._saved.secrets, Secret(part))
        new = Held.new(link, offer.prekey, self._now, fetched=False)
        pinned = self._files.pin(self._peer)
        self._change(self._peer, lambda held: held.issuing_on(new))
        if pinned != Pin(*pin):
            self.changes |= pin_change(self._peer, Pin(*pin))

    def _fetched(self, result: bytes) -> None:
        peer, agenda = self._peer, self._forget_offer().agenda
        # Unless the link is installed, the server must hear that it is lost.
        self.state = self.state._replace(agenda=agenda.stating(peer))
        fetched, pin, held = unpack(Fetched, result), self._files.pin(peer), self._files.links(peer)
        if held.verdict in GONE:
            raise Refused(held.verdict)
        if pin and pin.revoked:
            raise Refused(Reason.PEER_REVOKED)
        # On first contact the call holds the keys that were checked. One from 0.1 has none.
        new_pin = Pin(*split(self._saved.context[links.LINK_ID_BYTES :]) or [fetched.identity])
        if pin and fetched.identity not in (b"", pin.identity):
            raise Refused(Reason.IDENTITY)
        link, prekey = links.consume_offer(
            Terms.decode(self.state.terms),
            self.state.fingerprint,
            {each.number: each.keys for each in self.state.prekeys},
            peer,
            Identity.decode((pin or new_pin).identity),
            links.read_link_id(self._saved.context[: links.LINK_ID_BYTES]),
            fetched.signed,
            Secret(fetched.part),
        )
        if held.bars(link, prekey):
            self.state = self.state._replace(agenda=self.state.agenda._replace(rekey=True))
            raise Refused(Reason.PREKEY)
        if not held.takes(link, prekey):
            raise Refused(Reason.UNKNOWN_LINK)
        self.state = self.state._replace(agenda=agenda)
        new = Held.new(link, prekey, self._now, fetched=True)
        self.changes |= links_change(peer, held.collecting_on(new))
        if not pin:
            self.changes |= pin_change(peer, new_pin)

    def _forget_offer(self) -> State:
        agenda, done = (
            self.state.agenda,
            (self._peer, links.read_link_id(self._saved.context[: links.LINK_ID_BYTES])),
        )
        offers = tuple(each for each in agenda.offers if each != done)
        self.state = self.state._replace(agenda=agenda._replace(offers=offers))
        return self.state

    def _issued(self, result: bytes) -> None:
        issued = unpack(Issued, result)
        if Identity.decode(issued.identity).fingerprint != self.state.fingerprint:
            raise Malformed
        recovery = Recovery(*issued.papers, self._chain.recovery_secret)
        self.state = self.state._replace(recovery=recovery, identity=issued.identity)

    def _synced(self, result: bytes) -> None:
        synced, state, now = unpack(Synced, result), self.state, self._now
        stated, walked_to = (each.decode() for each in split(self._saved.context, 2))
        asked, agenda = set(stated.split()), state.agenda
        offers = [each for each in agenda.offers if each.issuer not in asked]
        for finding in synced.findings:
            if finding.peer in asked:
                offers += [Waiting(finding.peer, each) for each in finding.to_fetch if each < 2**32]
                with suppress(Damaged):
                    held = self._files.links(finding.peer)
                    if held != Links() and (new := held.reconciled(finding, now)) != held:
                        self.changes |= links_change(finding.peer, new)
        agenda = agenda._replace(
            changed=tuple(each for each in agenda.changed if each not in asked),
            walk=synced.walk,
            walked_to=walked_to if synced.walk == agenda.walk else "",
            offers=tuple(offers),
        )
        prekeys = tuple(
            each
            for each in state.prekeys
            if each.replaced_at is None or each.number >= synced.oldest_prekey
        )
        self.state = state._replace(
            agenda=agenda.stating(*synced.changed),
            prekeys=prekeys,
            routes=(synced.route, state.routes[-1]) if synced.route else state.routes,
            trust=state.trust._replace(offered=synced.charter),
        )

    def _change(self, peer: str, change: Callable[[Links], Links]) -> None:
        held = self._files.links(peer)
        if (new := change(held)) != held:
            self.changes |= links_change(peer, new)
