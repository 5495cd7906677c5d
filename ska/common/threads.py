"""Blocking work for an event loop. Its threads are daemons: work that hangs holds up no exit."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

# Anyone who reaches a metrics port can ask for a health check, so it is not had at any rate.
_PAUSE_SECONDS = 0.02


def in_thread(work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> "asyncio.Future[T]":
    """Unlike a pool's, the thread waits for no other. The caller bounds how many there are."""
    return _start(lambda: work(*args, **kwargs), 0)


class Shared(Generic[T]):
    """Blocking work that runs once for all who ask at the same time, and so takes one thread."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._work = work
        self._running: asyncio.Future[T] | None = None

    async def result(self, patience: float) -> T:
        if not self._running or self._running.done():
            self._running = _start(self._work, _PAUSE_SECONDS)
        return await asyncio.wait_for(asyncio.shield(self._running), patience)


def _start(work: Callable[[], T], delay: float) -> "asyncio.Future[T]":
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    thread = threading.Timer(delay, run)
    thread.daemon = True
    thread.start()
    return asyncio.wrap_future(outcome)
