"""What the store needs of a database, and SQLite's way of giving it."""

import os
import sqlite3
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path
from typing import Any, Protocol

from ska.errors import Unavailable
from ska.files import Locked

FOLDER = "store"
FILE = "store.sqlite"

Row = tuple[Any, ...]


class StoreUnavailable(Unavailable):
    """The database is away, full or damaged. Whether a commit under way took is unknown."""


class Cursor(Protocol):
    """Statements mark their parameters with `?`."""

    def query(self, sql: str, *parameters: object) -> list[Row]: ...

    def execute(self, sql: str, *parameters: object) -> int:
        """Return the number of rows changed."""


class Database(Protocol):
    """Thread-safe and blocking. Any failure of the database raises `StoreUnavailable`."""

    types: Mapping[str, str]
    """The names of `blob`, and of `serial`: an integer primary key that counts up."""

    def has_table(self, name: str) -> bool: ...

    def reading(self) -> AbstractContextManager[Cursor]:
        """Each statement sees the latest commit."""

    def snapshot(self) -> AbstractContextManager[Cursor]:
        """All statements see one moment, and hold up no writer."""

    def writing(self) -> AbstractContextManager[Cursor]:
        """One transaction, durable when the block ends. Races go by conditional updates."""

    def close(self) -> None: ...


class _SqliteCursor:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def query(self, sql: str, *parameters: object) -> list[Row]:
        return self._connection.execute(sql, parameters).fetchall()

    def execute(self, sql: str, *parameters: object) -> int:
        return self._connection.execute(sql, parameters).rowcount


class Sqlite:
    def __init__(self, path: Path) -> None:
        """Open a file that exists. SQLite gives its journals the same permissions."""
        self.types: Mapping[str, str] = {"blob": "BLOB", "serial": "INTEGER PRIMARY KEY"}
        self._path = path
        self._idle: list[tuple[int, sqlite3.Connection]] = []
        self._write_lock = threading.Lock()
        with self._failures():
            self._writer_inode, self._writer = self._inode(), self._connect_writer()

    def has_table(self, name: str) -> bool:
        with self.reading() as cursor:
            return bool(cursor.query("SELECT 1 FROM sqlite_master WHERE name = ?", name))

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
        with self._failures(), closing(self._connect()) as connection:
            connection.execute("BEGIN")
            yield _SqliteCursor(connection)

    @contextmanager
    def writing(self) -> Iterator[Cursor]:
        # SQLite's own writers poll and sleep. On a lock, the kernel wakes the next at once.
        with self._write_lock, Locked(self._path.parent), self._failures():
            if (inode := self._inode()) != self._writer_inode:
                old, self._writer, self._writer_inode = self._writer, self._connect_writer(), inode
                old.close()
            with self._writer:
                self._writer.execute("BEGIN IMMEDIATE")
                yield _SqliteCursor(self._writer)

    def close(self) -> None:
        while self._idle:
            self._idle.pop()[1].close()
        self._writer.close()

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
        return sqlite3.connect(
            uri, uri=True, timeout=30, isolation_level=None, check_same_thread=False
        )

    @contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise StoreUnavailable(
                f"cannot use the store {self._path}: {error}; "
                "check its permissions and free space, or restore a backup"
            ) from None
