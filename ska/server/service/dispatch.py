"""Answering the message inside an envelope: an enrolment or a call.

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
from ska.protocol import calls, exchange, messages, operations, prekeys
from ska.protocol.calls import Reply
from ska.protocol.chain import Chain
from ska.protocol.crypto.secret import Secret
from ska.protocol.exchange import Agreement
from ska.protocol.identity import Identity
from ska.protocol.messages import Header, Kind
from ska.protocol.operations import Administer, Rekey
from ska.protocol.reasons import Reason
from ska.server.admin import timekeeping
from ska.server.directory import Directory
from ska.server.service import granting
from ska.server.service.administering import Errand
from ska.server.service.enrolling import Enrolment
from ska.server.service.granting import Granter
from ska.server.service.operations import Operations
from ska.server.service.throttle import EXCHANGE_WEIGHT
from ska.server.store import audit
from ska.server.store.devices import NO_KEY, DeviceKeys
from ska.server.store.records import Records
from ska.server.store.rows import (
    INVITED,
    REVOKED,
    SUSPENDED,
    DeviceRow,
    IdentityRow,
    MetaRow,
)
from ska.server.store.tables import DamagedRecord, LostRace
from ska.server.vault import VaultUnavailable

_AUDITED = {Reason.SPENT: "invite reused", Reason.CLONED: "cloned home", Reason.STALE: "stale home"}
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
        """Whether it may wait for the vault, Argon2id or the journal's flush."""
        return self.standing is not Standing.SPENT and self.header.kind is not Kind.CALL

    @property
    def weight(self) -> int:
        """What its sender is charged, in calls, for the work that it causes."""
        weight = 1 if self.header.kind is Kind.CALL else EXCHANGE_WEIGHT
        if self.standing is Standing.NEW and self.header.kind is not Kind.ENROL:
            weight += (
                min(self.header.counter - self.device.counter, calls.MAX_CATCH_UP)
                // _STEPS_PER_CALL
            )
        return weight


class _Rekeyed(NamedTuple):
    device: DeviceRow
    agreement: Agreement
    grant: bytes
    public: IdentityRow


class Dispatcher:
    def __init__(self, directory: Directory, granter: Granter) -> None:
        self._directory = directory
        self._config = directory.config
        self._store = directory.store
        self._granter = granter

    def serve(self, request: Request, meta: MetaRow, origin: str) -> Answer:
        while True:
            try:
                with audit.acting(request.device.name, origin):
                    answer = self._attempt(request, meta, origin)
                break
            except LostRace:
                request = self.authenticate(request.message)
        if request.header.kind is not Kind.CALL and request.standing is not Standing.SPENT:
            # A lost call is caught up. A lost exchange would revive an invite or a chain.
            self._store.database.flush()
        return answer

    def authenticate(self, message: bytes) -> Request:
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

    def _attempt(self, request: Request, meta: MetaRow, origin: str) -> Answer:
        device, header = request.device, request.header
        name, kind = device.name, header.kind.name.lower()
        try:
            self._check_standing(device)
            if request.standing is Standing.REPEAT:
                return Answer(self._store.repeat(device), name, kind, "repeat")
            if not self._config.allows(device.read_terms().scheme):
                raise Refused(Reason.SCHEME)
            if header.kind is Kind.ENROL:
                enrolment = Enrolment(self._directory, device, request.keys, request.message)
                with audit.acting(enrolment.name, origin):
                    return Answer(
                        enrolment.reply(self._granter, meta), enrolment.name, kind, calls.OK
                    )
            if request.standing is Standing.SPENT:
                raise Refused(
                    Reason.CLONED if header.counter >= device.counter - 1 else Reason.STALE
                )
            return self._call(request, meta)
        except Refused as refusal:
            reason = refusal.reason
        if reason in _AUDITED:
            with self._store.writing() as records:
                records.audit.add_repeatable(self._directory.now(), _AUDITED[reason], name)
        refusal_message = messages.create_refusal(request.mac_key, request.message, reason)
        return Answer(refusal_message, name, kind, reason)

    def _check_standing(self, device: DeviceRow) -> None:
        if device.status == REVOKED and device.keyed:
            with suppress(DamagedRecord), self._store.reading() as records:
                holder = records.devices.named(device.name)
                if (
                    holder
                    and holder.keyed
                    and device.fingerprint in records.cards.replaced_by(holder)
                ):
                    raise Refused(Reason.REPLACED)
        if device.status in (REVOKED, SUSPENDED):
            raise Refused(Reason(device.status))
        if device.keyed and device.has_lapsed(now := self._directory.now()):
            with self._store.reading() as records:
                # Or an outage longer than a token's silence would cost all its devices.
                if device.has_lapsed(now - timekeeping.stored(records)[1].downtime(now)):
                    raise Refused(Reason.SILENT)

    def _call(self, request: Request, meta: MetaRow) -> Answer:
        device, keys, header = request.device, request.keys, request.header
        chain = calls.catch_up(Chain(device.counter, keys.secret, keys.mac_key), header.counter)
        plaintext = calls.open_request(chain, header, request.body)
        # From here on, every failure gets a reply.
        call, reason, result, rekeyed, errand = None, None, b"", None, None
        try:
            call = calls.read_call(header, plaintext)
            if isinstance(call, Rekey):
                rekeyed = self._rekey(device, meta, chain, call)
            elif isinstance(call, Administer):
                errand = Errand(self._directory, device, call)
        except (Refused, Malformed, AuthenticationFailed, VaultUnavailable, DamagedRecord) as error:
            # Even an absent vault: a rekey left pending would hold up the device's other calls.
            reason = _reason(error)
        now, settled, following = self._directory.now(), device, chain.step()
        with self._store.writing() as records:
            if errand and errand.changes:
                records.decisions.meta(lock=True)
            if records.devices.get(device.id, lock=True) != device:
                raise LostRace
            if chain.counter > device.counter:
                records.audit.add_repeatable(
                    now, "caught up", device.name, f"from call {device.counter}"
                )
                # What the lost calls did to its links is lost too.
                settled = settled._replace(era=b"")
            try:
                if rekeyed:
                    self._keep_rekey(records, rekeyed, now)
                    settled, following, result = (
                        rekeyed.device,
                        rekeyed.agreement.chain,
                        rekeyed.grant,
                    )
                elif errand:
                    result = errand.finish(records)
                    # It may have changed the caller's own row.
                    era, device = settled.era, records.devices.get(device.id) or device
                    settled = device._replace(era=era and device.era)
                elif call is not None and not isinstance(call, Rekey | Administer):
                    work = Operations(records, self._directory, meta, settled, now)
                    result, settled = work.perform(call, chain), work.caller
            except (Refused, Malformed, VaultUnavailable) as error:
                reason, rekeyed = _reason(error), None
            reply = Reply(reason, self._config.link_lifetime, result)
            settled = settled._replace(
                counter=following.counter,
                seen=now,
                last_request=messages.request_digest(request.message),
                last_reply=calls.create_reply(chain, request.message, reply, os.urandom),
            )
            keys = keys._replace(
                secret=following.key,
                mac_key=following.mac_key,
                old_mac_key=chain.mac_key if rekeyed else NO_KEY,
            )
            records.devices.rows.replace(device, records.devices.holding(settled, keys))
        if errand and errand.changes:
            self._store.database.flush()
        operation = "call" if call is None else operations.name(call)
        return Answer(settled.last_reply, device.name, operation, reply.status)

    def _rekey(self, device: DeviceRow, meta: MetaRow, chain: Chain, call: Rekey) -> _Rekeyed:
        if meta.halted:
            raise Refused(Reason.HALTED)
        terms = device.read_terms()
        with self._store.reading() as records:
            current = records.wrap_keys.current(terms.scheme.wrap_kems)
            public = records.devices.identity(device)
        number = prekeys.verify(
            terms.deployment, Identity.decode(public.identity), call.prekey
        ).number
        prekeys.check_number(number, device.prekey, self._directory.now())
        terms = terms._replace(wrap_key_ids=tuple(key.id for key in current))
        agreement, grant = self._granter.grant(
            terms, device.fingerprint, chain.rekey_secret, call.proposal, chain.counter + 1
        )
        device = device._replace(
            keyed=max((device.keyed or 0) + 1, self._directory.now()),
            prekey=number,
            floor=number if call.renews_links else device.floor,
            # A daily walk finds whatever the notices have missed.
            era=b"",
        )
        grant = exchange.with_papers(
            grant, granting.papers(self._directory, device, agreement.chain)
        )
        return _Rekeyed(device, agreement, grant, public._replace(prekey=call.prekey))

    def _keep_rekey(self, records: Records, rekeyed: _Rekeyed, now: int) -> None:
        device, identities = rekeyed.device, records.devices.identities
        granting.keep_server_link(records, self._config, device, rekeyed.agreement.link)
        identities.remove(rekeyed.public)
        identities.add(rekeyed.public)
        if device.floor == device.prekey:
            records.notices.add(
                (peer, device.name) for peer, _ in records.links.peers_of(device.id)
            )
            records.audit.add_repeatable(now, "rekeyed", device.name)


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
    if isinstance(error, Malformed | AuthenticationFailed):
        return granting.reason_for(error)
    log(str(error), logging.ERROR)
    return Reason.DAMAGED if isinstance(error, DamagedRecord) else Reason.VAULT
