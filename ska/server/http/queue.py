"""Threads behind a bounded queue, so that slow work of one kind holds up no other."""

import asyncio
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor

from ska.server.service.throttle import Busy

_THREADS = 4


class Queue:
    def __init__(self, *, crowded: int, share: int) -> None:
        """Once `crowded` jobs wait, no sender gets more than `share` in."""
        self._pool = ThreadPoolExecutor(_THREADS)
        self._crowded, self._share = crowded, share
        self._total = 0
        self._waiting: dict[Hashable, int] = {}

    async def run[T](self, sender: Hashable, work: Callable[[], T]) -> T:
        waiting = self._waiting.get(sender, 0)
        if self._total >= self._crowded and waiting >= self._share:
            raise Busy
        self._total += 1
        self._waiting[sender] = waiting + 1
        job = asyncio.get_running_loop().run_in_executor(self._pool, work)
        job.add_done_callback(lambda _: self._leave(sender))
        # A sender that hangs up keeps its place until the work is done.
        return await asyncio.shield(job)

    def _leave(self, sender: Hashable) -> None:
        self._total -= 1
        if left := self._waiting.pop(sender) - 1:
            self._waiting[sender] = left
