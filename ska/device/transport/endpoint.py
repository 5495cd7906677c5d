"""One URL of a route: its connections, and the TLS that the route asks for."""

import socket
import ssl
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar
from functools import lru_cache, partial
from os.path import dirname
from typing import Any

import httpcore
import httpx

from ska.common.addresses import Url
from ska.device.transport import failures
from ska.device.transport.failures import Failed
from ska.device.transport.line import Line
from ska.device.transport.proxies import proxy_for
from ska.errors import ConfigError, StorageError
from ska.protocol.envelope import PATH
from ska.protocol.route import MAX_URLS, SYSTEM_CAS, Route

MAX_ANSWER_BYTES = 32 * 1024 * 1024
# Past this, a new connection is likely to be quicker than TCP's own back-off.
CONNECT_SECONDS = 8
_KEEP_SECONDS = 5
_line: ContextVar[Line] = ContextVar("line")


def tls_context(route: Route, credential: str) -> ssl.SSLContext:
    """`credential` is the file that came from the invite."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if route.proxy_ca:
        # So that the given certificate may be an intermediate one.
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    else:
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        # Offered a choice, the server may ask for another key share, which costs a round trip.
        context.set_ecdh_curve("prime256v1")
        # This CA lets no one but the key server be a server, and that stays so when it moves.
        context.check_hostname = False
    try:
        context.load_verify_locations(cadata=route.ca.decode())
        if route.proxy_ca == SYSTEM_CAS:
            context.load_default_certs()
        elif route.proxy_ca:
            context.load_verify_locations(cadata=route.proxy_ca.decode())
        if route.credential:
            # OpenSSL takes a key only from a file.
            with tempfile.NamedTemporaryFile(dir=dirname(credential), prefix=".", buffering=0) as f:
                f.write(route.credential.reveal())
                context.load_cert_chain(f.name, password=bytes)
        else:
            context.load_cert_chain(credential, password=bytes)
    except OSError, ValueError, TypeError:
        raise StorageError(
            f"cannot load the certificate {credential}; check that its disk has room, "
            "and restore the file or enrol a new home"
        ) from None
    return context


class _Dialler(httpcore.SyncBackend):
    def __init__(self, host: str) -> None:
        self._host = host

    def connect_tcp(self, host: str, *args: Any, **options: Any) -> httpcore.NetworkStream:
        return _line.get().dial(partial(super().connect_tcp, self._host or host, *args, **options))


class _ProxiedPool(httpcore.ConnectionPool):
    def handle_request(self, request: httpcore.Request) -> httpcore.Response:
        """httpcore would leave an IPv6 address bare in what it asks of a proxy."""
        if b":" in request.url.host:
            request.url.host = b"[%s]" % request.url.host
        return super().handle_request(request)


class _Connection(httpx.HTTPTransport):
    """httpx has no option for a dialler, without which a dead node could not be left early.

    It serves one request at a time, so that cutting one short harms no other.
    """

    def __init__(self, pool: httpcore.ConnectionPool) -> None:
        self._pool = pool
        self.stream: httpcore.NetworkStream | None = None
        self.idle_since = 0.0


class Endpoint:
    """Threads may share it. With an `address`, it connects there and looks up no name."""

    def __init__(self, url: str, route: Route, credential: str, address: str = "") -> None:
        self.url, self.route, self.address = url, route, address
        self.is_mutual = url.startswith("https:") and not route.proxy_ca
        self._credential = credential
        self._proxy = ""
        self._open: Callable[[], httpcore.ConnectionPool] | None = None
        self._at: dict[str, Endpoint] = {}
        self._idle: list[_Connection] = []
        self._lock = threading.Lock()
        self._closing = False

    def close(self) -> None:
        """A socket that is in use is left to its thread, as its number could be given out again."""
        with self._lock:
            self._closing = True
            while self._idle:
                self._idle.pop().close()
        for each in list(self._at.values()):
            each.close()

    def post(self, request: bytes, seconds: float, line: Line) -> bytes:
        """Each step has `seconds`."""
        status, body = self._ask("POST", request, seconds, line)
        if status != 200:
            raise failures.of_status(self.url, self._proxy, status, body)
        return body

    def is_alive(self) -> bool:
        """Only a hint. A node refuses this at once, whatever its queues and its store are doing."""
        try:
            return self._ask("GET", None, CONNECT_SECONDS, Line())[0] == 405
        except Failed:
            return False

    def by_address(self) -> list[Endpoint]:
        """Return one for each of the name's addresses, if it has several."""
        try:
            url = Url.read(self.url)
            direct = not (self.address or proxy_for(url))
            found = socket.getaddrinfo(*url.address, type=socket.SOCK_STREAM) if direct else []
        except ConfigError, OSError:
            return []
        addresses = dict.fromkeys(str(each[4][0]) for each in found)
        return [
            self._at.setdefault(each, Endpoint(self.url, self.route, self._credential, each))
            for each in addresses
            if len(addresses) > 1
        ]

    def _ask(
        self, method: str, content: bytes | None, seconds: float, line: Line
    ) -> tuple[int, bytes]:
        def trace(event: str, facts: dict[str, Any]) -> None:
            if event.endswith("request_headers.started") and facts["request"].method != b"CONNECT":
                line.sending()

        timeout = {"connect": min(seconds, CONNECT_SECONDS), "read": seconds, "write": seconds}
        body = bytearray()
        try:
            url, target = _read(self.url)
            request = httpx.Request(
                method,
                target,
                headers={"Host": url.authority, "Content-Type": "application/octet-stream"},
                content=content,
                extensions={"timeout": timeout, "trace": trace},
            )
            with self._using(url, line) as http, closing(http.handle_request(request)) as response:
                http.stream = response.extensions["network_stream"]
                end = time.monotonic() + 4 * seconds
                for chunk in response.iter_raw():
                    body += chunk
                    if len(body) > MAX_ANSWER_BYTES or time.monotonic() > end:
                        raise httpx.ReadError("the answer does not end")
        except (httpx.TransportError, httpx.InvalidURL) as error:
            raise failures.of_network(self.url, self._proxy, error) from None
        except (ConfigError, StorageError) as error:
            raise Failed(error) from None
        return response.status_code, bytes(body)

    @contextmanager
    def _using(self, url: Url, line: Line) -> Iterator[_Connection]:
        with self._lock:
            while self._idle and time.monotonic() - self._idle[0].idle_since > _KEEP_SECONDS:
                self._idle.pop(0).close()
            self._open = self._open or self._opener(url)
            http = self._idle.pop() if self._idle else _Connection(self._open())
        token = _line.set(line)
        try:
            with closing(line):
                if http.stream:
                    line.hold(http.stream)
                yield http
        finally:
            _line.reset(token)
            with self._lock:
                http.idle_since = time.monotonic()
                http.close() if self._closing else self._idle.append(http)

    def _opener(self, url: Url) -> Callable[[], httpcore.ConnectionPool]:
        proxy = proxy_for(url)
        self._proxy = proxy.name if proxy else ""
        return partial(
            _ProxiedPool if proxy else httpcore.ConnectionPool,
            tls_context(self.route, self._credential) if url.scheme == "https" else None,
            proxy.settings if proxy else None,
            network_backend=_Dialler("" if proxy else self.address or url.address.host),
        )


@lru_cache(MAX_URLS)
def _read(text: str) -> tuple[Url, httpx.URL]:
    url = Url.read(text)
    # A certificate has no dot at the end of a name.
    host, port = url.address.host.rstrip("."), url.address.port
    return url, httpx.URL(scheme=url.scheme, host=host, port=port, path=url.prefix + PATH)
