"""Reading and writing authenticated rows.

Every row has a tag: a MAC over its table and its columns, under a key that the store does not hold.
So whoever can only write to the store can delete a row or put an old one back, and no more.
"""

import hmac
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from msgspec import msgpack

from ska.protocol.crypto.secret import Secret
from ska.protocol.crypto.symmetric import mac
from ska.server.store import rows
from ska.server.store.database import Cursor, Row, StoreUnavailable

PAGE = 200


class DamagedRecord(StoreUnavailable):
    """A row is not as the key server wrote it."""


class LostRace(Exception):
    """Another request changed the row first. The transaction is undone; read and try again."""


class Checked[R: NamedTuple](NamedTuple):
    """Unless it is `sound`, a row's fields may be anything, even of another type."""

    row: R
    sound: bool
    tag: bytes


class Table[R: NamedTuple]:
    def __init__(
        self, name: str, row: type[R], key: str, what: str, *, untagged: Sequence[str] = ()
    ) -> None:
        """The row's first fields are its `key`. `what` names one in a message."""
        self.name, self.row, self.key, self.what = name, row, key.split(), what
        self.columns = ", ".join(row._fields)
        self.by_key = " AND ".join(f"{column} = ?" for column in self.key)
        self._tagged = [at for at, column in enumerate(row._fields) if column not in untagged]

    def tag(self, key: Secret, row: R) -> bytes:
        return mac(key, self.name.encode(), msgpack.encode([row[at] for at in self._tagged]))


META = Table("ska_meta", rows.MetaRow, "format", "the first record")
STORAGE_KEYS = Table("storage_keys", rows.StorageKeyRow, "generation", "a storage key's record")
WRAP_KEYS = Table("wrap_keys", rows.WrapKeyRow, "id", "a wrap key's record")
DEVICES = Table("devices", rows.DeviceRow, "id", "a device's record")
IDENTITIES = Table("identities", rows.IdentityRow, "device", "a device's identity")
LINKS = Table("links", rows.LinkRow, "issuer collector id", "a link's record")
DECISIONS = Table("decisions", rows.DecisionRow, "id", "a decision's record")
REJOINS = Table("rejoins", rows.RejoinRow, "device request", "a request to rejoin")
CHARTERS = Table("charters", rows.CharterRow, "number", "the authority's charter")
WARRANTS = Table("warrants", rows.WarrantRow, "id", "a warrant")
RULES = Table("rules", rows.RuleRow, "one other", "a group's rule")
REPORTS = Table("reports", rows.ReportRow, "device peer", "an agent's report")
CLAIMS = Table("claims", rows.ClaimRow, "subject", "a claim to a key")
READINGS = Table("readings", rows.ReadingsRow, "id", "the record of the clock")
# The database numbers the events and counts their repeats. No decision rests on either.
AUDIT = Table("audit", rows.EventRow, "id", "an event", untagged=("id", "hour", "times"))
ALL: Sequence[Table[Any]] = (
    META,
    STORAGE_KEYS,
    WRAP_KEYS,
    DEVICES,
    IDENTITIES,
    LINKS,
    DECISIONS,
    REJOINS,
    CHARTERS,
    WARRANTS,
    RULES,
    REPORTS,
    CLAIMS,
    READINGS,
    AUDIT,
)


class Session(NamedTuple):
    cursor: Cursor
    key: Secret
    locking: str


class Rows[R: NamedTuple]:
    """One table, in one session. A `where` is SQL of this package, never a user's text."""

    def __init__(self, session: Session, table: Table[R]) -> None:
        self._cursor, self._key, self._locking = session
        self._table = table

    def survey(self, where: str = "TRUE", *values: object, lock: bool = False) -> list[Checked[R]]:
        table = self._table
        sql = f"SELECT {table.columns}, tag FROM {table.name} WHERE {where}"
        found = self._cursor.query(sql + self._locking * lock, *values)
        return [self.check(table.row._make(row[:-1]), row[-1]) for row in found]

    def check(self, row: R, tag: object) -> Checked[R]:
        tag = tag if isinstance(tag, bytes) else b""
        return Checked(row, hmac.compare_digest(tag, self._table.tag(self._key, row)), tag)

    def find(self, where: str, *values: object, lock: bool = False) -> R | None:
        for row, sound, _ in self.survey(where, *values, lock=lock):
            if not sound:
                raise self.damaged()
            return row
        return None

    def get(self, *key: object, lock: bool = False) -> R | None:
        return self.find(self._table.by_key, *key, lock=lock)

    def checked(self, *key: object) -> list[Checked[R]]:
        """`get`, for a caller that has a use for a damaged row."""
        return self.survey(self._table.by_key, *key)

    def among(self, keys: Sequence[object]) -> list[R]:
        """Return the sound rows that have these keys, of a table whose key is one column."""
        [column] = self._table.key
        found = self.survey(f"{column} IN ({marks(keys)})", *keys)
        return [row for row, sound, _ in found if sound]

    def pages(
        self, where: str = "TRUE", *values: object, after: Sequence[object] = ()
    ) -> Iterator[list[Checked[R]]]:
        """Keep memory and statements small. Rows may change between two pages.

        A bound on the key goes in `after`: in `where`, SQLite would scan from it for each page.
        """
        key = self._table.key
        order = f"ORDER BY {', '.join(key)} LIMIT {PAGE}"
        beyond = f"AND ({', '.join(key)}) > ({marks(key)})"
        while page := self.survey(f"{where} {beyond if after else ''} {order}", *values, *after):
            yield page
            after = page[-1].row[: len(key)]

    def add(self, *new: R) -> int:
        """Return how many rows went in, as no unique column of theirs was taken."""
        return self.add_tagged([(*row, self._table.tag(self._key, row)) for row in new])

    def add_tagged(self, new: Sequence[Row]) -> int:
        table, added = self._table, 0
        columns = (*table.row._fields, "tag")
        skip = table is AUDIT
        for start in range(0, len(new), PAGE):
            page = [row[skip:] for row in new[start : start + PAGE]]
            added += self._cursor.execute(
                f"INSERT INTO {table.name} ({', '.join(columns[skip:])})"
                f" VALUES {', '.join([f'({marks(page[0])})'] * len(page))} ON CONFLICT DO NOTHING",
                *(value for row in page for value in row),
            )
        return added

    def replace(self, old: R, new: R) -> R:
        """Raise `LostRace` unless the row is still `old`."""
        table = self._table
        changes = {
            at: value for at, was, value in zip(new._fields, old, new, strict=True) if was != value
        }
        changes["tag"] = table.tag(self._key, new)
        if not self._cursor.execute(
            f"UPDATE {table.name} SET {' = ?, '.join(changes)} = ?"
            f" WHERE {table.by_key} AND tag = ?",
            *(*changes.values(), *old[: len(table.key)], table.tag(self._key, old)),
        ):
            raise LostRace
        return new

    def remove(self, row: R) -> None:
        self.remove_where(self._table.by_key, *row[: len(self._table.key)])

    def remove_where(self, where: str, *values: object) -> int:
        return self._cursor.execute(f"DELETE FROM {self._table.name} WHERE {where}", *values)

    def clear(self) -> None:
        """With no WHERE at all, SQLite frees whole pages and visits no row."""
        self._cursor.execute(f"DELETE FROM {self._table.name}")

    def count(self, where: str = "TRUE", *values: object) -> int:
        return int(self.scalar("COUNT(*)", where, *values))

    def any(self, where: str, *values: object) -> bool:
        return self.scalar("1", f"{where} LIMIT 1", *values) is not None

    def scalar(self, what: str, where: str = "TRUE", *values: object) -> Any:
        """No tag vouches for the result."""
        found = self._cursor.query(f"SELECT {what} FROM {self._table.name} WHERE {where}", *values)
        return found[0][0] if found else None

    def damaged(self) -> DamagedRecord:
        return DamagedRecord(
            f"{self._table.what} in the store is damaged or was changed; "
            "run `ska restore` with the latest backup"
        )


def marks(values: Sequence[object]) -> str:
    return ", ".join("?" * len(values))
