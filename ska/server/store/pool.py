"""Kept connections to a database."""

import select
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Protocol


class Connection(Protocol):
    def fileno(self) -> int: ...

    def close(self) -> None: ...


class Pool[C: Connection]:
    """Holds as many connections as threads have used at once, so no thread waits for another."""

    def __init__(self, connect: Callable[[], C], reusable: Callable[[C], bool]) -> None:
        self._connect = connect
        self._reusable = reusable
        self._idle: list[C] = []

    @contextmanager
    def connection(self) -> Iterator[C]:
        connection = self._take()
        try:
            yield connection
        finally:
            if self._reusable(connection):
                self._idle.append(connection)
            else:
                connection.close()
                # What broke this one has likely broken the others, perhaps without a word.
                self.close()

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    def _take(self) -> C:
        with suppress(IndexError):
            while _hung_up(connection := self._idle.pop()):
                connection.close()
            return connection
        return self._connect()


def _hung_up(idle: Connection) -> bool:
    """All that a server says on an idle connection is goodbye."""
    poll = select.poll()
    poll.register(idle, select.POLLIN)
    return bool(poll.poll(0))
