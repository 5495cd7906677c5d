"""What each call does, inside the transaction that also steps the caller's chain.

An operation that refuses has changed nothing, the audit log aside.
"""

import logging
import os
from typing import assert_never

from ska.common.logs import log
from ska.errors import Malformed, Refused
from ska.protocol import links
from ska.protocol.calls import Chain
from ska.protocol.crypto.secret import KEY_BYTES, Secret
from ska.protocol.encoding import join
from ska.protocol.links import Party, Span
from ska.protocol.operations import Deposit, Fetch, Lookup, Renew, WrapKeys
from ska.protocol.reasons import Reason
from ska.protocol.tree import Link
from ska.server.config import Config
from ska.server.store.records import Records
from ska.server.store.rows import ACTIVE, THE_SERVER, DeviceRow, LinkRow
from ska.server.store.tables import DamagedRecord

# What the caller hears if another's record is damaged. With no reply, it could make no other call.
_IF_DAMAGED = {Fetch: Reason.UNKNOWN_LINK, WrapKeys: Reason.VAULT, Renew: Reason.VAULT}


class Operations:
    def __init__(self, records: Records, config: Config, caller: DeviceRow, now: int) -> None:
        self._records = records
        self._config = config
        self._caller = caller
        self._terms = caller.read_terms()
        self._now = now

    def perform(self, call: Lookup | Deposit | Fetch | Renew | WrapKeys, chain: Chain) -> bytes:
        try:
            match call:
                case Lookup():
                    return self._records.devices.identity(self._peer(call.peer))
                case Deposit():
                    return self._offer(call.signed)
                case Fetch():
                    return self._fetch(call)
                case Renew():
                    span = Span.starting(self._now, self._config.link_lifetime, os.urandom)
                    self.keep_server_link(links.server_link(chain.key, span))
                    return span.encode()
                case WrapKeys():
                    keys = self._records.wrap_keys.current(self._terms.scheme.wrap_kems)
                    return join(*(key.public for key in keys))
            assert_never(call)
        except DamagedRecord as error:
            log(str(error), logging.ERROR)
            self._records.audit.add_repeatable(self._now, "damaged record", "", str(error))
            raise Refused(_IF_DAMAGED.get(type(call), Reason.UNKNOWN_PEER)) from None

    def keep_server_link(self, link: Link) -> None:
        self._keep(THE_SERVER, link.id, link.expires, link.nodes)

    def _offer(self, signed: bytes) -> bytes:
        # The collector checks the signatures: here the call itself proves who offers.
        offer, caller = links.unverified_offer(signed), self._caller
        if offer[:2] != (self._terms.deployment, Party(caller.name, caller.fingerprint)):
            raise Malformed
        peer = self._peer(offer.collector.name)
        if peer.fingerprint != offer.collector.fingerprint:
            raise Refused(Reason.IDENTITY)
        offer.span.check(self._now, self._config.link_lifetime)
        part = os.urandom(KEY_BYTES)
        self._keep(peer.id, offer.span.id, offer.span.expires, Secret(signed), Secret(part))
        return part

    def _fetch(self, call: Fetch) -> bytes:
        peer, stored = self._peer(call.issuer), self._records.links
        if call.pinned and call.pinned != peer.fingerprint:
            raise Refused(Reason.IDENTITY)
        row = stored.rows.get(peer.id, self._caller.id, call.link_id)
        if row is None or row.expires <= self._now:
            raise Refused(Reason.UNKNOWN_LINK)
        signed, part = (secret.reveal() for secret in stored.secrets(row))
        links.unverified_offer(signed).span.check(call.now, self._config.link_lifetime)
        result = join(self._records.devices.identity(peer), signed, part)
        stored.rows.remove(row)
        return result

    def _peer(self, name: str) -> DeviceRow:
        peer, caller = self._records.devices.named(name), self._caller
        # One answer for all of these, so that a device learns nothing of other groups.
        if not peer or peer.status != ACTIVE or peer.id == caller.id:
            raise Refused(Reason.UNKNOWN_PEER)
        scheme = peer.read_terms().scheme
        if not peer.groups & caller.groups or not self._config.allows(scheme):
            self._records.audit.add_repeatable(self._now, "link denied", caller.name, name)
            raise Refused(Reason.UNKNOWN_PEER)
        if scheme.strength != self._terms.scheme.strength:
            raise Refused(Reason.STRENGTH)
        return peer

    def _keep(self, collector: bytes, link_id: int, expires: int, *secrets: Secret) -> None:
        stored = self._records.links
        if stored.count_of(self._caller.id) >= self._config.max_links:
            raise Refused(Reason.LIMIT)
        row = LinkRow(self._caller.id, collector, link_id, expires)
        if not stored.rows.add(stored.holding(row, *secrets)):
            raise Refused(Reason.DUPLICATE)
