"""A limit on each worker's open connections.

Granian accepts connections and runs their handshakes where the application cannot see them. So
the limit is kept from outside: by looking over the process's sockets, and shutting the surplus.
"""

import logging
import os
import resource
import socket
import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from ska.errors import ConfigError
from ska.logs import log

Client = tuple[str, int]

# Descriptors for the store, the vault and the runtime.
_OWN = 128
# Room for the connections that arrive between two looks.
_RUSH = 16_384
_SPARES = 16
# A little more than Granian's pause after a failed `accept`.
_RETRY_SECONDS = 0.7


def fit_descriptors(wanted: int) -> int:
    """Raise the limit on open files, and return how many connections it allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = wanted + _OWN + _RUSH
    if soft != resource.RLIM_INFINITY and soft < needed:
        # The system may have a ceiling of its own below the hard limit.
        with suppress(ValueError, OSError):
            room = needed if hard == resource.RLIM_INFINITY else min(needed, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (room, hard))
        soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if soft < 2 * _OWN:
            raise ConfigError(f"only {soft} files may be open; raise that with `ulimit -n`")
        if (allowed := (soft - _OWN) * 3 // 4) < wanted:
            message = "the limit on open files lowers max_connections; raise it with `ulimit -n`"
            log(message, logging.WARNING, max_connections=allowed)
            return allowed
    return wanted


class Door:
    def __init__(self, port: int, limit: int, *, counting: bool) -> None:
        """Unless `counting`, sockets are looked at only when there may be work to do."""
        self._port = port
        self._limit = limit
        self._counting = counting
        self._unwanted: deque[Client] = deque()
        self._leaving: set[Client] = set()
        self._spares: list[int] = []
        self._restock()

    def hang_up(self, client: Client) -> None:
        """Granian would wait for ever for the rest of a body, even after an answer."""
        self._unwanted.append(client)

    def is_empty(self) -> bool:
        return not self._clients(_descriptors())

    def keep(self) -> tuple[int, int]:
        """Shut the surplus of the addresses that hold most. Return how many stay, and go."""
        # One look later, so that their answers have left.
        leaving = self._leaving
        self._leaving = {self._unwanted.popleft() for _ in range(len(self._unwanted))}
        self._restock()
        descriptors = _descriptors()
        if len(descriptors) <= self._limit and not (self._counting or leaving):
            return 0, 0
        clients = self._clients(descriptors)
        for client in leaving & clients.keys():
            self._shut(clients.pop(client), client)
        held: Counter[str] = Counter()
        turns = []
        for client in clients:
            held[client[0]] += 1
            turns.append((held[client[0]], clients[client], client))
        # Every address keeps its first connection before any keeps a second, and so on.
        surplus = sorted(turns)[self._limit :]
        dropped = sum(self._shut(descriptor, client) for _, descriptor, client in surplus)
        if isinstance(descriptors, range):
            dropped += self._empty_queue(descriptors)
        if dropped:
            busiest = max(held, key=held.__getitem__, default="")
            log("too many connections", logging.WARNING, dropped=dropped, client=busiest)
        return len(clients) - len(surplus), dropped

    def _clients(self, descriptors: Iterable[int]) -> dict[Client, int]:
        clients = {}
        for descriptor in descriptors:
            with suppress(OSError), _borrowed(descriptor) as connection:
                if self._is_ours(connection):
                    clients[connection.getpeername()[:2]] = descriptor
        return clients

    def _shut(self, descriptor: int, client: Client) -> bool:
        with suppress(OSError), _borrowed(descriptor) as connection:
            # The number may have passed to another connection since the look.
            if connection.getpeername()[:2] == client:
                connection.shutdown(socket.SHUT_RDWR)
                return True
        return False

    def _empty_queue(self, descriptors: Iterable[int]) -> int:
        """Refuse new connections until Granian has found one descriptor free and none waiting.

        While its `accept` fails, it ends no handshake, and so would never free a descriptor.
        """
        refused = 0
        if self._spares:
            os.close(self._spares.pop())
        for descriptor in descriptors:
            with suppress(OSError), _borrowed(descriptor) as listener:
                listens = listener.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
                deadline = time.monotonic() + _RETRY_SECONDS
                while listens and self._is_ours(listener) and time.monotonic() < deadline:
                    try:
                        listener.accept()[0].close()
                        refused += 1
                    except BlockingIOError:
                        time.sleep(0.001)
        return refused

    def _restock(self) -> None:
        with suppress(OSError):
            while len(self._spares) < _SPARES:
                self._spares.append(os.open(os.devnull, os.O_RDONLY))

    def _is_ours(self, connection: socket.socket) -> bool:
        is_tcp = connection.family in (socket.AF_INET, socket.AF_INET6)
        # A slice, because the descriptor may since have passed to a socket with no port.
        return is_tcp and connection.getsockname()[1:2] == (self._port,)


def _descriptors() -> list[int] | range:
    """Return a range if a rush has taken every descriptor, and so the one that listing needs."""
    try:
        return sorted(map(int, os.listdir("/dev/fd")))
    except OSError:
        return range(resource.getrlimit(resource.RLIMIT_NOFILE)[0])


@contextmanager
def _borrowed(descriptor: int) -> Iterator[socket.socket]:
    """No duplicate is made: closing one of the store's file would release SQLite's locks."""
    connection = socket.socket(fileno=descriptor)
    try:
        yield connection
    finally:
        connection.detach()
