"""The store, and the records that one read or one transaction sees."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from ska.errors import SkaError
from ska.protocol.crypto.secret import Secret
from ska.protocol.links import MAX_LIFETIME
from ska.server.store import notices, schema
from ska.server.store.audit import Audit
from ska.server.store.cards import Cards
from ska.server.store.database import Cursor, Database, StoreUnavailable
from ska.server.store.decisions import REVOCATION, Decisions
from ska.server.store.devices import Devices
from ska.server.store.groups import Groups
from ska.server.store.links import Links
from ska.server.store.notices import Notices
from ska.server.store.rejoins import Rejoins
from ska.server.store.rows import INVITED, REVOKED, DeviceRow, MetaRow, StorageKeyRow, WrapKeyRow
from ska.server.store.sealing import StorageKeys
from ska.server.store.tables import (
    CLAIMS,
    META,
    READINGS,
    REPORTS,
    DamagedRecord,
    LostRace,
    Rows,
    Session,
)
from ska.server.store.wrap_keys import WrapKeys
from ska.server.vault import KeyLost, Releaser

_BATCH = 1000


class Records:
    def __init__(self, session: Session, vault: Releaser, released: dict[int, Secret]) -> None:
        self.session = session
        self.decisions = Decisions(session)
        self.storage_keys = StorageKeys(session, vault, released)
        self.wrap_keys = WrapKeys(session)
        self.devices = Devices(session, self.storage_keys)
        self.links = Links(session, self.storage_keys)
        self.audit = Audit(session)
        self.rejoins = Rejoins(session, self.storage_keys)
        self.cards = Cards(session)
        self.groups = Groups(session)
        self.notices = Notices(session.cursor)
        self.reports = Rows(session, REPORTS)
        self.claims = Rows(session, CLAIMS)
        self.readings = Rows(session, READINGS)

    def raise_request_limit(self, limit: int) -> None:
        row = self.decisions.meta(lock=True)
        self.decisions.change_meta(row, row._replace(request_limit=max(limit, row.request_limit)))

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Undo what the block has written if it is refused, and leave the transaction open."""
        self.session.cursor.execute("SAVEPOINT attempt")
        try:
            yield
        except SkaError as error:
            if isinstance(error, DamagedRecord) or not isinstance(error, StoreUnavailable):
                self.session.cursor.execute("ROLLBACK TO SAVEPOINT attempt")
            raise

    def revoke(self, device: DeviceRow, now: int) -> None:
        """This needs no vault. `erase_revoked` drops the keys afterwards."""
        self.devices.rows.replace(device, device._replace(status=REVOKED))
        self.announce_revocation(device, now)

    def erase_revoked(self, now: int | None = None) -> None:
        """Drop the keys of revoked rows. With `now`, also note when they ended."""
        where = f"status = '{REVOKED}' AND ended IS NULL"
        for page in self.devices.rows.pages(where):
            for row in (row for row, sound, _ in page if sound):
                self.devices.erase(row, now)

    def make_way(self, successor: DeviceRow, now: int) -> None:
        """Revoke the holder of a name, for the device that replaces it."""
        if old := self.devices.named(successor.name, lock=True):
            self.revoke(old, now)
            self.audit.add(now, "replaced", old.name, f"fingerprint {old.fingerprint.hex()}")

    def announce_revocation(self, device: DeviceRow, now: int) -> None:
        """All of a revocation but the device's own row. It needs no vault."""
        self.decisions.add(now, REVOCATION, device)
        for invite in self.devices.invited_by(device.id):
            self.revoke(invite, now)
            self.audit.add(now, "invite voided", invite.name, f"as {device.name} is revoked")
        peers = self.links.peers_of(device.id)
        self.links.drop_of(device.id)
        self.rejoins.drop_of(device.id)
        self.reports.remove_where("device = ?", device.id)
        self.claims.remove_where("device = ?", device.id)
        self.notices.add([(device.id, notices.OWN), *((peer, device.name) for peer, _ in peers)])

    def void(self, invite: DeviceRow, now: int) -> bool:
        """Cancel an invite that may be spent. Return whether it was still open."""
        self.devices.erase(invite)
        if is_open := invite.invite_expires > now:
            self.audit.add(now, "invite voided", invite.name)
        return is_open

    def has_revoked_keys(self, name: str, fingerprint: bytes) -> bool:
        # 0.1 left rows and no decisions.
        rows = self.devices.revoked_as(name)
        found = any(row.fingerprint == fingerprint for row in rows)
        return found or self.decisions.has_revoked_keys(name, fingerprint)

    def count_reports(self, device_id: bytes) -> int:
        return self.reports.count("device = ?", device_id)

    def date_endings(self, latest: int) -> None:
        """Say when rows ended, and bring back any such time that a wrong clock put far ahead."""
        self.erase_revoked(latest)
        ahead = f"status = '{REVOKED}' AND ended > ? LIMIT {_BATCH}"
        for row, sound, _ in self.devices.rows.survey(ahead, latest):
            if sound:
                self.devices.rows.replace(row, row._replace(ended=latest))
        for rows in self._key_tables():
            for row, sound, _ in rows.survey("retired > ?", latest + MAX_LIFETIME):
                if sound:
                    rows.replace(row, row._replace(retired=latest))

    def revoke_silent(self, past: int, now: int) -> None:
        self.decisions.meta(lock=True)
        for row in self.devices.silent_since(past):
            self.revoke(row, now)
            self.audit.add(now, "revoked", row.name, "as it has been silent for too long")

    def drop_ended(self, before: int, now: int) -> None:
        """Erase revoked devices and expired invites. Their decisions stay."""
        devices = self.devices.rows
        ended = devices.survey(f"status = '{REVOKED}' AND ended < ? LIMIT {_BATCH}", before)
        ended += devices.survey(
            f"status = '{INVITED}' AND invite_expires < ? LIMIT {_BATCH}", before
        )
        for row in (row for row, sound, _ in ended if sound):
            if row.keyed and not self.decisions.has_revoked(row.id):
                self.decisions.add(now, REVOCATION, row)
            devices.remove(row)
            self.devices.identities.remove_where("device = ?", row.id)
            self.notices.clear_all(row.id)
            self.cards.drop_of(row)
            self.audit.add(now, "record erased" if row.keyed else "invite erased", row.name)
        self.rejoins.rows.remove_where("asked < ?", before)

    def due_keys(self, past: int, backup_seconds: int) -> list[WrapKeyRow | StorageKeyRow]:
        """Return the retired keys that no open invite, record or backup needs any more.

        `past` is a time that has surely come.
        """
        due: list[WrapKeyRow | StorageKeyRow] = []
        for wrap, sound, _ in self.wrap_keys.rows.survey("retired < ?", past):
            if sound and not self.devices.has_open_invite(past, wrap.retired or 0):
                due.append(wrap)
        for key, sound, _ in self.storage_keys.rows.survey("retired < ?", past - backup_seconds):
            sealed = self.devices.rows, self.links.rows, self.rejoins.rows
            if sound and not any(rows.any("generation = ?", key.generation) for rows in sealed):
                due.append(key)
        return due

    def forget_key(self, row: WrapKeyRow | StorageKeyRow, now: int) -> None:
        if isinstance(row, WrapKeyRow):
            self.wrap_keys.rows.remove(row)
            self.audit.add(now, "key erased", "", f"a wrap key for {row.kem}")
        else:
            self.storage_keys.rows.remove(row)
            self.audit.add(now, "key erased", "", "a storage key")

    def check_unmoved(self, pointer: bytes) -> None:
        """New keys are of no use unless the keystone is still where it was when they were made."""
        if self.decisions.meta(lock=True).keystone != pointer:
            raise KeyLost("the keys have just moved to another vault; run the command again")

    def check_keys(self) -> None:
        for rows in self._key_tables():
            if not all(each.sound for each in rows.survey()):
                raise DamagedRecord(
                    "a key's record in the store is damaged or was planted, and is ignored; "
                    "run `ska rotate`, or if that fails `ska restore`"
                )

    def drop_damaged_keys(self, now: int) -> None:
        """The vault's keys stay, as nothing says truly which one such a row means."""
        for rows in self._key_tables():
            for row, sound, _ in rows.survey():
                if not sound:
                    rows.remove(row)
                    self.audit.add(now, "damaged record", "", "of a key; dropped")

    def _key_tables(self) -> list[Rows[Any]]:
        return [self.storage_keys.rows, self.wrap_keys.rows]


def has_changed_heading(database: Database, row_key: Secret, ours: Callable[[], bytes]) -> bool:
    """Whether the tag shows that another format or deployment in the first record is damage."""
    if database.columns(META.name) != [*MetaRow._fields, "tag"]:
        return False
    with database.reading() as cursor:
        rows = Rows(Session(cursor, row_key, ""), META)
        return any(
            rows.check(row._replace(format=schema.FORMAT, deployment=ours()), tag).sound
            for row, sound, tag in rows.survey()
            if not sound
        )


class Store:
    """Thread-safe. `row_key` authenticates the rows, and the vault's keys seal their secrets."""

    def __init__(self, database: Database, row_key: Secret, vault: Releaser) -> None:
        self.database = database
        self._row_key = row_key
        self._vault = vault
        self._released: dict[int, Secret] = {}

    def reading(self) -> AbstractContextManager[Records]:
        return self._records(self.database.reading())

    def snapshot(self) -> AbstractContextManager[Records]:
        return self._records(self.database.snapshot())

    def writing(self) -> AbstractContextManager[Records]:
        return self._records(self.database.writing())

    @contextmanager
    def exclusive(self) -> Iterator[Records]:
        """A transaction with no other writer, on a store that has all its tables."""
        with self.database.exclusive(schema.TABLES) as cursor:
            schema.create(self.database, cursor)
            yield self.on(cursor)

    def on(self, cursor: Cursor) -> Records:
        session = Session(cursor, self._row_key, self.database.locking)
        return Records(session, self._vault, self._released)

    def transact[T](self, work: Callable[[Records], T]) -> T:
        """Run `work` in a transaction, again whenever it loses a race."""
        while True:
            with suppress(LostRace), self.writing() as records:
                return work(records)

    def decide[T](self, work: Callable[[Records], T]) -> T:
        """`transact`, for a change that nobody would make good if the journal lost it."""
        result = self.transact(work)
        self.database.flush()
        return result

    def repeat(self, device: DeviceRow) -> bytes:
        """Return the stored reply, once a synchronous standby has it too.

        After its restart, a primary shows commits that the standby lacks. Locking a row is a
        write, whose commit waits for all earlier ones.
        """
        with self.writing() as records:
            records.devices.get(device.id, lock=True)
        return device.last_reply

    def unlock(self) -> None:
        """Get the current storage key now, so that no transaction has to wait for the vault."""
        with self.reading() as records:
            records.storage_keys.key(records.storage_keys.current().generation)

    def check_writable(self) -> None:
        self.database.check_ready()
        with self.writing() as records:
            records.raise_request_limit(0)

    def reseal(self) -> int:
        """Bring every sound record under the current storage key, and return how many were not."""
        count = 0
        with self.reading() as reader:
            keys, generation = reader.storage_keys, reader.storage_keys.current().generation
            tables: list[tuple[Callable[[Records], Rows[Any]], int]] = [
                (lambda records: records.devices.rows, 1),
                (lambda records: records.links.rows, 3),
                (lambda records: records.rejoins.rows, 2),
            ]
            for rows_of, width in tables:
                for page in rows_of(reader).pages("generation NOT IN (0, ?)", generation):
                    changes = []
                    for row in (row for row, sound, _ in page if sound):
                        secrets = keys.unseal(row[:width], row.generation, row.secrets)
                        _, sealed = keys.seal(row[:width], secrets, generation)
                        changes.append((row, row._replace(generation=generation, secrets=sealed)))
                    with self.writing() as writer:
                        for change in changes:
                            # Whoever changed a row since it was read has sealed it afresh.
                            with suppress(LostRace):
                                rows_of(writer).replace(*change)
                                count += 1
        self.database.flush()
        return count

    @contextmanager
    def _records(self, opened: AbstractContextManager[Cursor]) -> Iterator[Records]:
        with opened as cursor:
            yield self.on(cursor)
