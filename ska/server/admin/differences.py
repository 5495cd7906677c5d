"""Where a store and a backup differ: all the reading of a restore, which needs no lock.

Calls go on meanwhile, but they only take a record further past the backup's. So what needed no
change when it was read needs none later. The merge judges the rest afresh, in its transaction.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, Self

from ska.server.admin.backup_file import PLAIN_TABLES, Reader, SavedDevice
from ska.server.store.decisions import REVOCATION
from ska.server.store.records import Records
from ska.server.store.rows import ACTIVE, REVOKED, SUSPENDED, DeviceRow, EventRow, IdentityRow
from ska.server.store.tables import DECISIONS, RULES, DamagedRecord, Rows, Table
from ska.server.vault import VaultUnavailable


class Differences:
    """Each iterable reads as it is used, so use them once and in this order, or `read` them all."""

    def __init__(self, records: Records, source: Reader, max_audit_rows: int) -> None:
        self._records, self._source, self._max_audit_rows = records, source, max_audit_rows
        self._lost_generations: set[int] = set()
        self._revoked: set[bytes] = set()
        self._doubted: set[bytes] = set()
        self.damaged_rows: Iterable[tuple[Table[Any], Any]] = self._damaged_rows()
        """Of the store's plain tables."""
        self.lacking_rows: Iterable[tuple[Table[Any], list[Any]]] = self._lacking_rows()
        self.lacking_events: Iterable[list[EventRow]] = self._lacking_events()
        self.revoked_names: set[str] = set()
        """By the events that the backup lacks. It is filled once the lacking ones are read."""
        self.doubted: Iterable[tuple[bytes, bool]] = self._doubted_devices()
        """The id of each of the store's devices that is unusable or revoked, and if the latter."""
        self.barred: set[bytes] = set()
        """Revoked ids that had no row, and may rejoin meanwhile. It is filled with `doubted`."""
        self.saved: Iterable[list[SavedDevice]] = self._saved_devices()
        """The backup's devices that may take the place of the store's."""

    def read(self) -> Self:
        self.damaged_rows, self.lacking_rows = list(self.damaged_rows), list(self.lacking_rows)
        self.lacking_events, self.doubted = list(self.lacking_events), list(self.doubted)
        self.saved = list(self.saved)
        return self

    def is_usable(
        self, records: Records, row: DeviceRow, identities: dict[bytes, IdentityRow]
    ) -> bool:
        try:
            if row.secrets and not self._has_key(records, row.generation):
                return False
            records.devices.keys(row)
        except DamagedRecord:
            return False
        return row.status not in (ACTIVE, SUSPENDED) or row.id in identities

    def _has_key(self, records: Records, generation: int) -> bool:
        if generation not in self._lost_generations:
            for _ in range(2):
                try:
                    return bool(records.storage_keys.key(generation))
                except VaultUnavailable:
                    # A vault that is away ends the restore here. One that answers lacks the key.
                    self._source.release_key()
            self._lost_generations.add(generation)
        return False

    def _damaged_rows(self) -> Iterator[tuple[Table[Any], Any]]:
        for table in PLAIN_TABLES:
            for page in Rows(self._records.session, table).pages():
                self._note_revocations(table, [row for row, sound, _ in page if sound])
                yield from ((table, row) for row, sound, _ in page if not sound)

    def _lacking_rows(self) -> Iterator[tuple[Table[Any], list[Any]]]:
        for table in PLAIN_TABLES:
            rows = Rows(self._records.session, table)
            for page in self._source.table(table):
                self._note_revocations(table, page)
                # Rules are few, and the merge weighs each against the store's.
                held = [] if table is RULES else rows.among([row[0] for row in page])
                keys = {row[0] for row in held}
                if lacking := [row for row in page if row[0] not in keys]:
                    yield table, lacking

    def _note_revocations(self, table: Table[Any], rows: list[Any]) -> None:
        if table is DECISIONS:
            self._revoked.update(row.device for row in rows if row.kind == REVOCATION)

    def _lacking_events(self) -> Iterator[list[EventRow]]:
        unmatched: Counter[int] = Counter()
        since, oldest = [], math.inf
        for page in self._records.audit.pages():
            unmatched.update(map(_likeness, page))
            oldest = min(oldest, *(row.at or oldest for row in page))
            # A name is invited again only once its last holder is revoked.
            since += [
                (_likeness(row), row.device)
                for row in page
                if row.event in ("revoked", "invited") and row.at >= self._source.header.created
            ]
        # What a full log has dropped would only be dropped again.
        is_full = unmatched.total() >= self._max_audit_rows
        for page in self._source.events():
            lacking = []
            for row in page:
                if unmatched[key := _likeness(row)]:
                    unmatched[key] -= 1
                elif not (is_full and row.at <= oldest):
                    lacking.append(row)
            if lacking:
                yield lacking
        self.revoked_names = {name for key, name in since if unmatched[key]}

    def _doubted_devices(self) -> Iterator[tuple[bytes, bool]]:
        devices = self._records.devices
        for page in self._source.devices():
            self._revoked.update(each.row.id for each in page if each.row.status == REVOKED)
        self.barred |= self._revoked
        for found in devices.rows.pages():
            self.barred.difference_update(each.row.id for each in found)
            identities = devices.sound_identities([each.row.id for each in found])
            for row, sound, _ in found:
                revoked = row.status != REVOKED and row.id in self._revoked
                if revoked or not (sound and self.is_usable(self._records, row, identities)):
                    self._doubted.add(row.id)
                    yield row.id, revoked

    def _saved_devices(self) -> Iterator[list[SavedDevice]]:
        for page in self._source.devices():
            held = self._records.devices.rows.among([each.row.id for each in page])
            stay = {row.id: row for row in held if row.id not in self._doubted}
            if differing := [each for each in page if _may_win(each, stay.get(each.row.id))]:
                yield differing


def age(row: DeviceRow) -> tuple[int, int, int]:
    """Counters compare only within one chain: a thief can run up an old one's."""
    return row.prekey, row.keyed or 0, row.counter


def _may_win(saved: SavedDevice, ours: DeviceRow | None) -> bool:
    if not (ours and ours.terms and ours.secrets and saved.is_sound):
        return True
    theirs = age(saved.row)
    return theirs > age(ours) or (theirs == age(ours) and saved.row.groups != ours.groups)


def _likeness(row: EventRow) -> int:
    """`times` is left out, as it goes on counting."""
    return hash((row.at, row.event, row.device, row.detail))
