"""One timed connection, from either end: TCP connect, handshake, request and download."""

import hashlib
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from OpenSSL import SSL

from bench.tls.chains import SERVER_NAME, algorithm_of
from bench.tls.contenders import GROUP_ALIASES, Contender
from bench.tls.contexts import CIPHER_SUITE, used_psk

T = TypeVar("T")

CHUNK_BYTES = 256 * 1024
RECORD_BYTES = 16 * 1024
HEADER_BYTES = 8
_BODY = memoryview(bytes(CHUNK_BYTES))


class FallbackError(Exception):
    """The connection worked, but not in the way that was asked for."""


class Stream:
    """TLS over a blocking socket.

    OpenSSL writes to memory, so each flight reaches TCP in one piece and fills whole segments.
    Writing to the socket itself, it would spend the congestion window on part-filled ones.
    """

    def __init__(self, context: SSL.Context, sock: socket.socket) -> None:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.tls = SSL.Connection(context)
        self.sent = self.received = 0
        self._socket = sock

    def flush(self) -> None:
        # Room for a chunk with its record headers and tags, and for the longest flight.
        with suppress(SSL.WantReadError):
            data = self.tls.bio_read(2 * CHUNK_BYTES)
            self._socket.sendall(data)
            self.sent += len(data)

    def complete(self, step: Callable[..., T], *arguments: int) -> T:
        """Feed OpenSSL until `step` succeeds. What it writes last waits for the next flush."""
        while True:
            try:
                return step(*arguments)
            except SSL.WantReadError:
                self.flush()
                data = self._socket.recv(CHUNK_BYTES)
                if not data:
                    raise ConnectionError("the other end closed the connection") from None
                self.received += len(data)
                self.tls.bio_write(data)

    def send(self, data: bytes | memoryview) -> None:
        self.tls.sendall(data)
        self.flush()

    def receive(self) -> bytes:
        return self.complete(self.tls.recv, RECORD_BYTES)


def check_negotiated(tls: SSL.Connection, contender: Contender, *, server: bool) -> str:
    """Refuse any silent fallback, and return a digest that the other end must share."""
    chain = tls.get_verified_chain(as_cryptography=True) or []
    group = tls.get_group_name() or "none"
    certified = not contender.uses_psk and (contender.mutual or not server)
    # In TLS 1.3 the peer's key decides the signature algorithm of its CertificateVerify.
    checks = {
        "version": (tls.get_protocol_version_name(), "TLSv1.3"),
        "cipher suite": (tls.get_cipher_name(), CIPHER_SUITE),
        "group": (GROUP_ALIASES.get(group, group).lower(), contender.group.lower()),
        "use of a PSK": (used_psk(tls), contender.uses_psk),
        "signature": (
            [algorithm_of(certificate) for certificate in chain],
            [contender.signer] * (2 + contender.intermediate) if certified else [],
        ),
    }
    for name, (found, wanted) in checks.items():
        if found != wanted:
            raise FallbackError(f"{name} was {found}, not {wanted}")
    return hashlib.sha256(tls.export_keying_material(b"EXPERIMENTAL bench", 32)).hexdigest()


def download(
    context: SSL.Context, sock: socket.socket, address: tuple[str, int], size: int
) -> tuple[SSL.Connection, dict[str, float]]:
    """The client's end. All times run from the start of the TCP connect."""
    cpu, start = time.process_time(), time.perf_counter()
    sock.connect(address)
    stream = Stream(context, sock)
    stream.tls.set_tlsext_host_name(SERVER_NAME.encode())
    stream.tls.set_connect_state()
    stream.complete(stream.tls.do_handshake)
    handshake = time.perf_counter()
    # The request shares a flight with the client's Finished message.
    stream.send(size.to_bytes(HEADER_BYTES))
    handshake_bytes = stream.sent + stream.received

    announced = int.from_bytes(stream.receive())
    first_byte = time.perf_counter()
    count = 0
    while count < announced:
        count += len(stream.receive())
    last_byte, cpu = time.perf_counter(), time.process_time() - cpu

    if count != size:
        raise FallbackError(f"the download had {count} bytes, not {size}")
    return stream.tls, {
        "handshake_ms": (handshake - start) * 1000,
        "first_byte_ms": (first_byte - start) * 1000,
        "last_byte_ms": (last_byte - start) * 1000,
        "client_cpu_ms": cpu * 1000,
        "handshake_bytes": handshake_bytes,
    }


def serve(context: SSL.Context, sock: socket.socket) -> SSL.Connection:
    """The server's end: repeat the size asked for, then stream as many bytes."""
    stream = Stream(context, sock)
    stream.tls.set_accept_state()
    stream.complete(stream.tls.do_handshake)
    header = stream.receive()
    # A record of its own, as the first byte of a full record is unreadable until its last.
    stream.tls.sendall(header)
    size = int.from_bytes(header)
    for offset in range(0, size, CHUNK_BYTES):
        stream.send(_BODY[: size - offset])
    stream.flush()
    return stream.tls
