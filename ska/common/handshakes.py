"""What Python's `ssl` leaves out of a handshake: which connection a callback is for, and alerts."""

import socket
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from ska.errors import SkaError

SESSION_PSK_BYTES = 47
"""The length of `ska.tls`'s keys, whose ids travel in the clear. The agent's consumers get none."""

accepted: ContextVar[socket.socket | None] = ContextVar("accepted", default=None)
"""Set this while an event loop is given a socket, and a refused client is told why."""


@dataclass(repr=False)
class Psk:
    """The preshared key of one connection. A callback may be asked for it more than once."""

    identity: str = ""
    key: bytes = b""
    error: SkaError | None = None


_shaking: ContextVar[Psk] = ContextVar("shaking")


def psk_of(connection: object) -> Psk:
    return vars(connection).setdefault("psk", Psk())  # type: ignore[no-any-return]


@contextmanager
def _handshake(connection: _Object | _Socket) -> Iterator[None]:
    token = _shaking.set(psk := psk_of(connection))
    try:
        yield
    except ssl.SSLError as failure:
        if psk.error and not isinstance(failure, ssl.SSLWantReadError | ssl.SSLWantWriteError):
            # Servers outlive an `SSLError`, and would not outlive one of ours.
            raise ssl.SSLError(ssl.SSL_ERROR_SSL, str(psk.error)) from psk.error
        raise
    finally:
        _shaking.reset(token)


class _Socket(ssl.SSLSocket):
    def do_handshake(self, block: bool = False) -> None:
        with _handshake(self):
            super().do_handshake(block)


class _Object(ssl.SSLObject):
    outgoing: ssl.MemoryBIO
    socket: socket.socket | None

    def do_handshake(self) -> None:
        try:
            with _handshake(self):
                super().do_handshake()
        except ssl.SSLError as error:
            # An event loop would close the connection with the alert unsent.
            if self.socket and not isinstance(error, ssl.SSLWantReadError):
                with suppress(OSError):
                    self.socket.send(self.outgoing.read(), socket.MSG_DONTWAIT)
            raise


class Context(ssl.SSLContext):
    sslsocket_class = _Socket
    sslobject_class = _Object

    def wrap_bio(
        self, incoming: ssl.MemoryBIO, outgoing: ssl.MemoryBIO, *args: Any, **options: Any
    ) -> ssl.SSLObject:
        tls: Any = super().wrap_bio(incoming, outgoing, *args, **options)
        tls.outgoing, tls.socket = outgoing, accepted.get() if tls.server_side else None
        return tls  # type: ignore[no-any-return]


def psk_server(find: Callable[[str], bytes]) -> Context:
    """`find` returns the key of an identity, or raises. With no certificate, only a PSK gets in."""

    def answer(identity: str | None) -> bytes:
        psk = _shaking.get()
        if not psk.key and not psk.error:
            psk.identity = identity or ""
            try:
                psk.key = find(psk.identity)
            except SkaError as error:
                psk.error = error
        return psk.key if identity == psk.identity else b""

    context = _psk_context(ssl.PROTOCOL_TLS_SERVER)
    context.num_tickets = 0
    context.set_psk_server_callback(answer)
    return context


def psk_client(take: Callable[[], tuple[str, bytes]]) -> Context:
    """`take` returns an identity and its key, or raises. With no CA, no certificate is trusted."""

    def offer(_hint: str | None) -> tuple[str, bytes]:
        psk = _shaking.get()
        if not psk.key and not psk.error:
            try:
                psk.identity, psk.key = take()
            except SkaError as error:
                psk.error = error
        return psk.identity, psk.key

    context = _psk_context(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.set_psk_client_callback(offer)
    return context


def _psk_context(side: ssl._SSLMethod) -> Context:
    context = Context(side)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    # A resumed session would outlive a revocation.
    context.options |= ssl.OP_NO_TICKET | ssl.OP_NO_RENEGOTIATION
    return context


def wants_psk(context: Context, opening: bytes) -> bool | None:
    """Whether a client's first bytes are for this `psk_server`, or None if they are too few."""
    incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
    incoming.write(opening)
    trial = context.wrap_bio(incoming, outgoing, server_side=True)
    try:
        trial.do_handshake()
    except ssl.SSLWantReadError:
        return True if outgoing.pending else None
    except ssl.SSLError:
        pass
    return bool(psk_of(trial).identity)
