"""Bringing the rows of an older format up to date, in a store or from a backup.

A step takes one row, as a mapping from column to value, from one format to the next. A store is
migrated by copying each row through the steps into today's tables, in one transaction.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ska.errors import Malformed, StorageError
from ska.protocol import identity
from ska.protocol.crypto.secret import Secret
from ska.protocol.scheme import Terms
from ska.protocol.shares import WrapKey
from ska.server.store import rows, schema, tables
from ska.server.store.database import Cursor, Database, Row
from ska.server.store.decisions import Decisions
from ska.server.store.tables import Rows, Session, Table

Named = dict[str, Any]


def _from_1(table: str, row: Named) -> Named:
    if table == "devices":
        # With these names gone, a 0.1 server that still runs fails, and writes no untagged row.
        row["last_request"], row["last_reply"] = row.pop("request_digest"), row.pop("reply")
        row |= {"prekey": 0, "floor": 0, "era": b"", "walk": b"", "version": ""}
        row |= {"synced": None, "wall_clock": None, "ended": None}
        row |= {"role": "device", "prefix": "", "standby": 0, "uses": None, "silence": None}
        row |= {"inviter": b"", "warrants": b"", "signing": b""}
    elif table == "ska_meta":
        # The caller of `migrate` supplies the keystone.
        row |= {"keystone": b"", "era": b"first", "decision": bytes(16), "epoch": 0, "halted": 0}
        row |= {"dismissal": bytes(16), "local_epoch": 0, "distrusted": 0}
    elif table == "identities":
        row |= {"prekey": b"", "attestation": b""}
    elif table == "audit":
        row |= {"actor": "", "origin": ""}
    elif table == "links":
        row |= {"fetched": int(row["collector"] == b""), "prekey": 0}
    return row


STEPS: Mapping[int, Callable[[str, Named], Named]] = {1: _from_1}
"""By the format that each starts from."""


def upgraded[R: NamedTuple](table: Table[R], row: Named, found: int) -> R:
    for step in range(found, schema.FORMAT):
        row = STEPS[step](table.name, row)
    if table is tables.META:
        row["format"] = schema.FORMAT
    return table.row._make(row[column] for column in table.row._fields)


def has_right_types(row: Row) -> bool:
    return all(map(isinstance, row, type(row).__annotations__.values(), strict=True))


def is_consistent(row: Row) -> bool:
    """Whether a row agrees with itself: all that can be asked of one that had no tag."""
    if not has_right_types(row):
        return False
    if isinstance(row, rows.WrapKeyRow):
        return row.id == WrapKey(row.kem, row.public).id
    if isinstance(row, rows.DeviceRow):
        try:
            terms = Terms.decode(row.terms)
        except Malformed:
            return False
        statuses = rows.INVITED, rows.ACTIVE, rows.SUSPENDED, rows.REVOKED
        return (terms.device_id, terms.name) == (row.id, row.name) and row.status in statuses
    return True


def is_untagged(database: Database) -> bool:
    """Whether the tables are of format 1, even if the row that says so is lost."""
    columns = {column for table in schema.TABLES for column in database.columns(table)}
    return bool(columns) and "tag" not in columns


def migrate(database: Database, row_key: Secret, keystone: bytes, *, trusted: bool) -> bool:
    """Return False if another process got there first. Rows that are not `trusted` get no tag."""
    with database.exclusive(schema.TABLES) as cursor:
        sql = "SELECT MIN(format) FROM ska_meta"
        if (found := 1 if is_untagged(database) else cursor.query(sql)[0][0]) == schema.FORMAT:
            return False
        old = {table: columns for table in tables.ALL if (columns := database.columns(table.name))}
        for index in schema.INDEXES:
            cursor.execute(f"DROP INDEX IF EXISTS {index}")
        for table in old:
            cursor.execute(f"ALTER TABLE {table.name} RENAME TO old_{table.name}")
        schema.create(database, cursor)
        session = Session(cursor, row_key, "")
        copier = Copier(session, found, trusted=trusted)
        for table, columns in old.items():
            try:
                copier.copy(table, _pages(cursor, table, columns))
            except KeyError, ValueError:
                raise StorageError(
                    f"the store's table {table.name} does not have the columns of format {found}; "
                    "move the store away or empty its database, then run `ska restore`"
                ) from None
            cursor.execute(f"DROP TABLE old_{table.name}")
        decisions = Decisions(session)
        if meta := decisions.sound_meta():
            decisions.change_meta(meta, meta._replace(keystone=keystone))
    database.flush()
    return True


class Copier:
    """Writes rows of the format `found` into today's empty tables, in the order of `tables.ALL`."""

    def __init__(self, session: Session, found: int, *, trusted: bool) -> None:
        self._session = session
        self._found = found
        self._trusted = trusted
        self._handles: Counter[str] = Counter()

    def copy(self, table: Table[Any], pages: Iterator[list[Named]]) -> None:
        for page in pages:
            new = [upgraded(table, row, self._found) for row in page]
            if self._found == schema.FORMAT:
                tags = [row["tag"] for row in page]
            else:
                tags = [self._tag(table, row) for row in new]
            Rows(self._session, table).add_tagged([(*a, b) for a, b in zip(new, tags, strict=True)])
        if table is tables.WRAP_KEYS and self._found < schema.FORMAT:
            self._disown_doubles()

    def _tag(self, table: Table[Any], row: Any) -> bytes:
        sound = self._trusted and is_consistent(row)
        if sound and table is tables.IDENTITIES:
            owner = Rows(self._session, tables.DEVICES).scalar("fingerprint", "id = ?", row.device)
            sound = owner == identity.fingerprint(row.identity)
        if table in (tables.STORAGE_KEYS, tables.WRAP_KEYS):
            self._handles[row.handle] += 1
        return table.tag(self._session.key, row) if sound else b""

    def _disown_doubles(self) -> None:
        """A retired row that names another row's key would have that key erased."""
        for handle in (handle for handle, count in self._handles.items() if count > 1):
            for table in (tables.STORAGE_KEYS, tables.WRAP_KEYS):
                sql = f"UPDATE {table.name} SET tag = ? WHERE handle = ? AND retired IS NOT NULL"
                self._session.cursor.execute(sql, b"", handle)


def _pages(cursor: Cursor, table: Table[Any], columns: Sequence[str]) -> Iterator[list[Named]]:
    key = ", ".join(table.key)
    select = f"SELECT {', '.join(columns)} FROM old_{table.name}"
    order = f"ORDER BY {key} LIMIT {tables.PAGE}"
    page: list[Row] = cursor.query(f"{select} {order}")
    while page:
        last = [page[-1][columns.index(column)] for column in table.key]
        yield [dict(zip(columns, row, strict=True)) for row in page]
        page = cursor.query(f"{select} WHERE ({key}) > ({tables.marks(last)}) {order}", *last)
