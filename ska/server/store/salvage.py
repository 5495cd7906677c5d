"""Reading what is left of a damaged SQLite store, without changing it."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path
from typing import Any

from ska.server.store import migrations, schema, tables
from ska.server.store.database import StoreUnavailable
from ska.server.store.migrations import Copier, Named
from ska.server.store.sqlite import read_text
from ska.server.store.tables import Session, Table

_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_IOERR)
# Past a bad page, probe the next row ids one by one, then in strides that keep doubling.
_PROBES_PER_STRIDE = 512
_STRIDES = 32


def is_sound(file: Path) -> bool:
    if not file.exists():
        return False
    try:
        with closing(_connect(file)) as connection:
            return bool(connection.execute("PRAGMA integrity_check(1)").fetchall() == [("ok",)])
    except (sqlite3.Error, UnicodeError) as error:
        code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
        if code in _DAMAGE or code == sqlite3.SQLITE_ERROR:
            return False
        # Such as a file of another user, which must not pass for lost.
        raise StoreUnavailable(
            f"cannot read the store {file}: {error}; check its permissions and free space"
        ) from None


def copy(file: Path, session: Session, *, trusted: bool) -> None:
    """Copy each row that can be read into the empty tables of a new store."""
    if not file.exists():
        return
    with closing(_connect(file)) as connection:
        connection.text_factory = read_text
        with suppress(sqlite3.Error):
            # Without this, SQLite reads nothing of a file that is shorter than its header says.
            connection.execute("PRAGMA writable_schema = ON")
        # The row that gives the format may be among the lost.
        tagged = any("tag" in row for row in islice(_rows(connection, "devices"), 1))
        tagged |= any("tag" in row for row in islice(_rows(connection, "audit"), 1))
        found = schema.FORMAT if tagged else 1
        copier = Copier(session, found, trusted=trusted)
        for table in tables.ALL:
            fitting = (row for row in _rows(connection, table.name) if _fits(table, row, found))
            copier.copy(table, ([row] for row in fitting))


def _connect(file: Path) -> sqlite3.Connection:
    return sqlite3.connect(file.as_uri() + "?mode=ro", uri=True, timeout=30)


def _rows(connection: sqlite3.Connection, table: str) -> Iterator[Named]:
    try:
        connection.execute(f"SELECT * FROM {table} LIMIT 0")
    except sqlite3.Error, UnicodeError:
        return  # Its definition is lost, so no probe would find a row.
    sql = f"SELECT rowid, * FROM {table} WHERE rowid >= ? ORDER BY rowid LIMIT 1"
    start = failures = 0
    while failures < _PROBES_PER_STRIDE * _STRIDES and start < 2**62:
        try:
            found = connection.execute(sql, (start,))
            row = found.fetchone()
        except sqlite3.Error, UnicodeError:
            start += 1 << (failures // _PROBES_PER_STRIDE)
            failures += 1
            continue
        if row is None:
            return
        start, failures = max(row[0], start) + 1, 0
        yield {
            column[0]: value for column, value in zip(found.description[1:], row[1:], strict=True)
        }


def _fits(table: Table[Any], row: Named, found: int) -> bool:
    try:
        new = migrations.upgraded(table, dict(row), found)
    except KeyError:
        return False
    return migrations.has_right_types(new) and isinstance(row.get("tag", found < 2 and b""), bytes)
