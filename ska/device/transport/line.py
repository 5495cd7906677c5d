"""What lets another thread cut a request short, at whichever step it waits.

The request itself stays in the caller's thread. One that has used OpenSSL takes its locks as it
ends, and a program that forked just then would have a child that hangs.
"""

import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue

import httpcore


def start(work: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, daemon=True).start()


class Line:
    def __init__(self, on_sending: Callable[[], None] = lambda: None) -> None:
        self.has_sent = self.is_cut = False
        self._on_sending = on_sending
        self._lock = threading.Lock()
        self._sockets: list[socket.socket] = []
        self._dialled = SimpleQueue[httpcore.NetworkStream | Exception]()

    def dial(self, connect: Callable[[], httpcore.NetworkStream]) -> httpcore.NetworkStream:
        """No timeout covers looking up a name, and nothing interrupts it, so a thread does that."""
        start(self._connect, connect)
        if isinstance(outcome := self._dialled.get(), Exception):
            raise outcome
        return outcome

    def hold(self, stream: httpcore.NetworkStream) -> None:
        """Keep a duplicate, as the socket's own number may be closed and given out again."""
        sock = stream.get_extra_info("socket")
        with self._lock, suppress(OSError):
            self._sockets.append(socket.fromfd(sock.fileno(), sock.family, sock.type))

    def sending(self) -> None:
        with self._lock:
            if self.is_cut:
                raise httpcore.WriteTimeout
            self.has_sent = True
        self._on_sending()

    def cut(self) -> None:
        with self._lock:
            self.is_cut = True
            self._dialled.put(httpcore.ConnectTimeout())
            for each in self._sockets:
                with suppress(OSError):
                    each.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Leave the connection as it is, for the next request."""
        with self._lock:
            while self._sockets:
                self._sockets.pop().close()

    def _connect(self, connect: Callable[[], httpcore.NetworkStream]) -> None:
        try:
            stream = connect()
        except Exception as error:
            self._dialled.put(error)
            return
        self.hold(stream)
        with self._lock:
            if not self.is_cut:
                self._dialled.put(stream)
                return
        stream.close()
        self.close()
