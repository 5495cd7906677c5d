"""The audit log."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

from ska.protocol.encoding import printable
from ska.server.store.rows import EventRow
from ska.server.store.tables import AUDIT, Checked, Rows, Session

DAMAGED = "damaged event"
_PAGE = 1000

_actor: ContextVar[tuple[str, str] | None] = ContextVar("actor", default=None)


@contextmanager
def acting(who: str, origin: str) -> Iterator[None]:
    """Name who causes the events of this thread. Else it is the user who runs the process."""
    token = _actor.set((who, origin))
    try:
        yield
    finally:
        _actor.reset(token)


@cache
def _local_user() -> tuple[str, str]:
    import pwd

    try:
        user = pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        user = str(os.getuid())
    if invoker := os.environ.get("SUDO_USER"):
        user = f"{invoker} as {user}"
    return printable(user[:100]), printable(f"shell on {os.uname().nodename}")


def event(now: int, name: str, device: str = "", detail: str = "") -> EventRow:
    who, origin = _actor.get() or _local_user()
    return EventRow(0, now, name, device, detail, actor=who or device, origin=origin)


class Audit:
    def __init__(self, session: Session) -> None:
        self.rows = Rows(session, AUDIT)
        self._cursor = session.cursor

    def add(self, now: int, name: str, device: str = "", detail: str = "") -> None:
        self.rows.add(event(now, name, device, detail))

    def add_repeatable(self, now: int, name: str, device: str, detail: str = "") -> None:
        """Count what a device can cause at will in one row an hour, so that it cannot flood."""
        row = event(now, name, device, detail)._replace(hour=now // 3600)
        repeat = "UPDATE audit SET times = times + 1 WHERE device = ? AND event = ? AND hour = ?"
        # In this order, as on PostgreSQL even an insert that conflicts uses up an id.
        if not (self._cursor.execute(repeat, device, name, row.hour) or self.rows.add(row)):
            self._cursor.execute(repeat, device, name, row.hour)

    def page(self, after: int, last: int | None, device: str) -> list[EventRow]:
        """Return events in order, from `after` or from the `last` ones. A damaged one says so."""
        where, about = ("device = ?", [device]) if device else ("TRUE", [])
        start = after if last is None else self._last_beyond(last, where, *about)
        found = self.rows.survey(f"id > ? AND {where} ORDER BY id LIMIT {_PAGE}", start, *about)
        return list(map(_shown, found))

    def pages(self) -> Iterator[list[EventRow]]:
        return (list(map(_shown, page)) for page in self.rows.pages())

    def surplus(self, most: int) -> int:
        """Return the id up to which events must go for `most` to be left, or 0."""
        first, last = self.rows.scalar("MIN(id)"), self.rows.scalar("MAX(id)")
        # Then count rows, not ids, of which PostgreSQL spends one on each lost race.
        return 0 if last is None or last - first < most else self._last_beyond(most, "TRUE")

    def drop_through(self, event_id: int) -> None:
        self.rows.remove_where("id <= ?", event_id)

    def merge(self, pages: Iterable[list[EventRow]]) -> None:
        """Add events that were lost. Ids order the log, so those from then on get new ones."""
        had_events, times = self.rows.any("TRUE"), []
        for page in pages:
            self.rows.add(*page)
            times.append(min(row.at for row in page))
        if had_events and times:
            moved = self.rows.scalar("MAX(id)"), min(times)
            columns = "at, event, device, detail, times, actor, origin, tag"
            select = f"SELECT {columns} FROM audit WHERE id <= ? AND at >= ? ORDER BY at, id"
            self._cursor.execute(f"INSERT INTO audit ({columns}) {select}", *moved)
            self.rows.remove_where("id <= ? AND at >= ?", *moved)

    def _last_beyond(self, count: int, where: str, *values: object) -> int:
        order = "ORDER BY id DESC LIMIT 1 OFFSET ?"
        return int(self.rows.scalar("id", f"{where} {order}", *values, count) or 0)


def _shown(found: Checked[EventRow]) -> EventRow:
    row = found.row
    if found.sound and isinstance(row.times, int) and row.times > 0:
        return row
    return EventRow(row.id, 0, DAMAGED, "", "this row is not as the key server wrote it")
