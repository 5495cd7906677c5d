"""What runs in the process of one TLS client or server. `workers.py` calls the public methods."""

import socket
import struct
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from multiprocessing.connection import Connection, wait
from typing import Any

from bench.errors import UsageError
from bench.net import Namespace
from bench.tls import chains, contexts, exchange, stand_ins
from bench.tls.contenders import SKA_PSK, STATIC_PSK, Contender
from bench.tls.library import Library, TlsError
from ska import Device

REAL, STAND_IN, SIZE_ONLY = "real", "stand-in", "size-only"
CLIENT, SERVER = "alice", "bob"
"""The names of the SKA devices at the two ends."""
_LINGER = struct.pack("ii", 1, 2)

Report = dict[str, Any]
"""One connection's `measures` and what was `negotiated`, or else an `error`."""


class End:
    def __init__(self, control: Connection) -> None:
        self._control = control
        self._contexts: dict[Contender, contexts.Context] = {}
        self._key_measures: exchange.Measures = {}

    def start(self, libssl: str | None, providers: Sequence[str], timeout: float) -> str:
        self._library, self._timeout = Library(libssl, providers), timeout
        return self._library.version

    def support(self, groups: Sequence[str], signatures: Sequence[str]) -> dict[str, str]:
        """How this end would run each name. Those that it cannot run are left out."""
        found = {}
        for names, has, table in (
            (groups, contexts.has_group, stand_ins.STAND_IN_GROUPS),
            (signatures, contexts.has_signature, stand_ins.STAND_IN_SIGNATURES),
        ):
            for name in names:
                if has(self._library, name):
                    found[name] = REAL
                elif name in table:
                    found[name] = STAND_IN if stand_ins.mechanism(table[name]) else SIZE_ONLY
        return found

    def certificates(self, contender: Contender) -> dict[str, str]:
        try:
            return chains.credentials(self._library, contender)
        except TlsError as error:
            raise UsageError(f"{error}. Leave out {contender.sig}.") from None

    def install(self, contender: Contender, credentials: Mapping[str, str], server: bool) -> None:
        """`credentials` holds PEM text, a static `key` in hex, or the `home` of an SKA device."""
        context = contexts.Context(self._library, contender, server=server)
        self._contexts[contender] = context
        issue: Callable[[], tuple[bytes, bytes]]
        collect: Callable[[bytes], bytes]
        if contender.sig == SKA_PSK:
            self._device = Device.open(credentials["home"])
            issue, collect = self._issue, self._collect
        elif contender.sig == STATIC_PSK:
            identity, key = CLIENT.encode(), bytes.fromhex(credentials["key"])
            issue, collect = lambda: (identity, key), {identity: key}.__getitem__
        else:
            context.use_certificates(credentials)
            return
        if server:
            context.use_psk_offered(collect)
        else:
            context.use_psk_to_offer(issue)

    def listen(self, address: tuple[str, int], namespace: str | None) -> int:
        """Only this socket is behind the emulated path, so SKA's own calls are not."""
        family = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0][0]
        with _inside(namespace):
            self._listener = socket.create_server(address, family=family)
        self._listener.settimeout(self._timeout)
        return int(self._listener.getsockname()[1])

    def serve(self, contender: Contender) -> None:
        """Say that this end is ready, and serve until the next order."""
        self._control.send(None)
        self._reports: list[Report] = []
        while self._control not in wait([self._listener, self._control]):
            self._reports.append(self._attempt(exchange.serve, contender, self._listener))

    def reports(self) -> list[Report]:
        return self._reports

    def connect(
        self,
        contender: Contender,
        address: tuple[str, int],
        namespace: str | None,
        size: int,
        count: int,
    ) -> tuple[list[Report], float, float]:
        """Make `count` connections in a row, or stop at a failure. Also say from when to when."""
        family, kind, _, _, resolved = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
        reports: list[Report] = []
        start = time.monotonic()
        while len(reports) < count and not (reports and "error" in reports[-1]):
            with _inside(namespace):
                sock = socket.socket(family, kind)
            with sock:
                sock.settimeout(self._timeout)
                if namespace and count == 1:
                    # Closing then waits for the last ACK, which the count of bytes should have.
                    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _LINGER)
                reports.append(self._attempt(exchange.download, contender, sock, resolved, size))
        return reports, start, time.monotonic()

    def _attempt(self, end: Any, contender: Contender, *arguments: object) -> Report:
        self._key_measures = {}
        try:
            measures, negotiated = end(self._contexts[contender], *arguments)
        except (OSError, TlsError) as error:
            return {"error": str(error) or type(error).__name__}
        return {"measures": measures | self._key_measures, "negotiated": negotiated}

    def _issue(self) -> tuple[bytes, bytes]:
        start = time.perf_counter()
        key = self._device.session(SERVER)
        self._key_measures = {"ska_key_ms": (time.perf_counter() - start) * 1000}
        return key.id.encode(), key.reveal()

    def _collect(self, identity: bytes) -> bytes:
        start = time.perf_counter()
        key = self._device.collect(CLIENT, identity.decode())
        self._key_measures = {"ska_key_ms": (time.perf_counter() - start) * 1000}
        return key.reveal()


@contextmanager
def _inside(namespace: str | None) -> Iterator[None]:
    if namespace is None:
        yield
        return
    with Namespace(namespace) as opened, opened.entered():
        yield
