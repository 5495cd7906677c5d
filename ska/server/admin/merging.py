"""Merging a backup into whatever the store still holds, in one transaction.

The store is the witness of what happened since the backup. So of two records of a device, a
revoked one wins, and else the later chain. A device that the store cannot vouch for comes back
suspended: it may have been revoked or rekeyed since. A store that is older than the backup
vouches for none.
"""

from collections import Counter

from ska.server.admin.backup_file import PLAIN_TABLES, Reader, SavedDevice
from ska.server.store.devices import NO_KEY
from ska.server.store.records import Records
from ska.server.store.rows import (
    ACTIVE,
    INVITED,
    REVOKED,
    SUSPENDED,
    DeviceRow,
    EventRow,
    IdentityRow,
)
from ska.server.store.tables import DECISIONS, RULES, DamagedRecord, Rows
from ska.server.vault import VaultUnavailable


class Merge:
    def __init__(self, records: Records, source: Reader, now: int) -> None:
        self._records = records
        self._devices = records.devices
        self._source = source
        self._now = now
        self._generation = records.storage_keys.current().generation
        self._lost_generations: set[int] = set()
        self._revoked_names: set[str] = set()
        self._revoked_ids: set[object] = set()
        self._store_is_older = self._lacked_decisions = False
        self.damaged = self.invites_voided = self.links_voided = 0

    def run(self) -> None:
        devices = self._devices
        self.links_voided = self._records.links.drop_all()
        self._records.rejoins.drop_all()
        self._merge_plain_tables()
        self._merge_events()
        revoked = {
            saved.row.id
            for page in self._source.devices()
            for saved in page
            if saved.row.status == REVOKED
        }
        for found in devices.rows.pages():
            identities = devices.sound_identities([each.row.id for each in found])
            for row, sound, _ in found:
                if not (sound and self._is_usable(row, identities)):
                    self._set_aside(row, sound=sound)
                elif row.status != REVOKED and (row.id in revoked or self._was_revoked(row)):
                    devices.erase(row)
                    self._store_is_older = True
        for page in self._source.devices():
            if usable := [saved for saved in page if saved.is_sound]:
                self._merge_devices(usable)
            self.damaged += len(page) - len(usable)
        if self._store_is_older:
            for row in devices.with_status(ACTIVE):
                devices.rows.replace(row, row._replace(status=SUSPENDED))
        for row in devices.with_status(INVITED):
            self.invites_voided += self._records.void(row, self._now)

    def _merge_plain_tables(self) -> None:
        """Add what the store lacks. Of two rules for one pair, the later wins."""
        groups = self._records.groups
        for table in PLAIN_TABLES:
            rows = Rows(self._records.session, table)
            for found in rows.pages():
                for row, sound, _ in found:
                    if not sound:
                        rows.remove(row)
            for page in self._source.table(table):
                added = rows.add(*page)
                self._lacked_decisions |= table is DECISIONS and bool(added)
        for rules in self._source.table(RULES):
            for rule in rules:
                if (ours := groups.rule(rule.one, rule.other)) and ours.revision < rule.revision:
                    groups.put(rule)

    def _was_revoked(self, row: DeviceRow) -> bool:
        return self._records.decisions.has_revoked(row.id)

    def _merge_events(self) -> None:
        """Add the events that the log lacks, and learn from those that the backup lacks."""
        audit = self._records.audit
        unmatched: Counter[int] = Counter()
        since = []
        for page in audit.pages():
            unmatched.update(map(_likeness, page))
            # A name is invited again only once its last holder is revoked.
            since += [
                (_likeness(row), row.device)
                for row in page
                if row.event in ("revoked", "invited") and row.at >= self._source.header.created
            ]
        had_events, added = bool(unmatched), 0
        for page in self._source.events():
            missing = []
            for row in page:
                if unmatched[key := _likeness(row)]:
                    unmatched[key] -= 1
                else:
                    missing.append(row)
            added += audit.rows.add(*missing)
        self._revoked_names = {name for key, name in since if unmatched[key]}
        if added and had_events:
            audit.sort()

    def _is_usable(self, row: DeviceRow, identities: dict[bytes, IdentityRow]) -> bool:
        try:
            if row.secrets and not self._has_key(row.generation):
                return False
            self._devices.keys(row)
        except DamagedRecord:
            return False
        return row.status not in (ACTIVE, SUSPENDED) or row.id in identities

    def _has_key(self, generation: int) -> bool:
        if generation not in self._lost_generations:
            for _ in range(2):
                try:
                    return bool(self._records.storage_keys.key(generation))
                except VaultUnavailable:
                    # A vault that is away ends the restore here. One that answers lacks the key.
                    self._source.release_key()
            self._lost_generations.add(generation)
        return False

    def _set_aside(self, row: DeviceRow, *, sound: bool) -> None:
        self._devices.set_aside(row)
        self.damaged += 1
        if row.status == REVOKED:
            # Even a damaged row is believed in this, as it only takes a right away.
            self._revoked_ids.add(row.id)
            if sound:
                self._devices.rows.add(row._replace(generation=0, secrets=b""))

    def _merge_devices(self, page: list[SavedDevice]) -> None:
        devices = self._devices
        live = devices.among([saved.row.id for saved in page], [saved.row.name for saved in page])
        held = {row.id: row for row in live}
        holders = {row.name: row.id for row in live if row.status != REVOKED}
        wanted = []
        for row, keys, _ in page:
            if (ours := held.get(row.id)) and not (ours.terms and ours.secrets):
                # The backup's MAC keys let the server tell the device that it is revoked.
                self._revoked_ids.add(row.id)
            elif ours:
                # Counters compare only within one chain: a thief can run up an old one's.
                is_later = _age(row) > _age(ours)
                # A change of groups steps no chain.
                is_later |= (
                    self._lacked_decisions and _age(row) == _age(ours) and row.groups != ours.groups
                )
                if ours.status == REVOKED or not is_later:
                    continue
                self._store_is_older = True
            superseded = (
                row.status == REVOKED
                or row.id in self._revoked_ids
                or self._was_revoked(row)
                or row.name in self._revoked_names
                or holders.get(row.name, row.id) != row.id
            )
            if row.status == INVITED and not superseded:
                self._note_voided(row)
            if superseded or row.status == INVITED:
                row, keys = (
                    row._replace(status=REVOKED, last_reply=b""),
                    keys._replace(secret=NO_KEY),
                )
            else:
                row = row._replace(status=SUSPENDED)
            wanted.append(devices.holding(row, keys, self._generation))
        devices.put(wanted, {saved.row.id: saved.identity for saved in page if saved.identity})

    def _note_voided(self, invite: DeviceRow) -> None:
        if invite.invite_expires > self._now:
            self._records.audit.add(self._now, "invite voided", invite.name)
            self.invites_voided += 1


def _age(row: DeviceRow) -> tuple[int, int, int]:
    return row.prekey, row.keyed or 0, row.counter


def _likeness(row: EventRow) -> int:
    """`times` is left out, as it goes on counting."""
    return hash((row.at, row.event, row.device, row.detail))
