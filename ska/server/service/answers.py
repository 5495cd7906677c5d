"""One request in, one answer out.

The order is always: authenticate, check for replay, then change state. Counter, effects and
reply commit together before the answer leaves, and the loser of a race starts over, which
finds the winner's reply.
"""

import hmac
import logging
import os
from contextlib import suppress
from enum import Enum, auto
from typing import NamedTuple

from ska.common.logs import log
from ska.errors import AuthenticationFailed, Malformed, Refused
from ska.protocol import calls, identity, messages, operations
from ska.protocol.calls import Chain, Reply
from ska.protocol.crypto.secret import Secret
from ska.protocol.encoding import split
from ska.protocol.exchange import Agreement
from ska.protocol.identity import Identity
from ska.protocol.messages import Header, Kind
from ska.protocol.observer import NOBODY, Observer
from ska.protocol.operations import Rekey
from ska.protocol.reasons import Reason
from ska.server.directory import Directory
from ska.server.service.granting import Granter
from ska.server.service.operations import Operations
from ska.server.service.throttle import Throttle
from ska.server.store.devices import NO_KEY, DeviceKeys
from ska.server.store.rows import (
    ACTIVE,
    INVITED,
    REVOKED,
    SUSPENDED,
    THE_SERVER,
    DeviceRow,
    IdentityRow,
    LinkRow,
)
from ska.server.store.tables import DamagedRecord, LostRace
from ska.server.vault import VaultUnavailable

_AUDITED = {Reason.SPENT: "invite reused", Reason.CLONED: "cloned home", Reason.STALE: "stale home"}
# What a sender is charged, in calls, for the work that it causes.
_EXCHANGE_WEIGHT = 20
_STEPS_PER_CALL = 100


class Answer(NamedTuple):
    body: bytes
    device: str
    operation: str
    outcome: str


class Standing(Enum):
    """Each has a rate limit of its own, so that no spent secret or replay holds a device up."""

    NEW = auto()
    REPEAT = auto()
    SPENT = auto()


class Request(NamedTuple):
    """An authentic request, with its sender's record as it then was."""

    message: bytes
    header: Header
    body: bytes
    mac_key: Secret
    standing: Standing
    device: DeviceRow
    keys: DeviceKeys

    def __repr__(self) -> str:
        return f"<Request of {self.device.name}>"

    @property
    def is_slow(self) -> bool:
        """Whether it will need the vault and Argon2id."""
        return self.standing is Standing.NEW and self.header.kind is not Kind.CALL


class Service:
    def __init__(self, directory: Directory, observer: Observer = NOBODY) -> None:
        self._directory = directory
        self._config = directory.config
        self._store = directory.store
        self._granter = Granter(directory, observer)
        self.throttle = Throttle(directory.config.max_call_rate, directory.clock)

    def answer(self, message: bytes) -> Answer:
        """Raise `AuthenticationFailed`, `Busy` or `Unavailable` if there is nothing to say."""
        return self.serve(self.admit(message))

    def admit(self, message: bytes) -> Request:
        """The quick half of `answer`."""
        request = self._authenticate(message)
        weight = 1 if request.header.kind is Kind.CALL else _EXCHANGE_WEIGHT
        if request.standing is Standing.NEW and request.header.kind is not Kind.ENROL:
            behind = min(request.header.counter - request.device.counter, calls.MAX_CATCH_UP)
            weight += behind // _STEPS_PER_CALL
        self.throttle.admit((request.device.id, request.standing), weight)
        return request

    def serve(self, request: Request) -> Answer:
        while True:
            try:
                answer = self._attempt(request)
                break
            except LostRace:
                request = self._authenticate(request.message)
        if request.header.kind is not Kind.CALL and request.standing is not Standing.SPENT:
            # A lost call is caught up. A lost exchange would revive an invite or a chain.
            self._store.database.flush()
        return answer

    def _authenticate(self, message: bytes) -> Request:
        header = messages.unverified_header(message)
        with self._store.reading() as records:
            if not (device := records.devices.get(header.device_id)):
                raise AuthenticationFailed
            keys = records.devices.keys(device)
        mac_key, body = _verify(keys, header, message)
        if header.kind is Kind.ENROL:
            is_new = device.status == INVITED
        else:
            is_new = mac_key is keys.mac_key and header.counter >= device.counter
        standing = Standing.NEW if is_new else Standing.SPENT
        if hmac.compare_digest(device.last_request, messages.request_digest(message)):
            standing = Standing.REPEAT
        return Request(message, header, body, mac_key, standing, device, keys)

    def _attempt(self, request: Request) -> Answer:
        device, header = request.device, request.header
        name, kind = device.name, header.kind.name.lower()
        try:
            if device.status in (REVOKED, SUSPENDED):
                raise Refused(Reason(device.status))
            if request.standing is Standing.REPEAT:
                return Answer(device.last_reply, name, kind, "repeat")
            if not self._config.allows(device.read_terms().scheme):
                raise Refused(Reason.SCHEME)
            if header.kind is Kind.ENROL:
                return Answer(self._enrol(request), name, kind, calls.OK)
            if request.standing is Standing.SPENT:
                raise Refused(
                    Reason.CLONED if header.counter >= device.counter - 1 else Reason.STALE
                )
            return self._call(request)
        except Refused as refusal:
            reason = refusal.reason
        if reason in _AUDITED:
            with self._store.writing() as records:
                records.audit.add_repeatable(self._directory.now(), _AUDITED[reason], name)
        refusal_message = messages.create_refusal(request.mac_key, request.message, reason)
        return Answer(refusal_message, name, kind, reason)

    def _enrol(self, request: Request) -> bytes:
        device, keys, terms = request.device, request.keys, request.device.read_terms()
        if device.status != INVITED:
            raise Refused(Reason.SPENT)
        if device.invite_expires <= self._directory.now():
            raise Refused(Reason.EXPIRED)
        try:
            public, proposal = split(request.body, 2)
            Identity.decode(public).check(terms.scheme)
        except Malformed:
            raise Refused(Reason.MALFORMED) from None
        fingerprint = identity.fingerprint(public)
        (chain, link), grant = self._granter.grant(terms, fingerprint, keys.secret, proposal, 0)
        now = self._directory.now()
        enrolled = device._replace(
            status=ACTIVE,
            keyed=now,
            seen=now,
            fingerprint=fingerprint,
            last_request=messages.request_digest(request.message),
            last_reply=messages.create_answer(request.mac_key, request.message, Kind.REPLY, grant),
        )
        keys = keys._replace(secret=chain.key, mac_key=chain.mac_key)
        with self._store.writing() as records:
            devices, links = records.devices, records.links
            devices.rows.replace(device, devices.holding(enrolled, keys))
            devices.identities.add(IdentityRow(device.id, public))
            links.rows.add(
                links.holding(LinkRow(device.id, THE_SERVER, link.id, link.expires), link.nodes)
            )
            records.audit.add(now, "enrolled", device.name, f"fingerprint {fingerprint.hex()}")
        return enrolled.last_reply

    def _call(self, request: Request) -> Answer:
        device, keys, header = request.device, request.keys, request.header
        chain = calls.catch_up(Chain(device.counter, keys.secret, keys.mac_key), header.counter)
        plaintext = calls.open_request(chain, header, request.body)
        # From here on, every failure gets a reply.
        call, reason, result, agreement = None, None, b"", None
        try:
            call = calls.read_call(header, plaintext)
            if isinstance(call, Rekey):
                agreement, result = self._rekey(device, chain, call)
        except (Refused, Malformed, VaultUnavailable, DamagedRecord) as error:
            # Even an absent vault: a rekey left pending would hold up the device's other calls.
            reason = _reason(error)
        now = self._directory.now()
        with self._store.writing() as records:
            if records.devices.get(device.id, lock=True) != device:
                raise LostRace
            work = Operations(records, self._config, device, now)
            try:
                if agreement:
                    work.keep_server_link(agreement.link)
                    records.audit.add_repeatable(now, "rekeyed", device.name)
                elif call is not None and not isinstance(call, Rekey):
                    result = work.perform(call, chain)
            except (Refused, Malformed, VaultUnavailable) as error:
                reason, result, agreement = _reason(error), b"", None
            if chain.counter > device.counter:
                detail = f"from call {device.counter}"
                records.audit.add_repeatable(now, "caught up", device.name, detail)
            following = agreement.chain if agreement else chain.step()
            reply = Reply(reason, self._config.link_lifetime, result)
            settled = device._replace(
                counter=following.counter,
                seen=now,
                keyed=max((device.keyed or 0) + 1, now) if agreement else device.keyed,
                last_request=messages.request_digest(request.message),
                last_reply=calls.create_reply(chain, request.message, reply, os.urandom),
            )
            keys = keys._replace(
                secret=following.key,
                mac_key=following.mac_key,
                old_mac_key=chain.mac_key if agreement else NO_KEY,
            )
            records.devices.rows.replace(device, records.devices.holding(settled, keys))
        operation = "call" if call is None else operations.name(call)
        return Answer(settled.last_reply, device.name, operation, reply.status)

    def _rekey(self, device: DeviceRow, chain: Chain, call: Rekey) -> tuple[Agreement, bytes]:
        terms = device.read_terms()
        with self._store.reading() as records:
            current = records.wrap_keys.current(terms.scheme.wrap_kems)
        terms = terms._replace(wrap_key_ids=tuple(key.id for key in current))
        authority = chain.rekey_authority
        return self._granter.grant(
            terms, device.fingerprint, authority, call.proposal, chain.counter + 1
        )


def _verify(keys: DeviceKeys, header: Header, message: bytes) -> tuple[Secret, bytes]:
    """Return the key that the request is under, and its body."""
    candidates = {
        Kind.ENROL: (keys.invite_mac_key,),
        Kind.CALL: (keys.mac_key, keys.old_mac_key),
        Kind.REKEY: (keys.mac_key, keys.old_mac_key),
    }
    for key in candidates.get(header.kind, ()):
        with suppress(AuthenticationFailed):
            return key, messages.verify(key, message)
    raise AuthenticationFailed


def _reason(error: Exception) -> Reason:
    if isinstance(error, Refused):
        return error.reason
    if isinstance(error, Malformed):
        return Reason.MALFORMED
    log(str(error), logging.ERROR)
    return Reason.VAULT
