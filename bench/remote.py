"""Two hosts: a serving side that starts servers for a measuring side, and reports on them.

The serving side writes a ticket, which holds its address and a throwaway key. Both ends prove
that they hold this key in mutual TLS, and then exchange one line of JSON for each call.
"""

import argparse
import json
import os
import socket
import ssl
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import IO, Any

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ed25519

from bench import machine, progress
from bench.errors import BenchError, UsageError
from ska.errors import SkaError

Calls = Mapping[str, Callable[..., Any]]

TICKET = Path("bench.ticket")
HANDSHAKE_SECONDS = 10
CALL_SECONDS = 600
MAX_LINE_BYTES = 1 << 28


def serve(
    args: argparse.Namespace, open_calls: Callable[[str], AbstractContextManager[Calls]]
) -> None:
    """Serve one measuring side at a time, until interrupted.

    `open_calls` is entered for each connection, with the address on which to listen.
    """
    (host, port), ticket = args.serve, args.ticket or TICKET
    local = args.listen or host
    try:
        family = socket.getaddrinfo(local, port, type=socket.SOCK_STREAM)[0][0]
        listener = socket.create_server((local, port), family=family)
    except OSError as error:
        raise BenchError(
            f"cannot listen on {local}, port {port}: {error.strerror}. Choose a free port, and "
            "behind NAT give this machine's own address with --listen."
        ) from None
    with listener:
        context = _context(ssl.PROTOCOL_TLS_SERVER, _credential(ticket, host, port))
        progress.note(f"Serving. Copy {ticket} to the other host, and give it there as --ticket.")
        while True:
            plain, address = listener.accept()
            try:
                plain.settimeout(HANDSHAKE_SECONDS)
                with context.wrap_socket(plain, server_side=True) as tls, _lines(tls) as lines:
                    tls.settimeout(None)
                    progress.note(f"Measuring for {address[0]}")
                    with open_calls(local) as calls:
                        _answer(lines, {**calls, "machine": machine.describe})
            except (OSError, ValueError) as error:
                progress.note(f"The connection from {address[0]} failed: {error}")


def _answer(lines: IO[bytes], calls: Calls) -> None:
    while line := lines.readline(MAX_LINE_BYTES):
        name, arguments = json.loads(line)
        try:
            if name not in calls:
                raise BenchError("it serves another experiment or release. Start the same there.")
            answer = {"result": calls[name](**arguments)}
        except (BenchError, SkaError, OSError) as error:
            answer = {"error": str(error)}
        _send(lines, answer)


class Far:
    """The serving side, as the measuring side sees it."""

    def __init__(self, host: str, port: int, lines: IO[bytes]) -> None:
        self.host, self.port, self._lines = host, port, lines
        self.machine: dict[str, Any] = self.call("machine")

    def call(self, name: str, /, **arguments: Any) -> Any:
        try:
            _send(self._lines, [name, arguments])
            answer = json.loads(self._lines.readline(MAX_LINE_BYTES))
        except (OSError, ValueError) as error:
            cause = error if isinstance(error, OSError) else "it hung up"
            raise BenchError(
                f"lost the serving side at {self.host}: {cause}. Start it again, and --resume."
            ) from None
        if "error" in answer:
            raise BenchError(f"the serving side at {self.host} failed: {answer['error']}")
        return answer["result"]


@contextmanager
def connect(ticket: Path) -> Iterator[Far]:
    host, port, credential = _read(ticket)
    context = _context(ssl.PROTOCOL_TLS_CLIENT, credential)
    try:
        tls = context.wrap_socket(socket.create_connection((host, port), 3 * HANDSHAKE_SECONDS))
    except OSError as error:
        stale = isinstance(error, ssl.SSLCertVerificationError)
        raise BenchError(
            f"{ticket} is not the ticket of the serving side at {host}. Copy it again."
            if stale
            else f"cannot reach the serving side at {host}, port {port}: {error}. Check that it "
            "runs with --serve, and is not serving another run."
        ) from None
    with tls, _lines(tls) as lines:
        tls.settimeout(CALL_SECONDS)
        yield Far(host, port, lines)


@contextmanager
def _lines(tls: ssl.SSLSocket) -> Iterator[IO[bytes]]:
    tls.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # Or a host that vanished would hold the other for ever.
    tls.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    lines: Any = tls.makefile("rwb")
    try:
        yield lines
    finally:
        with suppress(OSError):
            lines.close()


def _send(lines: IO[bytes], message: object) -> None:
    lines.write(json.dumps(message).encode() + b"\n")
    lines.flush()


def _context(protocol: ssl._SSLMethod, credential: str) -> ssl.SSLContext:
    context = ssl.SSLContext(protocol)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    # The one certificate that is trusted is the ticket's own, so no name needs checking.
    context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
    with tempfile.NamedTemporaryFile("w") as file:
        print(credential, file=file, flush=True)
        context.load_verify_locations(file.name)
        context.load_cert_chain(file.name)
    return context


def _read(ticket: Path) -> tuple[str, int, str]:
    try:
        with ticket.open("rb") as file:
            fields = json.loads(file.read(1 << 16))
        _context(ssl.PROTOCOL_TLS_CLIENT, fields["credential"])
        return str(fields["host"]), int(fields["port"]), fields["credential"]
    except ValueError, LookupError, TypeError, RecursionError, ssl.SSLError:
        raise UsageError(f"{ticket} is not a ticket. Give the file that --serve wrote.") from None
    except OSError as error:
        raise UsageError(f"cannot read {ticket}: {error.strerror}") from None


def _credential(ticket: Path, host: str, port: int) -> str:
    """Write a ticket, or keep the one there, so that a copy outlives a restart."""
    if ticket.exists():
        *address, credential = _read(ticket)
        if address != [host, port]:
            raise UsageError(f"{ticket} is for another address. Delete it, or name a new --ticket.")
        return str(credential)
    key, now = ed25519.Ed25519PrivateKey.generate(), datetime.now(UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "bench")])
    certificate = x509.CertificateBuilder(
        name, name, key.public_key(), 1, now - timedelta(days=1), now + timedelta(days=3650)
    ).sign(key, None)
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    credential = (certificate.public_bytes(pem) + secret).decode()
    with open(os.open(ticket, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
        json.dump({"host": host, "port": port, "credential": credential}, file)
    return credential
