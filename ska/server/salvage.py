"""Reading what is left of a damaged SQLite store, without changing it."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

from ska.server import schema, tables
from ska.server.database import Cursor, Row, StoreUnavailable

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


def copy(file: Path, cursor: Cursor) -> None:
    """Copy each row that can be read into the empty tables of a new store."""
    if not file.exists():
        return
    with closing(_connect(file)) as connection:
        connection.text_factory = lambda data: data.decode(errors="replace")
        with suppress(sqlite3.Error):
            # Without this, SQLite reads nothing of a file that is shorter than its header says.
            connection.execute("PRAGMA writable_schema = ON")
        for table in schema.TABLES:
            columns = cursor.query(f"PRAGMA table_info({table})")
            insert = f"INSERT OR IGNORE INTO {table} VALUES ({tables.marks(columns)})"
            for row in _rows(connection, table):
                if len(row) == len(columns) and all(map(_fits, row, columns)):
                    cursor.execute(insert, *row)


def _connect(file: Path) -> sqlite3.Connection:
    return sqlite3.connect(file.as_uri() + "?mode=ro", uri=True, timeout=30)


def _rows(connection: sqlite3.Connection, table: str) -> Iterator[Row]:
    sql = f"SELECT rowid, * FROM {table} WHERE rowid >= ? ORDER BY rowid LIMIT 1"
    start = failures = 0
    while failures < _PROBES_PER_STRIDE * _STRIDES and start < 2**62:
        try:
            row = connection.execute(sql, (start,)).fetchone()
        except (sqlite3.Error, UnicodeError):
            start += 1 << (failures // _PROBES_PER_STRIDE)
            failures += 1
            continue
        if row is None:
            return
        start, failures = max(row[0], start) + 1, 0
        yield row[1:]


def _fits(value: object, column: Row) -> bool:
    return value is None or type(value) is {"TEXT": str, "BLOB": bytes}.get(column[2], int)
