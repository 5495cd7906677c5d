"""Whole tables, a page at a time, so that memory and transactions stay small."""

from collections.abc import Iterator, Sequence

from ska.server.database import Cursor, Row

PAGE = 200


def pages(
    cursor: Cursor, table: str, columns: str, key: Sequence[str], where: str = "TRUE"
) -> Iterator[list[Row]]:
    """Yield rows in the order of `key`, with which `columns` start. They may change meanwhile."""
    order = ", ".join(key)
    select, rest = f"SELECT {columns} FROM {table} WHERE {where}", f"ORDER BY {order} LIMIT {PAGE}"
    rows = cursor.query(f"{select} {rest}")
    while rows:
        yield rows
        after = f"({order}) > ({marks(key)})"
        rows = cursor.query(f"{select} AND {after} {rest}", *rows[-1][: len(key)])


def insert(cursor: Cursor, table: str, rows: Sequence[Row]) -> None:
    """Insert a page in one statement. `table` may be followed by a list of columns."""
    if rows:
        values = ", ".join([f"({marks(rows[0])})"] * len(rows))
        cursor.execute(f"INSERT INTO {table} VALUES {values}", *(v for row in rows for v in row))


def marks(values: Sequence[object]) -> str:
    return ", ".join("?" * len(values))
