"""What each call does, inside the transaction that also steps the caller's chain.

An operation that refuses has changed nothing, the audit log aside.
"""

import os

from ska.errors import Malformed, Refused
from ska.protocol import calls, links
from ska.protocol.calls import Call, Chain
from ska.protocol.encoding import join, read_number, split
from ska.protocol.links import Party, Span
from ska.protocol.names import read_name
from ska.protocol.secret import KEY_BYTES, Secret
from ska.protocol.tree import Link
from ska.server import schema, wrap_keys
from ska.server.config import Config
from ska.server.store import THE_SERVER, DeviceRecord, Records


class Operations:
    def __init__(self, records: Records, config: Config, caller: DeviceRecord, now: int) -> None:
        self._records = records
        self._config = config
        self._caller = caller
        self._now = now

    def perform(self, call: Call, chain: Chain) -> bytes:
        match call.operation:
            case calls.LOOKUP:
                return self._records.identity(self._peer(read_name(call.arguments)).id)
            case calls.OFFER:
                return self._offer(call.arguments)
            case calls.FETCH:
                return self._fetch(*split(call.arguments, 4))
            case calls.RENEW:
                span = Span.starting(self._now, self._config.link_lifetime, os.urandom)
                self.keep_server_link(links.server_link(chain.key, span))
                return span.encode()
            case calls.WRAP_KEYS:
                keys = wrap_keys.current(self._records.cursor, self._caller.terms.scheme)
                return join(*(key.public for key in keys))
        raise Malformed

    def keep_server_link(self, link: Link) -> None:
        self._keep(THE_SERVER, link.id, link.expires, link.nodes)

    def _offer(self, signed: bytes) -> bytes:
        # The collector checks the signatures: here the call itself proves who offers.
        offer, caller = links.unverified_offer(signed), self._caller
        if offer[:2] != (caller.terms.deployment, Party(caller.terms.name, caller.fingerprint)):
            raise Malformed
        peer = self._peer(offer.collector.name)
        if peer.fingerprint != offer.collector.fingerprint:
            raise Refused("identity")
        offer.span.check(self._now, self._config.link_lifetime)
        part = os.urandom(KEY_BYTES)
        self._keep(peer.id, offer.span.id, offer.span.expires, Secret(signed), Secret(part))
        return part

    def _fetch(self, name: bytes, link_id: bytes, pinned: bytes, their_time: bytes) -> bytes:
        peer = self._peer(read_name(name))
        if pinned and pinned != peer.fingerprint:
            raise Refused("identity")
        key = peer.id, self._caller.id, links.read_link_id(link_id)
        stored = self._records.link(key)
        if stored is None or stored.expires <= self._now:
            raise Refused("unknown link")
        signed, part = (secret.reveal() for secret in stored.secrets)
        span = links.unverified_offer(signed).span
        span.check(read_number(their_time), self._config.link_lifetime)
        self._records.drop_link(key)
        return join(self._records.identity(peer.id), signed, part)

    def _peer(self, name: str) -> DeviceRecord:
        peer, caller = self._records.named(name), self._caller
        # One answer for all of these, so that a device learns nothing of other groups.
        if not peer or peer.status != schema.ACTIVE or peer.id == caller.id:
            raise Refused("unknown peer")
        if not peer.groups & caller.groups or not self._config.allows(peer.terms.scheme):
            self._records.audit_repeatable(self._now, "link denied", caller.terms.name, name)
            raise Refused("unknown peer")
        if peer.terms.scheme.strength != caller.terms.scheme.strength:
            raise Refused("strength")
        return peer

    def _keep(self, collector: bytes, link_id: int, expires: int, *secrets: Secret) -> None:
        if self._records.count_links(self._caller.id) >= self._config.max_links:
            raise Refused("limit")
        if not self._records.add_link((self._caller.id, collector, link_id), expires, *secrets):
            raise Refused("duplicate")
