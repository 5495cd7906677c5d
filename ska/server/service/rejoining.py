"""Requests to rejoin. They displace nothing until the operator confirms them."""

import hmac

from ska.errors import AuthenticationFailed, Malformed, Refused
from ska.protocol import exchange, labels, messages, prekeys, rejoin, trust
from ska.protocol.encoding import join
from ska.protocol.identity import Identity
from ska.protocol.messages import Header, Kind
from ska.protocol.reasons import Reason
from ska.protocol.rejoin import Application, Opening, Ticket
from ska.protocol.scheme import Terms
from ska.protocol.structures import pack, unpack
from ska.server.directory import Directory
from ska.server.service import granting
from ska.server.service.granting import Granter
from ska.server.store.rows import ACTIVE, REVOKED, DeviceRow, RejoinRow

_MAX_WAITING_EACH = 8


class Rejoiner:
    """One authentic request, from the holder of a ticket and its secret."""

    def __init__(self, directory: Directory, header: Header, message: bytes) -> None:
        try:
            self._request = unpack(rejoin.Request, messages.unverified_body(message))
            self._ticket = Ticket.open(directory.key(labels.TICKET_KEY), self._request.ticket)
        except Malformed:
            raise AuthenticationFailed from None
        self.mac_key = rejoin.mac_key(self._ticket.recovery)
        messages.verify(self.mac_key, message)
        self.terms = Terms.decode(self._ticket.terms)
        if self.terms.device_id != header.device_id:
            raise AuthenticationFailed
        self._directory, self._message = directory, message
        self._digest = messages.request_digest(message)

    def answer(self, granter: Granter) -> bytes:
        terms = self.terms
        with self._directory.store.reading() as records:
            device = records.devices.sound(terms.device_id)
            # A restore voids invites, of which one may have been used since the backup.
            was_revoked = device and device.status == REVOKED and device.keyed
            if was_revoked or records.decisions.has_revoked(terms.device_id):
                raise Refused(Reason.REVOKED)
            wrap_keys = records.wrap_keys.current(terms.scheme.wrap_kems)
            waiting = records.rejoins.of(terms.device_id)
        if device and hmac.compare_digest(device.last_request, self._digest):
            return self._directory.store.repeat(device)
        number = device.prekey if device else 0
        if not self._request.application:
            opening = pack(Opening(join(*(key.public for key in wrap_keys)), number))
            return messages.create_answer(self.mac_key, self._message, Kind.REPLY, opening)
        if not any(row.request == self._digest for row in waiting):
            if len(waiting) >= _MAX_WAITING_EACH:
                raise Refused(Reason.LIMIT)
            current = terms._replace(wrap_key_ids=tuple(key.id for key in wrap_keys))
            try:
                self._keep(granter, current, device if device and device.keyed else None, number)
            except (Malformed, AuthenticationFailed) as error:
                raise Refused(granting.reason_for(error)) from None
        raise Refused(Reason.WAITING)

    def _keep(self, granter: Granter, terms: Terms, stored: DeviceRow | None, number: int) -> None:
        ticket, now = self._ticket, self._directory.now()
        identity = Identity.decode(self._request.identity)
        if identity.fingerprint != ticket.fingerprint:
            raise Malformed
        application = unpack(
            Application, identity.verify(labels.APPLICATION, self._request.application)
        )
        prekey = prekeys.verify(terms.deployment, identity, application.prekey)
        prekeys.check_number(prekey.number, max(number, ticket.prekey_number), now)
        agreement, grant = granter.grant(
            terms, ticket.fingerprint, ticket.recovery, application.proposal, 0
        )
        floor = max(ticket.floor, stored.floor if stored else 0)
        groups = stored.group_names if stored else ticket.groups
        future = DeviceRow(
            terms.device_id, terms.name, ACTIVE, groups, ticket.terms, now, now
        )._replace(
            fingerprint=ticket.fingerprint,
            prekey=prekey.number,
            role=ticket.role,
            prefix=ticket.prefix,
            silence=ticket.silence,
            signing=ticket.signing,
            floor=floor if application.keeps_links else prekey.number,
        )
        chain = agreement.chain
        grant = exchange.with_papers(grant, granting.papers(self._directory, future, chain))
        signing = application.signing_warrant
        if signing and join(trust.unverified_warrant(signing).id) != ticket.signing:
            raise Malformed
        row = RejoinRow(
            device=future.id,
            request=self._digest,
            name=future.name,
            asked=now,
            terms=future.terms,
            group_names=groups,
            ticket_prekey=ticket.prekey_number,
            prekey=prekey.number,
            floor=future.floor,
            identity=self._request.identity,
            signed_prekey=application.prekey,
            role=future.role,
            prefix=future.prefix,
            silence=future.silence,
            signing=signing,
            card=pack(application.card) if application.card else b"",
            reply=messages.create_answer(self.mac_key, self._message, Kind.REPLY, grant),
        )
        with self._directory.store.writing() as records:
            records.rejoins.rows.add(records.rejoins.holding(row, chain.key, chain.mac_key))
            detail = f"request {rejoin.code(self._digest)}"
            records.audit.add_repeatable(now, "asked to rejoin", future.name, detail)
