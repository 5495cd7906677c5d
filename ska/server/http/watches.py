"""The watches that one worker holds. They take no thread: one task polls the change log for all."""

import asyncio
import logging
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ska.common.logs import log
from ska.errors import SkaError
from ska.server.directory import Directory
from ska.server.service.throttle import Busy

_POLL_SECONDS = 0.25
# On PostgreSQL, a notice may commit after one with a higher id. So each poll looks this far back.
_LOOKBACK_POLLS = 60
_MAX_EACH = 2


class Watches:
    def __init__(self, directory: Directory, limit: int) -> None:
        self.count = 0
        self._directory, self._limit = directory, limit
        self._waiting: dict[bytes, dict[asyncio.Event, bytes]] = {}
        self._cursors: deque[int] = deque([0], _LOOKBACK_POLLS)
        self._era = b""
        self._failure = ""

    @contextmanager
    def hold(self, device_id: bytes, sender: bytes) -> Iterator[asyncio.Event]:
        """Yield an event that is set when the device may have news."""
        mine = [event for event, each in self._waiting.get(device_id, {}).items() if each == sender]
        if self.count >= self._limit or len(mine) >= 2 * _MAX_EACH:
            raise Busy
        # Earlier ones are likely on connections that died unnoticed.
        for event in mine[: 1 - _MAX_EACH]:
            event.set()
        event = asyncio.Event()
        self._waiting.setdefault(device_id, {})[event] = sender
        self.count += 1
        try:
            yield event
        finally:
            self.count -= 1
            del self._waiting[device_id][event]
            if not self._waiting[device_id]:
                del self._waiting[device_id]

    async def end(self, grace: float) -> None:
        """Take no more, and have the others answered: the listener does not wait for them."""
        self._limit = 0
        self._wake(set(self._waiting))
        with suppress(TimeoutError):
            async with asyncio.timeout(grace):
                while self.count:
                    await asyncio.sleep(0.01)

    async def poll(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            if not self._waiting:
                continue
            try:
                era, latest, changed = await asyncio.to_thread(self._read, min(self._cursors))
            except SkaError as error:
                if str(error) != self._failure:
                    log(str(error), logging.ERROR)
                self._failure = str(error)
                continue
            self._cursors.append(latest)
            self._wake(set(self._waiting) if self._era not in (b"", era) else changed)
            self._era, self._failure = era, ""

    def _read(self, cursor: int) -> tuple[bytes, int, set[bytes]]:
        with self._directory.store.reading() as records:
            era, latest = records.decisions.meta().era, records.notices.latest()
            return era, latest, records.notices.devices_after(cursor)

    def _wake(self, devices: set[bytes]) -> None:
        for device_id in devices & self._waiting.keys():
            for event in self._waiting[device_id]:
                event.set()
