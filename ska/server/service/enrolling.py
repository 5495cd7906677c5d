"""Turning an invite, or one use of a token, into a device."""

import hmac

from ska.errors import Malformed, Refused
from ska.protocol import exchange, identity, invite, messages
from ska.protocol.encoding import split
from ska.protocol.identity import Identity
from ska.protocol.messages import Kind
from ska.protocol.names import SERVER, read_name
from ska.protocol.reasons import Reason
from ska.server.directory import Directory
from ska.server.service import granting
from ska.server.service.granting import Granter
from ska.server.store.devices import DeviceKeys
from ska.server.store.records import Records
from ska.server.store.rows import ACTIVE, INVITED, DeviceRow, IdentityRow, MetaRow
from ska.server.store.tables import LostRace

_MAX_ATTESTATION_BYTES = 4096


class Enrolment:
    """One authentic request, on the row `invited`."""

    def __init__(
        self, directory: Directory, invited: DeviceRow, keys: DeviceKeys, message: bytes
    ) -> None:
        self._directory, self._invited, self._keys, self._message = (
            directory,
            invited,
            keys,
            message,
        )
        if invited.status != INVITED:
            raise Refused(Reason.SPENT)
        self._terms = invited.read_terms()
        try:
            # With no authority there is no attestation, and only a token needs a name.
            fields = split(messages.unverified_body(message))
            if not 2 <= len(fields) <= 4:
                raise Malformed
            self._public, self._proposal, self._attestation, name = (*fields, b"", b"")[:4]
            Identity.decode(self._public).check(self._terms.scheme)
            self._fingerprint = identity.fingerprint(self._public)
            if len(self._attestation) > _MAX_ATTESTATION_BYTES:
                raise Malformed
            if invited.uses is not None:
                if not (chosen := read_name(name)).startswith(self._terms.name) or chosen == SERVER:
                    raise Malformed
                self._terms = invite.terms_from_token(self._terms, chosen, self._fingerprint)
        except Malformed as error:
            raise Refused(granting.reason_for(error)) from None
        self.name = self._terms.name

    def reply(self, granter: Granter, meta: MetaRow) -> bytes:
        directory, invited, terms = self._directory, self._invited, self._terms
        digest = messages.request_digest(self._message)
        if invited.uses is not None:
            with directory.store.reading() as records:
                earlier = records.devices.get(terms.device_id)
                if earlier and hmac.compare_digest(earlier.last_request, digest):
                    return directory.store.repeat(earlier)
                if earlier or records.decisions.has_revoked(terms.device_id):
                    raise Refused(Reason.SPENT)
                self._check_token(records, invited)
        if meta.halted:
            raise Refused(Reason.HALTED)
        if invited.invite_expires <= directory.now():
            raise Refused(Reason.EXPIRED)
        (chain, link, _), grant = granter.grant(
            terms, self._fingerprint, self._keys.secret, self._proposal, 0
        )
        now = keyed = directory.now()
        if invited.standby:
            with directory.store.reading() as records:
                # The order of a name's devices must not rest on the clock.
                if former := records.devices.last_enrolled_as(invited.name):
                    keyed = max(now, (former.keyed or 0) + 1)
        row = invited._replace(
            id=terms.device_id, name=terms.name, terms=terms.encode(), uses=None, standby=0
        )
        row = row._replace(
            status=ACTIVE, keyed=keyed, seen=now, fingerprint=self._fingerprint, era=meta.era
        )
        grant = exchange.with_papers(grant, granting.papers(directory, row, chain))
        reply = messages.create_answer(self._keys.invite_mac_key, self._message, Kind.REPLY, grant)
        row = row._replace(last_request=digest, last_reply=reply)
        keys = self._keys._replace(secret=chain.key, mac_key=chain.mac_key)
        with directory.store.writing() as records:
            if records.decisions.meta(lock=True).halted:
                raise Refused(Reason.HALTED)
            self._keep(records, records.devices.holding(row, keys), now)
            records.devices.identities.add(
                IdentityRow(row.id, self._public, b"", self._attestation)
            )
            granting.keep_server_link(records, directory.config, row, link)
            records.decisions.add(now, "enrolment", row)
            records.audit.add(now, "enrolled", row.name, f"fingerprint {row.fingerprint.hex()}")
        return reply

    def _keep(self, records: Records, row: DeviceRow, now: int) -> None:
        devices, invited = records.devices, self._invited
        if invited.uses is None:
            if invited.standby:
                # An admin may replace itself, and this invite must outlast its others.
                invited = devices.rows.replace(invited, invited._replace(inviter=b""))
                records.make_way(row, now)
            devices.rows.replace(invited, row)
            return
        # Read again, so that a crowd on one token does not lose races to each other.
        token = devices.get(invited.id, lock=True)
        if not token or token.status != INVITED or devices.get(row.id):
            raise LostRace
        if lapsed := self._check_token(records, token):
            records.revoke(lapsed, now)
            records.audit.add(now, "revoked", lapsed.name, "as it had expired")
        devices.rows.replace(token, token._replace(uses=(token.uses or 0) - 1))
        devices.rows.add(row)

    def _check_token(self, records: Records, token: DeviceRow) -> DeviceRow | None:
        """Return the lapsed holder of the name, if there is one."""
        holder = records.devices.named(self.name)
        if not token.uses:
            raise Refused(Reason.USED_UP)
        if records.devices.named(self.name, standby=True):
            raise Refused(Reason.NAME)
        if holder and not holder.has_lapsed(self._directory.now()):
            raise Refused(Reason.NAME)
        return holder
