"""`ska confirm`: admitting suspended devices and those that ask to rejoin, and ending a halt."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice

from ska.errors import InputError, ProtocolError
from ska.protocol import admin, identity, names, rejoin, trust
from ska.protocol.encoding import join
from ska.protocol.structures import unpack
from ska.protocol.trust import Card
from ska.server.admin.rights import Actor
from ska.server.store import audit, notices
from ska.server.store.cards import signer_of
from ska.server.store.devices import NO_KEY, DeviceKeys
from ska.server.store.records import Records
from ska.server.store.rows import (
    ACTIVE,
    INVITED,
    REVOKED,
    SUSPENDED,
    DeviceRow,
    IdentityRow,
    RejoinRow,
)


class Confirmation:
    def __init__(self, records: Records, actor: Actor, now: int) -> None:
        self._actor = actor
        self._records, self._devices, self._now = records, records.devices, now
        self._meta = records.decisions.meta(lock=True)
        self._after_restore = False

    def run(self, wanted: Sequence[str] | None) -> list[str]:
        """`wanted` holds `NAME` or `NAME/CODE`. None stands for some that need no second look."""
        records, actor = self._records, self._actor
        if wanted is None or self._meta.halted:
            actor.check_unlimited("confirm for the whole fleet")
        if actor.row and self._meta.distrusted:
            raise actor.lacks(
                "end this halt", "the store has lost an admin's revocation, so use --dir"
            )
        if wanted is None:
            admitted = sorted(islice(self._all(), admin.CONFIRMED_AT_ONCE))
        else:
            admitted = list(dict.fromkeys(map(self._one, wanted)))
        records.audit.rows.add(*(audit.event(self._now, "confirmed", name) for name in admitted))
        if self._meta.halted:
            self._end_halt()
        meta = records.decisions.meta()
        answers = wanted is None or self._meta.halted or self._after_restore
        if answers and not actor.prefix:
            # By the clock too, to pass epochs that the store has lost and no device has shown.
            epoch = max(meta.epoch + 1, meta.halted, self._now)
            records.decisions.change_meta(
                meta,
                meta._replace(
                    epoch=epoch,
                    halted=0,
                    distrusted=0,
                    local_epoch=meta.local_epoch if actor.row else epoch,
                ),
            )
        records.decisions.add(self._now, "confirmation")
        return admitted

    def _all(self) -> Iterator[str]:
        rejoins = self._records.rejoins
        for row in rejoins.each():
            is_alone = len(rejoins.of(row.device)) == 1
            if is_alone and is_routine(row, self._devices.sound(row.device)):
                yield self._admit(row)
        for device in self._devices.suspended():
            # Its own request says that the chain in such a record is not the device's.
            if not rejoins.of(device.id):
                yield self._activate(device)

    def _one(self, typed: str) -> str:
        name, _, code = typed.partition("/")
        name, code = names.normalise(name), code.strip().lower()
        self._actor.check_name(name)
        waiting = self._records.rejoins.named(name)
        chosen = [row for row in waiting if code in ("", rejoin.code(row.request))]
        if len(chosen) > 1:
            choices = " or ".join(f"{name}/{rejoin.code(row.request)}" for row in chosen)
            raise InputError(
                f"{len(chosen)} homes ask to rejoin as {name}, so none was confirmed; "
                f"run `ska status` on the real one, and confirm its request as {choices}"
            )
        if chosen:
            return self._admit(chosen[0])
        if code or not (row := self._devices.named(name)) or row.status != SUSPENDED:
            raise InputError(
                f"{typed.strip()[:90]} is not suspended or waiting, so none was confirmed; "
                "see `ska devices`"
            )
        return self._activate(row)

    def _activate(self, row: DeviceRow) -> str:
        self._actor.check_target(row)
        # A silence that the backup shows may not have been one.
        self._devices.rows.replace(
            row, row._replace(status=ACTIVE, seen=self._now if row.silence else row.seen)
        )
        self._tell(row)
        self._after_restore = True
        return row.name

    def _admit(self, request: RejoinRow) -> str:
        records, devices, now = self._records, self._devices, self._now
        holder, stored = devices.holder_of(request.name), devices.sound(request.device)
        if records.decisions.has_revoked(request.device):
            raise InputError(
                f"{request.name} was revoked, so none was confirmed; give that machine a new invite"
            )
        card = self._verified_card(request)
        if holder not in (None, request.device) and self._replaces(card, request.name):
            records.make_way(
                DeviceRow(request.device, request.name, ACTIVE, "", b"", now, now), now
            )
        elif holder not in (None, request.device):
            raise InputError(
                f"another device or invite holds the name {request.name}, so none was confirmed; "
                f"if that one is out of date, run `ska revoke {request.name}` first"
            )
        old = devices.keys(stored) if stored else DeviceKeys(NO_KEY, NO_KEY)
        chain_key, mac_key = records.rejoins.secrets(request)
        row = DeviceRow(
            id=request.device,
            name=request.name,
            status=ACTIVE,
            group_names=stored.group_names if stored else request.group_names,
            terms=request.terms,
            invited=stored.invited if stored else now,
            invite_expires=0,
            keyed=max((stored and stored.keyed) or 0, now),
            seen=now,
            fingerprint=identity.fingerprint(request.identity),
            last_request=request.request,
            last_reply=request.reply,
            prekey=request.prekey,
            floor=request.floor,
            role=request.role,
            prefix=request.prefix,
            silence=request.silence,
            signing=self._signing(request),
        )
        self._actor.check_target(row)
        keys = IdentityRow(row.id, request.identity, request.signed_prekey)
        known = devices.sound_identities([row.id]).get(row.id)
        if stored and known and known.identity == keys.identity and records.cards.has_card(stored):
            row, keys = (
                row._replace(warrants=stored.warrants),
                keys._replace(attestation=known.attestation),
            )
        elif card and (charter := records.cards.charter()):
            signers = signer_of(charter, card.warrants[0]), b""
            ids = map(records.cards.put, card.warrants, signers, strict=False)
            row, keys = (
                row._replace(warrants=join(*ids)),
                keys._replace(attestation=card.attestation),
            )
        devices.put(
            [devices.holding(row, DeviceKeys(chain_key, old.invite_mac_key, mac_key))],
            {row.id: keys},
        )
        self._tell(row)
        if request.floor == request.prekey:
            records.links.drop_to(row.id)
        records.rejoins.drop_of(row.id)
        if not (stored and stored.keyed):
            # Its peers' links got no rows while it was unknown, so no revocation would reach them.
            records.decisions.new_era()
        self._after_restore |= not stored or stored.status in (SUSPENDED, REVOKED)
        return row.name

    def _signing(self, request: RejoinRow) -> bytes:
        if not request.signing:
            return b""
        ids = join(trust.unverified_warrant(request.signing).id)
        if not self._records.cards.chain(ids):
            # Under no present key's name, so that `ska authority sign` looks at it again.
            self._records.cards.put(request.signing, b"unknown")
        return ids

    def _verified_card(self, request: RejoinRow) -> Card | None:
        if request.card and (charter := self._records.cards.charter()):
            with suppress(ProtocolError):
                card = unpack(Card, request.card)
                trust.verify_card(
                    charter, card, request.name, identity.fingerprint(request.identity)
                )
                return card
        return None

    def _replaces(self, card: Card | None, name: str) -> bool:
        """Whether the store has lost a replacement, and holds the device from before it."""
        holder = self._devices.named(name)
        replaced = trust.unverified_warrant(card.warrants[-1]).replaces if card else ()
        return bool(holder and holder.fingerprint in replaced)

    def _tell(self, row: DeviceRow) -> None:
        peers = self._records.links.peers_of(row.id)
        self._records.notices.add([(row.id, notices.OWN), *((peer, row.name) for peer, _ in peers)])

    def _end_halt(self) -> None:
        """What went back may be spent: invites, offers, and the server's ends of links."""
        records = self._records
        for invite in self._devices.with_status(INVITED):
            records.void(invite, self._now)
        records.links.drop_all()
        records.decisions.new_era()
        records.audit.add(self._now, "halt ended")


def is_routine(request: RejoinRow, stored: DeviceRow | None) -> bool:
    """Whether the ticket is from a rekey that the store has lost, of a device that it knows."""
    if not stored or stored.status not in (ACTIVE, SUSPENDED):
        return False
    same = stored.fingerprint == identity.fingerprint(request.identity)
    return same and request.ticket_prekey > stored.prekey
