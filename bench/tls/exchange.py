"""One timed connection, from either end: TCP connect, handshake, request and download."""

import socket
import struct
import sys
import time
from typing import Any

from bench.tls.contenders import Contender, folded, group_named, signature_of
from bench.tls.contexts import CIPHER_SUITE, Context
from bench.tls.library import TlsError
from bench.tls.stream import CHUNK_BYTES, Stream

HEADER_BYTES = 8
_BODY = bytes(CHUNK_BYTES)
# tcpi_snd_cwnd in Linux's struct tcp_info.
_WINDOW = struct.Struct("=80xI")

Measures = dict[str, float]
Negotiated = dict[str, Any]


def download(
    context: Context, sock: socket.socket, address: tuple[str, int], size: int
) -> tuple[Measures, Negotiated]:
    """The client's end. All times run from the start of the TCP connect."""
    cpu, start = time.process_time(), time.perf_counter()
    sock.connect(address)
    stream = Stream(context, sock)
    stream.connect()
    handshake = time.perf_counter()
    # The request shares a flight with the client's Finished message.
    stream.write(size.to_bytes(HEADER_BYTES))
    stream.flush()
    handshake_bytes = stream.sent + stream.received

    announced = int.from_bytes(stream.read())
    first_byte = time.perf_counter()
    count = 0
    while count < announced:
        count += len(stream.read())
    last_byte, cpu = time.perf_counter(), time.process_time() - cpu

    if count != size:
        raise TlsError(f"the download had {count} bytes, not {size}")
    measures = {
        "handshake_ms": (handshake - start) * 1000,
        "first_byte_ms": (first_byte - start) * 1000,
        "last_byte_ms": (last_byte - start) * 1000,
        "client_cpu_ms": cpu * 1000,
        "handshake_bytes": handshake_bytes,
    }
    return measures, stream.finish()


def serve(context: Context, listener: socket.socket) -> tuple[Measures, Negotiated]:
    """The server's end: repeat the size asked for, then stream as many bytes."""
    measures: Measures = {}
    cpu = time.process_time()
    with listener.accept()[0] as sock:
        sock.settimeout(listener.gettimeout())
        stream = Stream(context, sock)
        stream.accept()
        header = bytes(stream.read())
        if sys.platform == "linux":
            info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _WINDOW.size)
            (measures["server_window_segments"],) = _WINDOW.unpack(info)
        # A record of its own, as the first byte of a full record is unreadable until its last.
        stream.write(header)
        size = int.from_bytes(header)
        for offset in range(0, size, CHUNK_BYTES):
            stream.write(_BODY[: size - offset])
            stream.flush()
        stream.flush()
        measures["server_cpu_ms"] = (time.process_time() - cpu) * 1000
    return measures, stream.finish()


def fallback(negotiated: Negotiated, contender: Contender, *, server: bool) -> str | None:
    """How a connection that worked differs from the one that was asked for, as one end saw it."""
    verified = (2 + contender.intermediate) * contender.shows_chain(server=not server)
    # Each end allows one signature scheme, so a CertificateVerify message can have no other.
    wanted = {
        "version": "TLSv1.3",
        "cipher suite": CIPHER_SUITE,
        "group": contender.tls_group,
        "use of a PSK": contender.external_psk or contender.resumed,
        "signature": [signature_of(contender.tls_signature).algorithm] * verified,
    }
    found = negotiated | {"group": group_named(negotiated["group"])}
    for name, value in wanted.items():
        if folded(str(found[name])) != folded(str(value)):
            return f"{name} was {found[name]}, not {value}"
    return None
