"""Bringing the store back from a backup, whether it is sound, damaged, empty or gone."""

import os
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ska.common import files
from ska.common.clock import SYSTEM, Clock
from ska.common.files import Locked, StrPath
from ska.errors import InputError, SkaError, StorageError
from ska.server import config, directory, keystone
from ska.server.admin import backup_file
from ska.server.admin.backup_file import Reader, Summary
from ska.server.admin.differences import Differences
from ska.server.admin.facade import Server
from ska.server.admin.keys import NewKeys
from ska.server.admin.merging import Merge
from ska.server.config import Config
from ska.server.keystone import Keystone
from ska.server.store import migrations, salvage, schema, sqlite
from ska.server.store.database import Database
from ska.server.store.records import Records, Store
from ska.server.store.rows import ACTIVE, REVOKED, SUSPENDED, MetaRow, StorageKeyRow
from ska.server.vault import KeyLost, Vault

_STAGING = f"{sqlite.FOLDER}.new"


class Restored(NamedTuple):
    backup_created_at: int
    active: int
    suspended: int
    revoked: int
    invites_voided: int
    links_voided: int
    damaged_records: int
    set_aside: str | None
    """The folder that now holds the damaged SQLite store."""


def check(path: StrPath, file: StrPath) -> Summary:
    """Prove that a backup is whole, is this server's, and opens with its vault."""
    with _opened(Path(path).absolute(), file) as (_, _, source):
        summary, damaged = source.verify()
    if damaged:
        raise InputError(
            f"{file} is whole, but {len(damaged)} of its devices, such as {damaged[0]}, were "
            "damaged when it was made, and a restore leaves them out; use an earlier backup"
        )
    return summary


def restore(path: StrPath, file: StrPath, *, clock: Clock = SYSTEM) -> Restored:
    """Restore all or nothing. `ska serve` may be running."""
    path = Path(path).absolute()
    pointer = directory.read_pointer(path, config.load(path))
    with _opened(path, file) as (settings, vault, source):
        source.verify()
        # The backup's keys may have been retired since, so all are replaced.
        keys = NewKeys.make(vault, source.header.kems.split())
        try:
            job = _Job(path, settings, vault, source, keys, int(clock.now()))
        except SkaError:
            keys.discard(vault)
            raise
        try:
            with Locked(path):
                if pointer and directory.read_pointer(path, settings) not in (pointer, None):
                    raise KeyLost("the keys have just moved to another vault; restore again")
                restored = job.run()
        except BaseException:
            if not job.may_have_committed:
                with suppress(SkaError):
                    keys.discard(vault)
            raise
        keystone.write_note(path, job.keystone.note)
        with closing(directory.open_database(path, settings)) as db:
            try:
                Store(db, job.keystone.note.row_key, vault).reseal()
            except SkaError as error:
                raise StorageError(
                    f"the store is restored, but run `ska rotate` once this is mended: {error}"
                ) from None
    return restored


def confirm(server: Server, wanted: Iterable[str] | None = None) -> list[str]:
    """Admit the named suspended or waiting devices, all or none, and end a halt.

    Without names, admit every one that needs no confirming by name.
    """
    return server.confirm(wanted)


@contextmanager
def _opened(path: Path, file: StrPath) -> Iterator[tuple[Config, Vault, Reader]]:
    settings = directory.with_vault_in_use(path, config.load(path))
    with ExitStack() as stack:
        vault = stack.enter_context(closing(directory.open_vault(path, settings)))
        try:
            stream = stack.enter_context(open(file, "rb"))
        except OSError as error:
            raise InputError(f"cannot read {file}: {error.strerror}; check the path") from None
        if not stream.seekable():
            raise InputError(f"{file} is a pipe, and a backup is read twice; save it to a file")
        deployment, key = directory.read_deployment(path), backup_file.header_key(path)
        listed = partial(_listed_key, path, settings, vault)
        source = Reader(stream, str(file), deployment, key, vault, listed)
        yield settings, vault, source


def _listed_key(
    path: Path, settings: Config, vault: Vault, generation: int
) -> StorageKeyRow | None:
    with suppress(SkaError), closing(directory.open_database(path, settings)) as db:
        if note := keystone.read_note(path):
            with Store(db, note.row_key, vault).reading() as records:
                return records.storage_keys.rows.get(generation)
    return None


class _Job:
    def __init__(
        self, path: Path, settings: Config, vault: Vault, source: Reader, keys: NewKeys, now: int
    ) -> None:
        self._path = path
        self._settings = settings
        self._vault = vault
        self._trusted = not keystone.has_note(path)
        self._source = source
        self._keys = keys
        self._now = now
        self.may_have_committed = False
        self.keystone = self._find_keystone()
        self._row_key = self.keystone.note.row_key

    def _find_keystone(self) -> Keystone:
        """Take the one in use, or else the backup's, which goes into the vault again if need be."""
        note, saved = keystone.read_note(self._path), self._source.keystone()
        in_store = directory.read_pointer(self._path, self._settings)
        key = directory.check_key(self._path)
        for pointer in filter(
            None, (note and note.pointer, in_store, saved and saved.keystone.pointer)
        ):
            with suppress(KeyLost, StorageError):
                return Keystone.release(self._vault, key, pointer)
        return Keystone.make(self._vault, key, saved.keystone.secret if saved else None)

    def run(self) -> Restored:
        folder = self._path / sqlite.FOLDER
        if not folder.exists():
            # A run that was killed between its two renames has left the only whole store.
            with suppress(FileNotFoundError):
                os.rename(self._path / _STAGING, folder)
        if self._settings.database or salvage.is_sound(folder / sqlite.FILE):
            with closing(directory.open_database(self._path, self._settings)) as db:
                if heading := directory.read_heading(self._path, db):
                    directory.check_deployment(self._path, heading.deployment)
                if heading or migrations.is_untagged(db):
                    migrations.migrate(
                        db, self._row_key, self.keystone.pointer, trusted=self._trusted
                    )
                return self._merge(db)
        files.make_directory(folder)
        files.give_to_owner(folder)
        # This is the lock of every writer, so the damaged store takes no change from here on.
        with Locked(folder):
            return self._rebuild(folder)

    def _rebuild(self, folder: Path) -> Restored:
        staging = self._path / _STAGING
        shutil.rmtree(staging, ignore_errors=True)
        try:
            files.make_directory(staging)
            files.create(staging / sqlite.FILE, b"")
            files.give_to_owner(staging)
            files.give_to_owner(staging / sqlite.FILE)
            with closing(sqlite.Sqlite(staging / sqlite.FILE)) as db:
                restored = self._merge(db, folder / sqlite.FILE)
            aside = None
            if os.listdir(folder):
                stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(self._now))
                aside = folder.with_name(f"{folder.name}.damaged-{stamp}-{os.urandom(2).hex()}")
                os.rename(folder, aside)
            os.rename(staging, folder)
            files.sync_directory(self._path)
        except OSError as error:
            raise files.failure("replace", folder, error) from None
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        return restored._replace(set_aside=str(aside) if aside else None)

    def _merge(self, db: Database, damaged: Path | None = None) -> Restored:
        header, now = self._source.header, self._now
        store = Store(db, self._row_key, self._vault)
        found = None if damaged else self._compare(store)
        with store.exclusive() as records:
            if damaged:
                salvage.copy(damaged, records.session, trusted=self._trusted)
            self._claim(records)
            records.drop_damaged_keys(now)
            # Listed, the backup's own key is erased in its time like any other.
            own = StorageKeyRow(header.generation, header.handle, header.protected, now)
            records.storage_keys.rows.add(own)
            self._keys.install(records, now)
            merge = Merge(records, found or self._differences(records), now)
            merge.run()
            counts = records.devices.counts()
            restored = Restored(
                header.created,
                counts[ACTIVE],
                counts[SUSPENDED],
                counts[REVOKED],
                merge.invites_voided,
                merge.links_voided,
                merge.damaged,
                None,
            )
            made = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(header.created))
            records.audit.add(
                now, "restored", "", f"backup of {made}, {restored.suspended} suspended"
            )
            records.decisions.add(now, "restore")
            records.decisions.new_era()
            self.may_have_committed = True
        db.flush()
        return restored

    def _compare(self, store: Store) -> Differences | None:
        """Read ahead, unless the store can serve no call anyway."""
        if not all(map(store.database.columns, schema.TABLES)):
            return None
        with store.reading() as records:
            return self._differences(records).read() if records.decisions.sound_meta() else None

    def _differences(self, records: Records) -> Differences:
        return Differences(records, self._source, self._settings.max_audit_rows)

    def _claim(self, records: Records) -> None:
        """The epoch does not grow: a device may yet show a decision that the backup lacks too."""
        header, saved = self._source.header, self._source.keystone()
        meta = records.decisions.sound_meta() or MetaRow(schema.FORMAT, header.deployment, 0, b"")
        records.decisions.put_meta(
            meta._replace(
                request_limit=max(meta.request_limit, header.request_limit),
                keystone=self.keystone.pointer,
                epoch=max(meta.epoch, saved.epoch if saved else 0),
            )
        )
