"""Which times have surely come, so that nothing is erased on one reading of the clock.

The store keeps the clock's lowest and highest readings for each hour of running time. A time has
surely come once every reading of the last day has been past it.
"""

from typing import NamedTuple

from ska.protocol.structures import pack, unpack
from ska.server.directory import Directory
from ska.server.store.records import Records
from ska.server.store.rows import ReadingsRow

DAY = 86_400
_HOUR = 3600
_STEP_SECONDS = 60


class Reading(NamedTuple):
    """The readings from this running time until the next."""

    running: int
    lowest: int
    highest: int


class Readings(NamedTuple):
    running: int = 0
    hours: tuple[Reading, ...] = ()

    def after(self, seconds: int, now: int) -> Readings:
        running, hours = self.running + seconds, list(self.hours)
        if hours and running - hours[-1].running < _HOUR:
            start, lowest, highest = hours[-1]
            hours[-1] = Reading(start, min(lowest, now), max(highest, now))
        else:
            hours.append(Reading(running, now, now))
        while len(hours) > 1 and hours[1].running <= running - DAY:
            del hours[0]
        return Readings(running, tuple(hours))

    @property
    def surely_past(self) -> int:
        if not self.hours or self.hours[0].running > self.running - DAY:
            return 0
        return min(each.lowest for each in self.hours)

    def downtime(self, now: int) -> int:
        """Return for how long no worker ran, since the oldest of these readings."""
        if not self.hours:
            return 0
        return max(now - self.hours[0].lowest - (self.running - self.hours[0].running), 0)

    def latest(self, now: int) -> int:
        """Return a time that the true one has not passed, unless the clock is slow for a day."""
        return max([now, *(each.highest for each in self.hours)])


def stored(records: Records) -> tuple[ReadingsRow | None, Readings]:
    """A damaged row starts the day again."""
    for row, sound, _ in records.readings.survey():
        if sound:
            return row, unpack(Readings, row.readings)
    return None, Readings()


class Timekeeper:
    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._seen: Readings | None = None
        self._seen_at = 0.0

    def tick(self) -> Readings | None:
        """Return the readings if this worker has moved them on, and so should erase what is due.

        It adds only time in which no other worker has written, so that none counts twice.
        """
        directory, at = self._directory, self._directory.clock.monotonic()
        elapsed = int(at - self._seen_at)
        if self._seen is not None and 0 <= elapsed < _STEP_SECONDS:
            return None
        with directory.store.writing() as records:
            records.decisions.meta(lock=True)
            row, readings = stored(records)
            if is_ours := not row or (readings == self._seen and elapsed > 0):
                readings = readings.after(elapsed if row else 0, max(directory.now(), 0))
                records.readings.remove_where("TRUE")
                records.readings.add(ReadingsRow(1, pack(readings)))
        self._seen, self._seen_at = readings, at
        return readings if is_ours else None
