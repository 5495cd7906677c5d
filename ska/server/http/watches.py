"""The watches that one worker holds. They take no thread: one task polls the change log for all."""

import asyncio
import logging
import random
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from ska.common.logs import log
from ska.errors import SkaError
from ska.protocol.envelope import WATCH_SECONDS, Status
from ska.server.directory import Directory
from ska.server.service.throttle import Busy

_SHORTEST = 0.8
MEAN_SECONDS = WATCH_SECONDS * (1 + _SHORTEST) / 2
"""How long a watch with no news lasts."""
_POLL_SECONDS = 0.25
# On PostgreSQL, a notice may commit after one with a higher id. So each poll looks this far back.
_LOOKBACK_POLLS = 60
_MAX_EACH = 2


class _Held(NamedTuple):
    sender: bytes
    era: bytes
    """The store's, when the watch found no news."""


class Watches:
    def __init__(self, directory: Directory, limit: int) -> None:
        self.count = 0
        self._directory, self._limit = directory, limit
        self._waiting: dict[bytes, dict[asyncio.Future[Status], _Held]] = {}
        self._polls = deque([(b"", 0)], _LOOKBACK_POLLS)
        """The era and the latest notice at each."""
        self._failure = ""

    @contextmanager
    def hold(self, device_id: bytes, sender: bytes, era: bytes) -> Iterator[asyncio.Future[Status]]:
        """Yield what the watch is to be answered, once the device has news or time is up."""
        held = self._waiting.get(device_id, {})
        mine = [watch for watch, each in held.items() if each.sender == sender]
        if self.count >= self._limit or len(mine) >= 2 * _MAX_EACH:
            raise Busy
        # Earlier ones are likely on connections that died unnoticed.
        for watch in mine[: 1 - _MAX_EACH]:
            _answer(watch, Status.QUIET)
        loop = asyncio.get_running_loop()
        watch = loop.create_future()
        self._waiting.setdefault(device_id, {})[watch] = _Held(sender, era)
        self.count += 1
        # Watches that began together, as after a restart, drift apart.
        seconds = WATCH_SECONDS * random.uniform(_SHORTEST, 1)  # noqa: S311
        timer = loop.call_later(seconds, _answer, watch, Status.QUIET)
        try:
            yield watch
        finally:
            timer.cancel()
            self.count -= 1
            del self._waiting[device_id][watch]
            if not self._waiting[device_id]:
                del self._waiting[device_id]

    async def end(self, grace: float) -> None:
        """Take no more, and have the others answered: the listener does not wait for them."""
        self._limit = 0
        self._wake(self._waiting, Status.QUIET)
        with suppress(TimeoutError):
            async with asyncio.timeout(grace):
                while self.count:
                    await asyncio.sleep(0.01)

    async def poll(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            if not self._waiting:
                continue
            cursor = min(latest for _, latest in self._polls)
            try:
                era, latest, changed = await asyncio.to_thread(self._read, cursor)
            except SkaError as error:
                if str(error) != self._failure:
                    log(str(error), logging.ERROR)
                self._failure = str(error)
                continue
            self._wake(changed, Status.CHANGED)
            # For a while, as a watch may have read the store just before the change.
            if any(earlier != era for earlier, _ in self._polls):
                self._wake_outside(era)
            self._polls.append((era, latest))
            self._failure = ""

    def _read(self, cursor: int) -> tuple[bytes, int, set[bytes]]:
        with self._directory.store.reading() as records:
            era, latest = records.decisions.meta().era, records.notices.latest()
            return era, latest, records.notices.devices_after(cursor)

    def _wake(self, devices: Iterable[bytes], status: Status) -> None:
        for device_id in devices:
            for watch in self._waiting.get(device_id, ()):
                _answer(watch, status)

    def _wake_outside(self, era: bytes) -> None:
        for watches in self._waiting.values():
            for watch, held in watches.items():
                if held.era != era:
                    _answer(watch, Status.CHANGED)


def _answer(watch: asyncio.Future[Status], status: Status) -> None:
    if not watch.done():
        watch.set_result(status)
