"""The store, and the records that one read or one transaction sees."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, TypeVar

from ska.protocol.crypto.secret import Secret
from ska.server.store import schema
from ska.server.store.audit import Audit
from ska.server.store.database import Cursor, Database
from ska.server.store.devices import Devices
from ska.server.store.links import Links
from ska.server.store.rows import DeviceRow, MetaRow, StorageKeyRow, WrapKeyRow
from ska.server.store.sealing import SETTLING_SECONDS, StorageKeys
from ska.server.store.tables import META, DamagedRecord, LostRace, Rows, Session
from ska.server.store.wrap_keys import WrapKeys
from ska.server.vault import Vault

T = TypeVar("T")


class Records:
    def __init__(self, session: Session, vault: Vault, released: dict[int, Secret]) -> None:
        self.session = session
        self._meta = Rows(session, META)
        self.storage_keys = StorageKeys(session, vault, released)
        self.wrap_keys = WrapKeys(session)
        self.devices = Devices(session, self.storage_keys)
        self.links = Links(session, self.storage_keys)
        self.audit = Audit(session)

    def meta(self, *, lock: bool = False) -> MetaRow:
        """Invites and rotations take turns, by locking this row."""
        if not (row := self._meta.get(schema.FORMAT, lock=lock)):
            raise self._meta.damaged()
        return row

    def claim(self, deployment: bytes, request_limit: int) -> None:
        """Mark the store as this deployment's, whatever it said."""
        limits = [row.request_limit for row, sound, _ in self._meta.survey() if sound]
        self._meta.remove_where("TRUE")
        self._meta.add(MetaRow(schema.FORMAT, deployment, max([request_limit, *limits])))

    def raise_request_limit(self, limit: int) -> None:
        row = self.meta(lock=True)
        self._meta.replace(row, row._replace(request_limit=max(limit, row.request_limit)))

    def revoke(self, device: DeviceRow) -> None:
        self.devices.erase(device)
        # Offers to it can no longer be fetched, and go when they expire.
        self.links.drop_of(device.id)

    def due_keys(self, now: int, backup_seconds: int) -> list[WrapKeyRow | StorageKeyRow]:
        """Return the retired keys that no open invite, record or backup needs any more."""
        due: list[WrapKeyRow | StorageKeyRow] = []
        for wrap, sound, _ in self.wrap_keys.rows.survey("retired IS NOT NULL"):
            if sound and not self.devices.has_open_invite(now, wrap.retired or 0):
                due.append(wrap)
        before = now - max(backup_seconds, SETTLING_SECONDS)
        for key, sound, _ in self.storage_keys.rows.survey("retired < ?", before):
            sealed = self.devices.rows, self.links.rows
            if sound and not any(rows.any("generation = ?", key.generation) for rows in sealed):
                due.append(key)
        return due

    def forget_key(self, row: WrapKeyRow | StorageKeyRow) -> None:
        if isinstance(row, WrapKeyRow):
            self.wrap_keys.rows.remove(row)
        else:
            self.storage_keys.rows.remove(row)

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

    def __init__(self, database: Database, row_key: Secret, vault: Vault) -> None:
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

    def transact(self, work: Callable[[Records], T]) -> T:
        """Run `work` in a transaction, again whenever it loses a race."""
        while True:
            with suppress(LostRace), self.writing() as records:
                return work(records)

    def decide(self, work: Callable[[Records], T]) -> T:
        """`transact`, for a change that nobody would make good if the journal lost it."""
        result = self.transact(work)
        self.database.flush()
        return result

    def unlock(self) -> None:
        """Get the current storage key now, so that no transaction has to wait for the vault."""
        with self.reading() as records:
            records.storage_keys.key(records.storage_keys.current().generation)

    def check_writable(self) -> None:
        self.database.check_space()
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
