"""The audit log."""

from collections.abc import Iterator

from ska.server.store.rows import EventRow
from ska.server.store.tables import AUDIT, Checked, Rows, Session

DAMAGED = "damaged event"


class Audit:
    def __init__(self, session: Session) -> None:
        self.rows = Rows(session, AUDIT)
        self._cursor = session.cursor

    def add(self, now: int, event: str, device: str = "", detail: str = "") -> None:
        self.rows.add(EventRow(0, now, event, device, detail))

    def add_repeatable(self, now: int, event: str, device: str, detail: str = "") -> None:
        """Count what a device can cause at will in one row an hour, so that it cannot flood."""
        row = EventRow(0, now, event, device, detail, now // 3600)
        repeat = "UPDATE audit SET times = times + 1 WHERE device = ? AND event = ? AND hour = ?"
        # In this order, as on PostgreSQL even an insert that conflicts uses up an id.
        if not (self._cursor.execute(repeat, device, event, row.hour) or self.rows.add(row)):
            self._cursor.execute(repeat, device, event, row.hour)

    def pages(self, last: int | None = None, device: str | None = None) -> Iterator[list[EventRow]]:
        """Yield the latest events, oldest first. A damaged one shows as that, and no more."""
        where, about = ("device = ?", [device]) if device else ("TRUE", [])
        start = 0 if last is None else self._last_beyond(last, where, *about)
        for page in self.rows.pages(where, *about, after=[start]):
            yield list(map(_shown, page))

    def surplus(self, most: int) -> int:
        """Return the id up to which events must go for `most` to be left, or 0."""
        first, last = self.rows.scalar("MIN(id)"), self.rows.scalar("MAX(id)")
        # Then count rows, not ids, of which PostgreSQL spends one on each lost race.
        return 0 if last is None or last - first < most else self._last_beyond(most, "TRUE")

    def drop_through(self, event_id: int) -> None:
        self.rows.remove_where("id <= ?", event_id)

    def sort(self) -> None:
        """Ids order the log and decide what it drops first, so make them follow time again."""
        last, columns = self.rows.scalar("MAX(id)"), "at, event, device, detail, times, tag"
        select = f"SELECT {columns} FROM audit ORDER BY at, id"
        self._cursor.execute(f"INSERT INTO audit ({columns}) {select}")
        self.drop_through(last)

    def _last_beyond(self, count: int, where: str, *values: object) -> int:
        order = "ORDER BY id DESC LIMIT 1 OFFSET ?"
        return int(self.rows.scalar("id", f"{where} {order}", *values, count) or 0)


def _shown(found: Checked[EventRow]) -> EventRow:
    row = found.row
    if found.sound and isinstance(row.times, int) and row.times > 0:
        return row
    return EventRow(row.id, 0, DAMAGED, "", "this row is not as the key server wrote it")
