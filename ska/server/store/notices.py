"""The change log: for each device, the peers about which it has something to hear.

A notice is only a hint to look at authenticated rows, and so has no tag.
"""

from collections.abc import Iterable, Sequence

from ska.protocol.names import SERVER
from ska.server.store import tables
from ska.server.store.database import Cursor

OWN = SERVER
"""The peer of a notice about the device itself."""


class Notices:
    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor

    def add(self, pairs: Iterable[tuple[bytes, str]]) -> None:
        """Each is a device's id and a peer's name."""
        # A new row with a new id, so that a sync which has read the old one cannot clear it.
        for pair in sorted(set(pairs)):
            self._cursor.execute("DELETE FROM notices WHERE device = ? AND peer = ?", *pair)
            self._cursor.execute("INSERT INTO notices (device, peer) VALUES (?, ?)", *pair)

    def about(self, device: bytes, peers: Sequence[str]) -> list[int]:
        sql = f"SELECT id FROM notices WHERE device = ? AND peer IN ({tables.marks(peers)})"
        return [row[0] for row in self._cursor.query(sql, device, *peers)] if peers else []

    def first(self, device: bytes, count: int) -> list[tuple[int, str]]:
        sql = "SELECT id, peer FROM notices WHERE device = ? LIMIT ?"
        return [(row[0], row[1]) for row in self._cursor.query(sql, device, count)]

    def clear(self, ids: Sequence[int]) -> None:
        if ids:
            self._cursor.execute(f"DELETE FROM notices WHERE id IN ({tables.marks(ids)})", *ids)

    def clear_all(self, device: bytes) -> None:
        self._cursor.execute("DELETE FROM notices WHERE device = ?", device)

    def latest(self) -> int:
        return int(self._cursor.query("SELECT COALESCE(MAX(id), 0) FROM notices")[0][0])

    def devices_after(self, notice_id: int) -> set[bytes]:
        # With DISTINCT, SQLite would read the whole index of devices at each poll.
        sql = "SELECT device FROM notices WHERE id > ?"
        return {row[0] for row in self._cursor.query(sql, notice_id)}
