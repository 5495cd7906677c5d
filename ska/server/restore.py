"""Bringing the store back from a backup, whether it is sound, damaged, empty or gone."""

import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from cryptography import x509

from ska import files
from ska.errors import InputError, SkaError, StorageError
from ska.files import Locked, StrPath
from ska.protocol import names
from ska.server import (
    backup,
    config,
    database,
    directory,
    rotation,
    salvage,
    schema,
    tables,
    wrap_keys,
)
from ska.server.api import Server
from ska.server.backup import Reader, Summary
from ska.server.config import Config
from ska.server.database import Cursor, Database, Sqlite
from ska.server.merging import Merge
from ska.server.rotation import NewKeys
from ska.server.sealing import Sealer
from ska.server.store import Records, Store
from ska.server.vault import Vault

_STAGING = f"{database.FOLDER}.new"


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
        return source.verify()


def restore(path: StrPath, file: StrPath) -> Restored:
    """Restore all or nothing. `ska serve` may be running."""
    path = Path(path).absolute()
    with _opened(path, file) as (settings, vault, source):
        source.verify()
        # The backup's keys may have been retired since, so all are replaced.
        keys = NewKeys.make(vault, source.header.kems.split())
        job = _Job(path, settings, vault, source, keys)
        try:
            with Locked(path):
                restored = job.run()
        except BaseException:
            if not job.may_have_committed:
                with suppress(SkaError):
                    keys.discard(vault)
            raise
        with closing(directory.open_database(path, settings)) as db:
            try:
                rotation.reseal(Store(db, vault))
            except SkaError as error:
                raise StorageError(
                    f"the store is restored, but run `ska rotate` once this is mended: {error}"
                ) from None
    return restored


def confirm(server: Server, wanted: Iterable[str] | None = None) -> list[str]:
    """Let the named suspended devices back in, all or none; without names, every one."""
    update = "UPDATE devices SET status = 'active' WHERE status = 'suspended'"
    now = int(time.time())
    with server.store.database.writing() as cursor:
        if wanted is None:
            chosen = sorted(name for (name,) in cursor.query(f"{update} RETURNING name"))
        else:
            chosen = list(dict.fromkeys(map(names.normalise, wanted)))
            for name in chosen:
                if not cursor.execute(f"{update} AND name = ?", name):
                    raise InputError(
                        f"{name} is not suspended, so none was confirmed; see `ska devices`"
                    )
        for start in range(0, len(chosen), tables.PAGE):
            events = [
                (now, "confirmed", name, "", 1) for name in chosen[start : start + tables.PAGE]
            ]
            tables.insert(cursor, f"audit ({backup.EVENT_COLUMNS})", events)
    return chosen


@contextmanager
def _opened(path: Path, file: StrPath) -> Iterator[tuple[Config, Vault, Reader]]:
    settings = config.load(path)
    with ExitStack() as stack:
        vault = stack.enter_context(closing(directory.open_vault(path, settings)))
        try:
            stream = stack.enter_context(open(file, "rb"))
        except OSError as error:
            raise InputError(f"cannot read {file}: {error.strerror}; check the path") from None
        if not stream.seekable():
            raise InputError(f"{file} is a pipe, and a backup is read twice; save it to a file")
        source = Reader(stream, str(file), _deployment(path), backup.header_key(path), vault)
        yield settings, vault, source


def _deployment(path: Path) -> bytes:
    """The store may be gone, but the name of the CA also holds the deployment's id."""
    certificate = x509.load_pem_x509_certificate(directory.open_authority(path).certificate)
    try:
        return bytes.fromhex(certificate.subject.rfc4514_string().removeprefix("CN=SKA "))
    except ValueError:
        raise StorageError(
            f"{path / directory.CA} is not the CA that `ska init` made; put that one back"
        ) from None


class _Job:
    def __init__(
        self, path: Path, settings: Config, vault: Vault, source: Reader, keys: NewKeys
    ) -> None:
        self._path = path
        self._settings = settings
        self._sealer = Sealer(vault)
        self._source = source
        self._keys = keys
        self._now = int(time.time())
        self.may_have_committed = False

    def run(self) -> Restored:
        folder = self._path / database.FOLDER
        if self._settings.database or salvage.is_sound(folder / database.FILE):
            with closing(directory.open_database(self._path, self._settings)) as db:
                return self._merge(db, _exclude_writers if self._settings.database else None)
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
            files.create(staging / database.FILE, b"")
            files.give_to_owner(staging)
            files.give_to_owner(staging / database.FILE)
            with closing(Sqlite(staging / database.FILE)) as db:
                restored = self._merge(db, lambda to: salvage.copy(folder / database.FILE, to))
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

    def _merge(self, db: Database, prepare: Callable[[Cursor], None] | None) -> Restored:
        header, now = self._source.header, self._now
        whole = all(map(db.has_table, schema.TABLES))
        with db.writing() as cursor:
            if not whole:
                schema.create_tables(db, cursor, missing_only=True)
            if prepare:
                prepare(cursor)
            self._claim(cursor)
            # Listed, the backup's own key is erased in its time like any other.
            cursor.execute(
                "INSERT INTO storage_keys VALUES (?, ?, ?, ?) ON CONFLICT (generation)"
                " DO UPDATE SET handle = excluded.handle, protected = excluded.protected",
                *(header.generation, header.handle, header.protected, now),
            )
            self._keys.install(cursor, self._sealer, now)
            merge = Merge(cursor, self._sealer, self._source, now)
            merge.run()
            sql = "SELECT status, COUNT(*) FROM devices GROUP BY status"
            counts: dict[str, int] = dict(cursor.query(sql))
            restored = Restored(
                header.created,
                counts.get(schema.ACTIVE, 0),
                counts.get(schema.SUSPENDED, 0),
                counts.get(schema.REVOKED, 0),
                merge.invites_voided,
                merge.links_voided,
                merge.damaged,
                None,
            )
            made = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(header.created))
            detail = f"backup of {made}, {restored.suspended} suspended"
            Records(cursor, self._sealer).audit(now, "restored", "", detail)
            self.may_have_committed = True
        return restored

    def _claim(self, cursor: Cursor) -> None:
        """Refuse the store of a later SKA or of another server, and mark a new one as ours."""
        header = self._source.header
        if formats := cursor.query("SELECT format FROM ska_meta"):
            schema.check_format(formats[0][0])
            if cursor.query("SELECT deployment FROM ska_meta") != [(header.deployment,)]:
                raise StorageError(
                    "the store belongs to another key server; check `database` in ska.toml, "
                    f"or move the folder {database.FOLDER} away"
                )
        else:
            cursor.execute(
                "INSERT INTO ska_meta VALUES (?, ?, 0)", schema.FORMAT, header.deployment
            )
        wrap_keys.raise_request_limit(cursor, header.request_limit)


def _exclude_writers(cursor: Cursor) -> None:
    """SQLite has one writer anyway. PostgreSQL's tables are taken in the order of other writers."""
    cursor.execute("SET LOCAL idle_in_transaction_session_timeout = 0")
    cursor.execute(f"LOCK TABLE {', '.join(schema.TABLES)} IN EXCLUSIVE MODE")
