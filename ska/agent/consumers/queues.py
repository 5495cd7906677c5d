"""Taking keys from the device, without blocking the event loop and with a bound on threads.

Requests that gather while their queue writes share its next durable write. A queue is for one peer
and one set of links, so a call to the key server holds up no other.
"""

import asyncio
import itertools
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from typing import NamedTuple

from ska.agent.links import WAIT_SECONDS
from ska.common.threads import in_thread
from ska.errors import KeyUnavailable, Unavailable
from ska.protocol.tree import MAX_BATCH, SessionKey

MAX_PER_REQUEST = 1024
MAX_NEW_QUEUES = 128
"""Those that have yet to give a key. Each may hold a thread while the key server is slow."""
MAX_THREADS = 2 * MAX_NEW_QUEUES
_MAX_KNOWN_QUEUES = 100_000

Take = Callable[[list[str]], list[SessionKey]]
Outcome = list[SessionKey] | Exception


class Threads:
    """At most `most` at a time. Work that finds none free in time is never begun."""

    def __init__(self, most: int) -> None:
        self._free = asyncio.Semaphore(most)

    async def run[T](self, work: Callable[..., T], *args: object) -> T:
        # A client that hangs up does not end the thread, so it must not free its place.
        return await asyncio.shield(await self.start(work, *args))

    async def start[T](self, work: Callable[..., T], *args: object) -> asyncio.Future[T]:
        try:
            async with asyncio.timeout(WAIT_SECONDS) if self._free.locked() else nullcontext():
                await self._free.acquire()
        except TimeoutError:
            raise Unavailable("too many requests are waiting; see /health, and try again") from None
        running = in_thread(work, *args)
        running.add_done_callback(lambda _: self._free.release())
        return running


class _Request(NamedTuple):
    items: Sequence[str]
    """One for each key: its id, or nothing if it is yet to be issued."""
    future: asyncio.Future[list[SessionKey]]


class Queues:
    def __init__(self) -> None:
        self._waiting: dict[Hashable, list[_Request]] = {}
        self._known: set[int] = set()
        self._new: set[Hashable] = set()
        self._threads = Threads(MAX_THREADS)
        self._tasks: set[asyncio.Task[None]] = set()

    async def join(self, queue: Hashable, take: Take, items: Sequence[str]) -> list[SessionKey]:
        if queue not in self._waiting:
            if hash(queue) not in self._known:
                if len(self._new) >= MAX_NEW_QUEUES:
                    raise Unavailable("too many requests wait for the key server; try again later")
                self._new.add(queue)
            self._waiting[queue] = []
            task = asyncio.create_task(self._drain(queue, take))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        request = _Request(items, asyncio.get_running_loop().create_future())
        self._waiting[queue].append(request)
        return await request.future

    async def _drain(self, queue: Hashable, take: Take) -> None:
        waiting = self._waiting[queue]
        while waiting:
            most = MAX_BATCH // MAX_PER_REQUEST
            # A client that has hung up costs no key.
            batch = [request for request in waiting[:most] if not request.future.cancelled()]
            del waiting[:most]
            if not batch:
                continue
            try:
                running = await self._threads.start(_serve, take, [each.items for each in batch])
                outcomes = await running
            except Exception as error:
                outcomes = [error] * len(batch)
            if isinstance(outcomes[-1], Unavailable):
                # Those behind would each wait as long again, for the same lock or server.
                batch += waiting
                outcomes += outcomes[-1:] * len(waiting)
                waiting.clear()
            for request, outcome in zip(batch, outcomes, strict=True):
                _settle(request, outcome)
            if queue in self._new and any(isinstance(each, list) for each in outcomes):
                if len(self._known) >= _MAX_KNOWN_QUEUES:
                    self._known.clear()
                self._known.add(hash(queue))
                self._new.discard(queue)
        del self._waiting[queue]
        self._new.discard(queue)


def _settle(request: _Request, outcome: Outcome) -> None:
    if request.future.cancelled():
        return
    if isinstance(outcome, Exception):
        request.future.set_exception(outcome)
    else:
        request.future.set_result(outcome)


def _serve(take: Take, requests: list[Sequence[str]]) -> list[Outcome]:
    try:
        keys = iter(take([item for items in requests for item in items]))
        return [list(itertools.islice(keys, len(items))) for items in requests]
    except KeyUnavailable as error:
        if len(requests) == 1:
            return [error]
    except Exception as error:
        return [error] * len(requests)
    # Nothing was consumed. Halving finds the bad request in few writes, and it fails alone.
    half = len(requests) // 2
    return _serve(take, requests[:half]) + _serve(take, requests[half:])
