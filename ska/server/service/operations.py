"""What each call does, inside the transaction that also steps the caller's chain.

An operation that refuses has changed nothing, the audit log aside.
"""

import logging
import os
from contextlib import suppress
from typing import assert_never

from ska.common.logs import log
from ska.errors import Malformed, Refused
from ska.protocol import labels, links
from ska.protocol.chain import Chain
from ska.protocol.claims import Claims
from ska.protocol.crypto.secret import Secret
from ska.protocol.crypto.symmetric import derive
from ska.protocol.encoding import join
from ska.protocol.links import Party, Span
from ska.protocol.operations import (
    AskCards,
    AskPapers,
    Cards,
    Deposit,
    Fetch,
    Fetched,
    Found,
    Issued,
    Lookup,
    Renew,
    WrapKeys,
)
from ska.protocol.reasons import Reason
from ska.protocol.structures import pack
from ska.protocol.sync import Sync
from ska.server.directory import Directory
from ska.server.service import claiming, granting, peers
from ska.server.service.reconciling import Reconciler
from ska.server.store.records import Records
from ska.server.store.rows import HELD, SUSPENDED, DeviceRow, LinkRow, MetaRow
from ska.server.store.tables import DamagedRecord

Quick = Lookup | Deposit | Fetch | Renew | WrapKeys | AskPapers | Sync | AskCards | Claims
# A pair has a link and its successor, and those that a rekey by hand has dropped.
_OFFERS_PER_PEER = 4
_MAX_CARDS = 100


class Operations:
    def __init__(
        self, records: Records, directory: Directory, meta: MetaRow, caller: DeviceRow, now: int
    ) -> None:
        self.caller = caller
        """As it must be saved."""
        self._records, self._directory, self._meta, self._now = records, directory, meta, now
        self._config = directory.config
        self._terms = caller.read_terms()

    def perform(self, call: Quick, chain: Chain) -> bytes:
        if self._meta.halted and not isinstance(call, Sync | AskCards):
            raise Refused(Reason.HALTED)
        try:
            match call:
                case Sync():
                    work = Reconciler(
                        self._records, self._directory, self._meta, self.caller, self._now
                    )
                    result, self.caller = pack(work.sync(call)), work.caller
                    return result
                case AskCards():
                    return pack(self._cards(call))
                case Claims():
                    return pack(
                        claiming.answer(self._records, self._config, self.caller, call, self._now)
                    )
                case Lookup():
                    return pack(self._lookup(call))
                case Deposit():
                    return self._offer(call, chain)
                case Fetch():
                    return pack(self._fetch(call))
                case Renew():
                    span = Span.starting(self._now, self._config.link_lifetime, os.urandom)
                    link = links.server_link(chain.key, span)
                    granting.keep_server_link(self._records, self._config, self.caller, link)
                    return span.encode()
                case WrapKeys():
                    keys = self._records.wrap_keys.current(self._terms.scheme.wrap_kems)
                    return join(*(key.public for key in keys))
                case AskPapers():
                    identity = self._records.devices.identity(self.caller).identity
                    return pack(
                        Issued(granting.papers(self._directory, self.caller, chain), identity)
                    )
            assert_never(call)
        except DamagedRecord as error:
            # With no reply, the caller could make no other call.
            log(str(error), logging.ERROR)
            self._records.audit.add_repeatable(self._now, "damaged record", "", str(error))
            raise Refused(Reason.DAMAGED) from None

    def _lookup(self, call: Lookup) -> Found:
        (peer, lifetime), cards = self._peer(call.peer, call.pinned), self._records.cards
        keys = self._records.devices.identity(peer)
        prekey = keys.prekey if peer.prekey > call.prekey else b""
        if call.pinned:
            return Found(b"", prekey, lifetime, None, ())
        return Found(
            keys.identity, prekey, lifetime, cards.card(peer, keys), cards.after(call.charter)
        )

    def _cards(self, call: AskCards) -> Cards:
        records, found = self._records, []
        for name in call.names[:_MAX_CARDS]:
            row = self.caller if name == self.caller.name else None
            with suppress(Refused):
                row = row or peers.find(records, self._config, self.caller, name, b"", self._now)[0]
            found.append(row and records.cards.card(row, records.devices.identity(row)))
        return Cards(tuple(found), records.cards.after(call.charter))

    def _offer(self, call: Deposit, chain: Chain) -> bytes:
        # The collector checks the signatures: here the call itself proves who offers.
        offer, caller, stored = (
            links.unverified_offer(call.signed),
            self.caller,
            self._records.links,
        )
        if offer[:2] != (self._terms.deployment, Party(caller.name, caller.fingerprint)):
            raise Malformed
        peer, lifetime = self._peer(*offer.collector)
        if offer.prekey != peer.prekey:
            raise Refused(Reason.PREKEY)
        offer.span.check(self._now, lifetime)
        offer.check_liboqs(peer.read_terms().scheme.kems)
        offers, others = stored.count_offers(caller.id, peer.id, self._now)
        most = self._config.max_links
        if others >= most or offers - (call.replaces is not None) >= _OFFERS_PER_PEER * most:
            raise Refused(Reason.LIMIT)
        # Not random: a store that went back must give a replayed offer the part that it had.
        part = derive(chain.key, labels.PART, call.signed).reveal()
        row = LinkRow(caller.id, peer.id, offer.span.id, offer.span.expires, prekey=offer.prekey)
        if not stored.rows.add(stored.holding(row, Secret(call.signed), Secret(part))):
            raise Refused(Reason.DUPLICATE)
        for old, _, _ in stored.between(caller.id, peer.id):
            if old.id == call.replaces != row.id and not old.fetched:
                stored.rows.remove(old)
        self._records.notices.add([(peer.id, caller.name)])
        return part

    def _fetch(self, call: Fetch) -> Fetched:
        peer, stored = self._peer(call.issuer, call.pinned)[0], self._records.links
        row = stored.rows.get(peer.id, self.caller.id, call.link_id)
        if row is None or row.fetched or row.expires <= self._now:
            raise Refused(Reason.UNKNOWN_LINK)
        signed, part = (secret.reveal() for secret in stored.secrets(row))
        stored.mark(row, HELD)
        self._records.notices.add([(peer.id, self.caller.name)])
        return Fetched(b"", signed, part)

    def _peer(self, name: str, pinned: bytes) -> tuple[DeviceRow, int]:
        try:
            peer, lifetime = peers.find(
                self._records, self._config, self.caller, name, pinned, self._now
            )
        except peers.Denied:
            self._records.audit.add_repeatable(self._now, "link denied", self.caller.name, name)
            raise
        if peer.status == SUSPENDED:
            raise Refused(Reason.PEER_SUSPENDED)
        return peer, lifetime
