"""Blocking work for an event loop. Its threads are daemons: work that hangs holds up no exit."""

import asyncio
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue

# Anyone who reaches a metrics port can ask for a health check, so it is not had at any rate.
_PAUSE_SECONDS = 0.02
# Starting a thread costs more than a key does, so one that is done waits this long for more work.
_LINGER_SECONDS = 0.1

_Inbox = SimpleQueue[Callable[[Callable[[], None]], None]]

_idle: list[_Inbox] = []
os.register_at_fork(after_in_child=_idle.clear)


def in_thread[**P, T](work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> asyncio.Future[T]:
    """Unlike in a pool, the work waits for no other. The caller bounds how much there is."""
    loop = asyncio.get_running_loop()
    future: asyncio.Future[T] = loop.create_future()

    def settle(outcome: Callable[[], None]) -> None:
        if not future.cancelled():
            outcome()

    def run(on_done: Callable[[], None]) -> None:
        try:
            outcome = partial(future.set_result, work(*args, **kwargs))
        except Exception as error:
            outcome = partial(future.set_exception, error)
        on_done()
        with suppress(RuntimeError):  # The loop has ended.
            loop.call_soon_threadsafe(settle, outcome)

    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        threading.Thread(target=_serve, args=(inbox,), daemon=True).start()
    inbox.put(run)
    return future


def _serve(inbox: _Inbox) -> None:
    on_done = partial(_idle.append, inbox)
    inbox.get()(on_done)
    while True:
        try:
            inbox.get(timeout=_LINGER_SECONDS)(on_done)
        except Empty:
            # If it is no longer listed, work is on its way.
            with suppress(ValueError):
                return _idle.remove(inbox)


class Shared[T]:
    """Blocking work that runs once for all who ask at the same time, and so takes one thread."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._work = work
        self._running: asyncio.Future[T] | None = None

    async def result(self, patience: float) -> T:
        if not self._running or self._running.done():
            self._running = in_thread(self._after_a_pause)
        return await asyncio.wait_for(asyncio.shield(self._running), patience)

    def _after_a_pause(self) -> T:
        time.sleep(_PAUSE_SECONDS)
        return self._work()
