"""One request in, one answer out.

The order is always: authenticate, check for replay, then change state. Counter, effects and
reply commit together before the answer leaves, and the loser of a race starts over, which
finds the winner's reply.
"""

import hmac
import os
import time
from contextlib import suppress
from typing import NamedTuple

from ska.errors import AuthenticationFailed, Malformed, Refused
from ska.protocol import calls, identity, messages
from ska.protocol.calls import Call, Chain, Reply
from ska.protocol.encoding import split
from ska.protocol.exchange import Agreement
from ska.protocol.identity import Identity
from ska.protocol.messages import Header, Kind
from ska.protocol.observer import NOBODY, Observer
from ska.protocol.secret import Secret
from ska.server import schema, wrap_keys
from ska.server.api import Server
from ska.server.granting import Granter
from ska.server.operations import Operations
from ska.server.store import NO_KEY, THE_SERVER, DeviceRecord, LostRace
from ska.server.throttle import Throttle
from ska.server.vault import VaultUnavailable

_AUDITED = {"spent": "invite reused", "cloned": "cloned home", "stale": "stale home"}
_REPEAT = "repeat"
# What a device is charged, in calls, for the work that it causes.
_EXCHANGE_WEIGHT = 20
_STEPS_PER_CALL = 100


class Answer(NamedTuple):
    body: bytes
    device: str
    operation: str
    outcome: str


class Service:
    def __init__(self, server: Server, observer: Observer = NOBODY) -> None:
        self._config = server.config
        self._store = server.store
        self._granter = Granter(server, observer)
        self.throttle = Throttle(server.config.max_call_rate)

    def answer(self, request: bytes) -> Answer:
        """Raise `AuthenticationFailed`, `Busy` or `Unavailable` if there is nothing to say."""
        header = messages.unverified_header(request)
        while True:
            with suppress(LostRace):
                return self._attempt(header, request)

    def _attempt(self, header: Header, request: bytes) -> Answer:
        with self._store.reading() as records:
            record = records.device(header.device_id)
        if record is None:
            raise AuthenticationFailed
        mac_key, body = _authenticate(record, header, request)
        self.throttle.admit(record.id, _weight(record, header))
        name, kind = record.terms.name, header.kind.name.lower()
        try:
            if record.status in (schema.REVOKED, schema.SUSPENDED):
                raise Refused(record.status)
            if hmac.compare_digest(record.request_digest, messages.request_digest(request)):
                return Answer(record.reply, name, kind, _REPEAT)
            if not self._config.allows(record.terms.scheme):
                raise Refused("scheme")
            if header.kind is Kind.ENROL:
                return Answer(self._enrol(record, request, body), name, kind, calls.OK)
            if mac_key is record.keys.old_mac_key:
                raise Refused("cloned" if header.counter >= record.counter - 1 else "stale")
            return self._call(record, header, request, body)
        except Refused as refusal:
            reason = refusal.reason
        if reason in _AUDITED:
            with self._store.writing() as records:
                records.audit_repeatable(int(time.time()), _AUDITED[reason], name)
        return Answer(messages.create_refusal(mac_key, request, reason), name, kind, reason)

    def _enrol(self, record: DeviceRecord, request: bytes, body: bytes) -> bytes:
        if record.status != schema.INVITED:
            raise Refused("spent")
        if record.invite_expires <= time.time():
            raise Refused("expired")
        try:
            public, proposal = split(body, 2)
            Identity.decode(public).check(record.terms.scheme)
        except Malformed:
            raise Refused("malformed") from None
        fingerprint, keys = identity.fingerprint(public), record.keys
        (chain, link), grant = self._granter.grant(
            record.terms, fingerprint, keys.secret, proposal, 0
        )
        enrolled = record._replace(
            keys=keys._replace(secret=chain.key, mac_key=chain.mac_key),
            fingerprint=fingerprint,
            request_digest=messages.request_digest(request),
            reply=messages.create_answer(keys.invite_mac_key, request, Kind.REPLY, grant),
        )
        now = int(time.time())
        with self._store.writing() as records:
            records.spend_invite(enrolled, public, now)
            records.add_link((record.id, THE_SERVER, link.id), link.expires, link.nodes)
            records.audit(now, "enrolled", record.terms.name, f"fingerprint {fingerprint.hex()}")
        return enrolled.reply

    def _call(self, record: DeviceRecord, header: Header, request: bytes, body: bytes) -> Answer:
        chain = calls.catch_up(record.chain, header.counter)
        plaintext = calls.open_request(chain, header, body)
        call, status, result, agreement = self._prepare(record, chain, header, plaintext)
        name, now = record.terms.name, int(time.time())
        with self._store.writing() as records:
            records.hold(record)
            operations = Operations(records, self._config, record, now)
            try:
                if agreement:
                    operations.keep_server_link(agreement.link)
                    records.audit_repeatable(now, "rekeyed", name)
                elif status == calls.OK:
                    result = operations.perform(call, chain)
            except (Refused, Malformed) as error:
                status, result, agreement = _reason(error), b"", None
            if chain.counter > record.counter:
                records.audit_repeatable(now, "caught up", name, f"from call {record.counter}")
            following = agreement.chain if agreement else chain.step()
            reply = Reply(status, self._config.link_lifetime, result)
            settled = record._replace(
                counter=following.counter,
                keys=record.keys._replace(
                    secret=following.key,
                    mac_key=following.mac_key,
                    old_mac_key=chain.mac_key if agreement else NO_KEY,
                ),
                request_digest=messages.request_digest(request),
                reply=calls.create_reply(chain, request, reply, os.urandom),
            )
            records.save_call(settled, now, rekeyed=agreement is not None)
        return Answer(settled.reply, name, call.operation, status)

    def _prepare(
        self, record: DeviceRecord, chain: Chain, header: Header, plaintext: bytes
    ) -> tuple[Call, str, bytes, Agreement | None]:
        """Read a call, and do a rekey's slow work. From here on, every failure gets a reply."""
        call = Call("call", b"")
        try:
            call = calls.read_call(header, plaintext)
            if call.operation != calls.REKEY:
                return call, calls.OK, b"", None
            with self._store.database.reading() as cursor:
                key_ids = wrap_keys.current_ids(cursor, record.terms.scheme)
            agreement, grant = self._granter.grant(
                record.terms._replace(wrap_key_ids=key_ids),
                record.fingerprint,
                chain.rekey_authority,
                call.arguments,
                chain.counter + 1,
            )
        except (Refused, Malformed, VaultUnavailable) as error:
            # Even an absent vault: a rekey left pending would hold up the device's other calls.
            return call, _reason(error), b"", None
        return call, calls.OK, grant, agreement


def _authenticate(record: DeviceRecord, header: Header, request: bytes) -> tuple[Secret, bytes]:
    """Return the key that the request is under, and its body."""
    keys = record.keys
    candidates = {
        Kind.ENROL: (keys.invite_mac_key,),
        Kind.CALL: (keys.mac_key, keys.old_mac_key),
        Kind.REKEY: (keys.mac_key, keys.old_mac_key),
    }
    for key in candidates.get(header.kind, ()):
        with suppress(AuthenticationFailed):
            return key, messages.verify(key, request)
    raise AuthenticationFailed


def _weight(record: DeviceRecord, header: Header) -> int:
    behind = min(max(header.counter - record.counter, 0), calls.MAX_CATCH_UP)
    return (1 if header.kind is Kind.CALL else _EXCHANGE_WEIGHT) + behind // _STEPS_PER_CALL


def _reason(error: Exception) -> str:
    if isinstance(error, Refused):
        return error.reason
    return "vault" if isinstance(error, VaultUnavailable) else "malformed"
