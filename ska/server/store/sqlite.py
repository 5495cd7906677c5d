"""SQLite's way of giving the store what it needs."""

import os
import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path

from ska.common import files
from ska.server.store.commits import Writer
from ska.server.store.database import Cursor, Row, StoreUnavailable

FOLDER = "store"
FILE = "store.sqlite"


def read_text(data: bytes) -> str:
    """Damaged text then fails its own row's tag, and not the whole query."""
    return data.decode(errors="replace")


class _SqliteCursor:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def query(self, sql: str, *parameters: object) -> list[Row]:
        return self._connection.execute(sql, parameters).fetchall()

    def execute(self, sql: str, *parameters: object) -> int:
        return self._connection.execute(sql, parameters).rowcount


class Sqlite:
    locking = ""

    def __init__(self, path: Path) -> None:
        """Open a file that exists. SQLite gives its journals the same permissions."""
        self.types: Mapping[str, str] = {
            "blob": "BLOB",
            "name": "TEXT",
            "serial": "INTEGER PRIMARY KEY AUTOINCREMENT",
        }
        self._path, self._folder = path, path.parent
        self._idle: list[tuple[int, sqlite3.Connection]] = []
        self._commits = Writer(self._turn)
        with self._failures():
            self._writer_inode, self._writer = self._inode(), self._connect_writer()

    def columns(self, table: str) -> list[str]:
        with self.reading() as cursor:
            return [
                name for (name,) in cursor.query("SELECT name FROM pragma_table_info(?)", table)
            ]

    @contextmanager
    def reading(self) -> Iterator[Cursor]:
        with self._failures():
            inode = self._inode()
            try:
                opened, connection = self._idle.pop()
                while opened != inode:
                    connection.close()
                    opened, connection = self._idle.pop()
            except IndexError:
                connection = self._connect()
            try:
                yield _SqliteCursor(connection)
            finally:
                self._idle.append((inode, connection))

    @contextmanager
    def snapshot(self) -> Iterator[Cursor]:
        # A private copy, as `flush` has to wait for every reader of the file itself.
        with self._failures(), closing(sqlite3.connect("")) as copy:
            with closing(self._connect()) as connection:
                connection.backup(copy)
            copy.text_factory = read_text
            if copy.execute("PRAGMA integrity_check(1)").fetchall() != [("ok",)]:
                raise sqlite3.DatabaseError("it is damaged")
            yield _SqliteCursor(copy)

    @contextmanager
    def writing(self) -> Iterator[Cursor]:
        with self._failures(), self._commits.transaction() as writer:
            yield _SqliteCursor(writer)

    def exclusive(self, tables: Sequence[str]) -> AbstractContextManager[Cursor]:
        return self.writing()

    def flush(self) -> None:
        deadline = time.monotonic() + files.LOCK_SECONDS
        while time.monotonic() < deadline:
            with self._failures(), self._commits.alone() as writer:
                # SQLite's own wait for readers would hold up every writer too.
                writer.execute("PRAGMA busy_timeout = 3")
                try:
                    busy, *_ = writer.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
                finally:
                    writer.execute(f"PRAGMA busy_timeout = {1000 * files.LOCK_SECONDS:.0f}")
            if not busy:
                return
            time.sleep(0.01)
        raise StoreUnavailable(
            f"the change is made, but another program that reads {self._path} keeps it in the "
            "journal; end that program"
        )

    def check_ready(self) -> None:
        files.probe(self._folder)

    def close(self) -> None:
        while self._idle:
            self._idle.pop()[1].close()
        self._writer.close()

    @contextmanager
    def _turn(self, since: float) -> Iterator[sqlite3.Connection]:
        # SQLite's own writers sleep for whole milliseconds between tries. The wait for the other
        # threads counts, or a queue behind a stopped process would wait in turns.
        with files.Locked(self._folder, since + files.LOCK_SECONDS - time.monotonic()):
            if (inode := self._inode()) != self._writer_inode:
                old, self._writer, self._writer_inode = self._writer, self._connect_writer(), inode
                old.close()
            yield self._writer

    def _inode(self) -> int:
        """A restore sets a damaged file aside. Connections to it must then serve no more."""
        try:
            return os.stat(self._path).st_ino
        except OSError as error:
            raise sqlite3.OperationalError(error.strerror) from None

    def _connect_writer(self) -> sqlite3.Connection:
        connection = self._connect()
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA synchronous = FULL")
        connection.execute("PRAGMA secure_delete = ON")
        return connection

    def _connect(self) -> sqlite3.Connection:
        uri = self._path.absolute().as_uri() + "?mode=rw"
        connection = sqlite3.connect(
            uri, uri=True, timeout=files.LOCK_SECONDS, isolation_level=None, check_same_thread=False
        )
        connection.text_factory = read_text
        return connection

    @contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise StoreUnavailable(
                f"cannot use the store {self._path}: {error}; "
                "check its permissions and free space, or restore a backup"
            ) from None
