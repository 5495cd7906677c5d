"""Merging a backup into whatever the store still holds, in one transaction.

The store is the witness of what happened since the backup. So of two records of a device, a
revoked one wins, and else the later chain. A device that the store cannot vouch for comes back
suspended: it may have been revoked or rekeyed since. A store that is older than the backup
vouches for none.
"""

from collections import Counter

from ska.errors import ProtocolError
from ska.protocol import identity
from ska.protocol.encoding import split
from ska.protocol.scheme import Terms
from ska.protocol.secret import Secret
from ska.server import backup, tables
from ska.server.backup import EVENT_COLUMNS, Reader, SavedDevice
from ska.server.database import Cursor
from ska.server.schema import ACTIVE, INVITED, REVOKED, SUSPENDED
from ska.server.sealing import DamagedRecord, Sealer
from ska.server.store import NO_KEY, Records
from ska.server.vault import VaultUnavailable

DAMAGED_TABLE = "damaged_devices"


class Merge:
    def __init__(self, cursor: Cursor, sealer: Sealer, source: Reader, now: int) -> None:
        self._cursor = cursor
        self._sealer = sealer
        self._records = Records(cursor, sealer)
        self._source = source
        self._now = now
        self._generation = sealer.current(cursor)
        self._lost_generations: set[int] = set()
        self._revoked_ids: set[bytes] = set()
        self._revoked_names: set[str] = set()
        self._store_is_older = False
        self.damaged = self.invites_voided = self.links_voided = 0

    def run(self) -> None:
        self.links_voided = self._cursor.execute("DELETE FROM links")
        self._merge_events()
        for page in self._source.devices():
            self._revoked_ids.update(saved.id for saved in page if saved.status == REVOKED)
        for page in backup.device_pages(self._cursor):
            for live in page:
                if not self._is_readable(live):
                    self._set_aside(live)
                elif live.id in self._revoked_ids and live.status != REVOKED:
                    self._revoke(live.id)
                    self._store_is_older = True
        for page in self._source.devices():
            self._merge_devices(page)
        if self._store_is_older:
            self._cursor.execute("UPDATE devices SET status = 'suspended' WHERE status = 'active'")
        for invites in tables.pages(
            self._cursor, "devices", "id, name, invite_expires", ["id"], f"status = '{INVITED}'"
        ):
            for device_id, name, expires in invites:
                self._revoke(device_id)
                self._note_voided(name, expires)

    def _merge_events(self) -> None:
        """Add the events that the log lacks, and learn from those that the backup lacks."""
        cursor = self._cursor
        # `times` is left out, as it goes on counting.
        unmatched = Counter(hash(row[:-1]) for page in backup.event_pages(cursor) for row in page)
        [(last,)] = cursor.query("SELECT COALESCE(MAX(id), 0) FROM audit")
        added = False
        for page in self._source.events():
            missing = []
            for row in page:
                if unmatched[key := hash(row[:-1])]:
                    unmatched[key] -= 1
                else:
                    missing.append(row)
            tables.insert(cursor, f"audit ({EVENT_COLUMNS})", missing)
            added |= bool(missing)
        # A name is invited again only once its last holder is revoked.
        for row in cursor.query(
            "SELECT at, event, device, detail FROM audit"
            " WHERE event IN ('revoked', 'invited') AND at >= ?",
            self._source.header.created,
        ):
            if unmatched[hash(row)]:
                self._revoked_names.add(row[2])
        if added and last:
            # Ids order the log and decide what it drops first, so they must follow time again.
            [(last,)] = cursor.query("SELECT MAX(id) FROM audit")
            select = f"SELECT {EVENT_COLUMNS} FROM audit ORDER BY at, id"
            cursor.execute(f"INSERT INTO audit ({EVENT_COLUMNS}) {select}")
            cursor.execute("DELETE FROM audit WHERE id <= ?", last)

    def _is_readable(self, live: SavedDevice) -> bool:
        try:
            if not self._has_key(live.generation):
                return False
            self._sealer.unseal(self._cursor, (live.id,), live.generation, live.secrets)
            terms = Terms.decode(live.terms)
        except (DamagedRecord, ProtocolError, TypeError):
            return False
        if (terms.device_id, terms.name) != (live.id, live.name):
            return False
        if live.status in (ACTIVE, SUSPENDED):
            return identity.fingerprint(live.identity or b"") == live.fingerprint
        return live.status in (INVITED, REVOKED)

    def _has_key(self, generation: int) -> bool:
        if generation not in self._lost_generations:
            for _ in range(2):
                try:
                    return bool(self._sealer.key(self._cursor, generation))
                except VaultUnavailable:
                    # A vault that is away ends the restore here. One that answers lacks the key.
                    self._source.release_key()
            self._lost_generations.add(generation)
        return False

    def _set_aside(self, live: SavedDevice) -> None:
        cursor = self._cursor
        if not self.damaged:
            cursor.execute(
                f"CREATE TABLE IF NOT EXISTS {DAMAGED_TABLE} AS SELECT * FROM devices WHERE FALSE"
            )
        cursor.execute(f"INSERT INTO {DAMAGED_TABLE} SELECT * FROM devices WHERE id = ?", live.id)
        cursor.execute("DELETE FROM devices WHERE id = ?", live.id)
        self.damaged += 1
        if live.status == REVOKED:
            self._revoked_ids.add(live.id)

    def _merge_devices(self, page: list[SavedDevice]) -> None:
        cursor, marks = self._cursor, tables.marks(page)
        sql = f"SELECT id, status, keyed, counter FROM devices WHERE id IN ({marks})"
        held = {row[0]: row[1:] for row in cursor.query(sql, *(saved.id for saved in page))}
        sql = f"SELECT name, id FROM devices WHERE name IN ({marks}) AND status <> 'revoked'"
        holders = {row[0]: row[1] for row in cursor.query(sql, *(saved.name for saved in page))}
        wanted = []
        for saved in page:
            if saved.id in held:
                status, keyed, counter = held[saved.id]
                # Counters compare only within one chain: a thief can run up an old one's.
                is_later = (saved.keyed or 0, saved.counter) > (keyed or 0, counter)
                if status == REVOKED or not is_later:
                    continue
                self._store_is_older = True
            superseded = (
                saved.id in self._revoked_ids
                or saved.name in self._revoked_names
                or holders.get(saved.name, saved.id) != saved.id
            )
            if saved.status == INVITED and not superseded:
                self._note_voided(saved.name, saved.invite_expires)
            status = REVOKED if superseded or saved.status == INVITED else SUSPENDED
            wanted.append(self._sealed(saved._replace(status=status)))
        if wanted:
            marks, ids = tables.marks(wanted), [saved.id for saved in wanted]
            cursor.execute(f"DELETE FROM devices WHERE id IN ({marks})", *ids)
            cursor.execute(f"DELETE FROM identities WHERE device IN ({marks})", *ids)
        tables.insert(cursor, "devices", [saved[:-1] for saved in wanted])
        tables.insert(cursor, "identities", [(s.id, s.identity) for s in wanted if s.identity])

    def _sealed(self, saved: SavedDevice) -> SavedDevice:
        secrets = list(map(Secret, split(saved.secrets)))
        if saved.status == REVOKED:
            secrets[0], saved = NO_KEY, saved._replace(reply=b"")
        generation, sealed = self._sealer.seal_under(
            self._cursor, self._generation, (saved.id,), secrets
        )
        return saved._replace(generation=generation, secrets=sealed)

    def _revoke(self, device_id: bytes) -> None:
        if record := self._records.device(device_id):
            self._records.revoke(record)

    def _note_voided(self, name: str, expires: int) -> None:
        if expires > self._now:
            self._records.audit(self._now, "invite voided", name)
            self.invites_voided += 1
