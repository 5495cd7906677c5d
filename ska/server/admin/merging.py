"""Merging a backup into whatever the store still holds, in one transaction.

The store is the witness of what happened since the backup. So of two records of a device, a
revoked one wins, and else the later chain. A device that the store cannot vouch for comes back
suspended: it may have been revoked or rekeyed since. A store that is older than the backup
vouches for none.
"""

from itertools import batched

from ska.server.admin.backup_file import SavedDevice
from ska.server.admin.differences import Differences, age
from ska.server.store.devices import NO_KEY
from ska.server.store.records import Records
from ska.server.store.rows import ACTIVE, INVITED, REVOKED, SUSPENDED, DeviceRow
from ska.server.store.tables import DECISIONS, PAGE, RULES, Rows


class Merge:
    def __init__(self, records: Records, found: Differences, now: int) -> None:
        self._records = records
        self._devices = records.devices
        self._found = found
        self._now = now
        self._generation = records.storage_keys.current().generation
        self._revoked_ids: set[object] = set()
        self._store_is_older = self._lacked_decisions = False
        self.damaged = self.invites_voided = self.links_voided = 0

    def run(self) -> None:
        devices = self._devices
        self.links_voided = self._records.links.drop_all()
        self._records.rejoins.drop_all()
        self._merge_plain_tables()
        self._records.audit.merge(self._found.lacking_events)
        for device_id, revoked in self._found.doubted:
            self._judge(device_id, revoked=revoked)
        for ids in batched(self._found.barred, PAGE, strict=False):
            for row in devices.rows.among(ids):
                self._judge(row.id, revoked=True)
        for page in self._found.saved:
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
        groups, session = self._records.groups, self._records.session
        for table, row in self._found.damaged_rows:
            rows = Rows(session, table)
            if not any(each.sound for each in rows.checked(*row[: len(table.key)])):
                rows.remove(row)
        for table, page in self._found.lacking_rows:
            added = Rows(session, table).add(*page)
            self._lacked_decisions |= table is DECISIONS and bool(added)
            for rule in page if table is RULES else ():
                if (ours := groups.rule(rule.one, rule.other)) and ours.revision < rule.revision:
                    groups.put(rule)

    def _was_revoked(self, row: DeviceRow) -> bool:
        return self._records.decisions.has_revoked(row.id)

    def _judge(self, device_id: bytes, *, revoked: bool) -> None:
        identities = self._devices.sound_identities([device_id])
        for row, sound, _ in self._devices.rows.checked(device_id):
            if not (sound and self._found.is_usable(self._records, row, identities)):
                self._set_aside(row, sound=sound)
            elif revoked and row.status != REVOKED:
                self._devices.erase(row)
                self._store_is_older = True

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
                is_later = age(row) > age(ours)
                # A change of groups steps no chain.
                is_later |= (
                    self._lacked_decisions and age(row) == age(ours) and row.groups != ours.groups
                )
                if ours.status == REVOKED or not is_later:
                    continue
                self._store_is_older = True
            superseded = (
                row.status == REVOKED
                or row.id in self._revoked_ids
                or self._was_revoked(row)
                or row.name in self._found.revoked_names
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
