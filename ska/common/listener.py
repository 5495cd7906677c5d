"""Serving HTTP on a socket, with bounds on connections and waits. Server and agent both use it."""

import asyncio
import logging
import os
import select
import socket
import ssl
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple, Self

from aiohttp import web
from aiohttp.http_exceptions import LineTooLong

from ska.common import handshakes
from ska.common.logs import log
from ska.errors import SkaError

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]
Chooser = Callable[[bytes], ssl.SSLContext | None]
"""Picks TLS settings by a client's first bytes, or returns None to be shown more."""

FAILED_HANDSHAKE = "a TLS handshake failed"
BAD_REQUEST = "a request was not HTTP"
DROPPED = "too many connections"
MONITORING_CONNECTIONS = 64

_HANDSHAKE_SECONDS = 10
_LINE_BYTES = 8 * 1024
_HEADERS = 48
_OPENING_BYTES = 16 * 1024
_ACCEPT_PAUSE_SECONDS = 0.1
_LOG_PAUSE_SECONDS = 1


class Arrival(NamedTuple):
    client: str
    is_plain: bool
    """Whether to serve it with no TLS."""


class Unwelcome(ConnectionError):
    """A connection's first bytes are wrong, as the message says."""


class Listener:
    """An asynchronous context that serves a listening socket, and closes it.

    Past `limit`, the address that holds most connections loses its oldest, so no crowd from one
    address shuts out another. `idle` bounds the wait for each request's head. `meet` may
    read what comes before TLS, given the socket and the address that it came from.
    """

    def __init__(
        self,
        sock: socket.socket,
        handler: Handler,
        tls: ssl.SSLContext | Chooser | None,
        *,
        limit: int,
        idle: float,
        grace: float,
        meet: Callable[[socket.socket, str], Awaitable[Arrival]] | None = None,
    ) -> None:
        self.troubles: Counter[str] = Counter()
        """How often each of the three above has happened."""
        self._socket, self._handler, self._tls = sock, handler, tls
        self._meet = meet
        self._limit, self._idle, self._grace = limit, idle, grace
        self._loop = asyncio.get_running_loop()
        self._http = web.Server(self._handle, handler_cancellation=True)
        self._by_client: dict[str, dict[_Connection, None]] = {}
        self._by_count: dict[int, dict[str, None]] = {}
        self._open: set[_Connection] = set()
        self._logged: dict[str, tuple[float, int]] = {}
        self._stopping = False

    @property
    def connections(self) -> int:
        return len(self._open)

    async def __aenter__(self) -> Self:
        self._socket.setblocking(False)
        self._listen()
        return self

    async def __aexit__(self, *_: object) -> None:
        """Answer the requests under way, for up to `grace` seconds."""
        self.stop_accepting()
        for connection in [each for each in self._open if not each.busy]:
            self._drop(connection)
        with suppress(TimeoutError):
            async with asyncio.timeout(self._grace):
                while self._open:
                    await asyncio.sleep(0.01)
        for connection in list(self._open):
            self._drop(connection)

    def stop_accepting(self) -> None:
        """From now on, each answer also closes its connection."""
        if not self._stopping:
            self._stopping = True
            self._loop.remove_reader(self._socket)
            self._socket.close()

    def note(self, trouble: str, client: str, cause: str = "") -> None:
        """Count each time, and log once a second: a stranger can cause these at will."""
        self.troubles[trouble] += 1
        at, count = self._logged.get(trouble + cause, (-_LOG_PAUSE_SECONDS, 0))
        if self._loop.time() - at >= _LOG_PAUSE_SECONDS:
            facts = {"cause": cause} if cause else {}
            log(trouble, logging.WARNING, client=client, **facts, times=count + 1)
            at, count = self._loop.time(), -1
        self._logged[trouble + cause] = at, count + 1

    def forget(self, connection: _Connection) -> None:
        if connection in self._open:
            self._open.remove(connection)
            held = self._by_client[connection.client]
            del held[connection]
            self._recount(connection.client, len(held) + 1)

    def _listen(self) -> None:
        if not self._stopping:
            self._loop.add_reader(self._socket, self._accept)

    def _accept(self) -> None:
        """One at a time, so that workers on one socket share a rush."""
        try:
            sock, (client, *_) = self._socket.accept()
        except BlockingIOError, ConnectionAbortedError:
            return
        except OSError as error:
            self.note(DROPPED, "", os.strerror(error.errno or 0))
            self._loop.remove_reader(self._socket)
            self._loop.call_later(_ACCEPT_PAUSE_SECONDS, self._listen)
            return
        connection = _Connection(self, self._http, client, self._idle)
        connection.greeting = self._loop.create_task(self._greet(sock, connection))
        # A task that is cancelled before it starts would leave the socket open.
        connection.greeting.add_done_callback(
            lambda task: sock.close() if task.cancelled() else None
        )
        self.count_in(connection)

    def count_in(self, connection: _Connection) -> None:
        self._open.add(connection)
        held = self._by_client.setdefault(connection.client, {})
        held[connection] = None
        self._recount(connection.client, len(held) - 1)
        if len(self._open) > self._limit:
            busiest = next(iter(self._by_count[max(self._by_count)]))
            self._drop(next(iter(self._by_client[busiest])))
            self.note(DROPPED, busiest)

    def _recount(self, client: str, before: int) -> None:
        """Keep the addresses by their number of connections, so that no drop needs a search."""
        if before:
            del self._by_count[before][client]
            if not self._by_count[before]:
                del self._by_count[before]
        if now := len(self._by_client[client]):
            self._by_count.setdefault(now, {})[client] = None
        else:
            del self._by_client[client]

    async def _greet(self, sock: socket.socket, connection: _Connection) -> None:
        try:
            tls = self._tls
            if self._meet:
                arrival = await self._meet(sock, connection.client)
                tls = None if arrival.is_plain else tls
                if arrival.client != connection.client:
                    self.forget(connection)
                    connection.client = arrival.client
                    self.count_in(connection)
            tls = await peek(sock, tls) if callable(tls) else tls
            # In a rush, handshakes with clients that gave up in the queue would keep it long.
            if tls and _has_hung_up(sock):
                raise ConnectionResetError
            timeout = _HANDSHAKE_SECONDS if tls else None
            handshakes.accepted.set(sock)
            await self._loop.connect_accepted_socket(
                lambda: connection, sock, ssl=tls, ssl_handshake_timeout=timeout
            )
        except OSError as error:
            self.forget(connection)
            sock.close()
            self.note(FAILED_HANDSHAKE, connection.client, _explain(error))

    def _drop(self, connection: _Connection) -> None:
        self.forget(connection)
        if connection.transport:
            connection.transport.abort()
        elif connection.greeting:
            connection.greeting.cancel()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        connection = request.protocol
        assert isinstance(connection, _Connection)  # noqa: S101
        connection.busy = True
        try:
            response = await self._handler(request)
        finally:
            connection.busy = False
        if self._stopping:
            response.force_close()
        return response


class _Connection(web.RequestHandler):
    def __init__(self, listener: Listener, http: web.Server, client: str, idle: float) -> None:
        super().__init__(
            http,
            loop=asyncio.get_running_loop(),
            keepalive_timeout=idle,
            lingering_time=0,
            access_log=None,  # type: ignore[arg-type]
            auto_decompress=False,
            max_line_size=_LINE_BYTES,
            max_field_size=_LINE_BYTES,
            max_headers=_HEADERS,
        )
        self.listener = listener
        self.client = client
        self.busy = False
        self.greeting: asyncio.Task[None] | None = None

    def connection_lost(self, exc: BaseException | None) -> None:
        self.listener.forget(self)
        super().connection_lost(exc)

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        """aiohttp would log a stack for each bad request, and quote the request back."""
        if status != 400:
            return super().handle_error(request, status, exc, message)
        self.listener.note(BAD_REQUEST, self.client)
        response = web.Response(status=431 if isinstance(exc, LineTooLong) else 400)
        response.force_close()
        return response


async def peek[T](sock: socket.socket, judge: Callable[[bytes], T | None]) -> T:
    """Show `judge` ever more of the bytes that wait, until it returns something. They stay."""
    opening, ready, number = b"", asyncio.Event(), sock.fileno()
    loop = asyncio.get_running_loop()
    async with asyncio.timeout(_HANDSHAKE_SECONDS):
        while (verdict := judge(opening)) is None:
            # The bytes stay unread, so the socket must not count as ready for them again.
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, len(opening) + 1)
            loop.add_reader(number, ready.set)
            try:
                await ready.wait()
            finally:
                loop.remove_reader(number)
                ready.clear()
            before = opening
            opening = sock.recv(_OPENING_BYTES, socket.MSG_PEEK | socket.MSG_DONTWAIT)
            if opening == before:
                raise ConnectionResetError
    if opening:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
    return verdict


def client_of(request: web.BaseRequest) -> str:
    assert isinstance(request.protocol, _Connection)  # noqa: S101
    return request.protocol.client


@contextmanager
def set_aside(request: web.BaseRequest) -> Iterator[None]:
    """Leave a connection out of the limit while it waits, for a caller that has its own limit."""
    connection = request.protocol
    assert isinstance(connection, _Connection)  # noqa: S101
    connection.listener.forget(connection)
    try:
        yield
    finally:
        if connection.transport:
            connection.listener.count_in(connection)


def server_context(ca: str, credential: str | os.PathLike[str]) -> ssl.SSLContext:
    """Mutual TLS 1.3 with the holders of a certificate from `ca`, which is in PEM."""
    context = handshakes.Context(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.verify_mode = ssl.CERT_REQUIRED
    context.num_tickets = 0
    context.load_verify_locations(cadata=ca)
    context.load_cert_chain(credential)
    return context


def _has_hung_up(sock: socket.socket) -> bool:
    poll = select.poll()
    poll.register(sock, select.POLLRDHUP)
    return bool(poll.poll(0))


def _explain(error: OSError) -> str:
    """The words are OpenSSL's or ours, never the client's."""
    if isinstance(error, Unwelcome):
        return str(error)
    if isinstance(error, ssl.SSLCertVerificationError):
        return error.verify_message
    if isinstance(error, ssl.SSLError):
        if isinstance(error.__cause__, SkaError):
            return str(error.__cause__)
        return (error.reason or "unknown").lower().replace("_", " ")
    return (
        "too slow"
        if isinstance(error, ConnectionAbortedError | TimeoutError)
        else "the client hung up"
    )
