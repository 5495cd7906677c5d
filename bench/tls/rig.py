"""TLS clients and their servers: on loopback, across an emulated path, or on two hosts."""

import secrets
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from bench.errors import UsageError
from bench.net import NetworkPath
from bench.tls import exchange
from bench.tls.contenders import KNOWN_GROUPS, KNOWN_SIGNATURES, SKA_PSK, STATIC_PSK, Contender
from bench.tls.ends import CLIENT, REAL, Report
from bench.tls.exchange import Measures
from bench.tls.serving import Servers
from bench.tls.workers import OpenSsl, Worker
from ska import Device

_LOOPBACK = "127.0.0.1"
# How long a server has to give its side of a failure.
_EXPLANATION_SECONDS = 2


class RunFailed(Exception):
    """One connection failed, or was not what it should have been."""


class Far(NamedTuple):
    """A serving side: its address, and a way to call the methods of its `Servers`."""

    host: str
    call: Callable[..., Any]


class Burst(NamedTuple):
    connections: list[Measures]
    failures: list[str]
    overall: Measures
    """What can be measured only of all the connections together."""


@dataclass
class _Lane:
    """One client, and the server that it connects to."""

    number: int
    client: Worker
    port: int
    ready: set[Contender] = field(default_factory=set)


class Rig:
    """`timeout` is the longest silence that a connection survives."""

    def __init__(
        self,
        path: NetworkPath | None = None,
        far: Far | None = None,
        openssl: OpenSsl | None = None,
        timeout: float = 60,
    ) -> None:
        self._path, self._openssl, self._timeout = path, openssl or OpenSsl(), timeout
        self._lanes: dict[int, _Lane] = {}
        self._support: dict[str, str] = {}
        self._credentials: dict[Contender, dict[str, str]] = {}
        self._home: Path | None = None
        self.versions: dict[str, str] = {}
        """Of OpenSSL at the `client` and the `server`, once the rig has been used."""
        self._stack = ExitStack()
        if far is None:
            host, namespace = (path.server_address, path.server.path) if path else (_LOOPBACK, None)
            calls = self._stack.enter_context(Servers(self._openssl, host, namespace)).calls()
            far = Far(host, lambda name, **arguments: calls[name](**arguments))
        self._far = far

    def support(self, contender: Contender) -> dict[str, str]:
        """Whether each of its algorithms is real, a stand-in, or size-only."""
        names = [contender.group], [] if contender.external_psk else [contender.signature]
        if any(name not in self._support for each in names for name in each):
            near = self._lane(0).client.call("support", *names)
            far = self._far.call("support", lane=0, groups=names[0], signatures=names[1])
            for kind, asked in zip(("group", "signature"), names, strict=True):
                for name in asked:
                    self._support[name] = self._agreed(kind, name, near.get(name), far.get(name))
        return {name: self._support[name] for each in names for name in each}

    def prepare(self, contender: Contender) -> Contender:
        """Settle which algorithms are stand-ins and make the credentials, or refuse it."""
        support = self.support(contender)
        contender = replace(
            contender,
            group_stands_in=support[contender.group] != REAL,
            sig_stands_in=support.get(contender.signature, REAL) != REAL,
        )
        if contender not in self._credentials:
            if contender.sig == SKA_PSK:
                made = {"home": str(self._enrolled())}
            elif contender.sig == STATIC_PSK:
                made = {"key": secrets.token_hex(32)}
            else:
                made = self._lane(0).client.call("certificates", contender)
            self._credentials[contender] = made
        return contender

    def warm_up(self, contender: Contender, clients: int = 1) -> None:
        """Make each client's first connections. These open SKA's link and get a first ticket."""
        contender = self.prepare(contender)
        for number in range(clients):
            if contender not in (lane := self._lane(number)).ready:
                credentials = self._credentials[contender]
                lane.client.call("install", contender, credentials, False)
                self._far.call(
                    "install", lane=number, contender=asdict(contender), credentials=credentials
                )
                if failures := self._burst([lane], contender, 0, 2, check=False).failures:
                    raise RunFailed(failures[0])
                lane.ready.add(contender)

    def burst(self, contender: Contender, size: int = 0, clients: int = 1, count: int = 1) -> Burst:
        """Let `clients` at once each make `count` connections, each for `size` bytes."""
        try:
            self.warm_up(contender, clients)
        except RunFailed as failure:
            return Burst([], [f"in the warm-up, {failure}"], {})
        lanes = [self._lane(number) for number in range(clients)]
        return self._burst(lanes, self.prepare(contender), size, count, check=True)

    def connect(self, contender: Contender, size: int = 0) -> Measures:
        """Make one connection."""
        connections, failures, overall = self.burst(contender, size)
        if failures:
            raise RunFailed(failures[0])
        return connections[0] | overall

    def _agreed(self, kind: str, name: str, near: str | None, far: str | None) -> str:
        if near != far:
            raise UsageError(
                f"{name} is {near or 'missing'} here and {far or 'missing'} on {self._far.host}. "
                "Give both hosts the same OpenSSL, providers and liboqs."
            )
        if near is None:
            known = KNOWN_GROUPS if kind == "group" else KNOWN_SIGNATURES
            if name in known:
                raise UsageError(
                    f"{self.versions['client']} lacks {name}. Load a --provider that has it, or "
                    "use the OpenSSL that comes with the wheel of cryptography."
                )
            raise UsageError(
                f"unknown or unsupported {kind} {name!r}; use {', '.join(known)}; or name an "
                f"OpenSSL that has it, with --openssl and --provider ({self.versions['client']} "
                "does not)"
            )
        return near

    def _enrolled(self) -> Path:
        if self._home is None:
            scratch = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-tls-"))
            invite, self._home = Path(scratch, "invite"), Path(scratch, CLIENT)
            invite.write_text(self._far.call("invite"))
            Device.enroll(invite, self._home).close()
        return self._home

    def _lane(self, number: int) -> _Lane:
        if number not in self._lanes:
            server = self._far.call("start", lane=number, timeout=self._timeout)
            client = Worker(self._openssl, self._timeout)
            self._lanes[number] = _Lane(number, client, server["port"])
            self.versions = {"client": client.version, "server": server["tls"]}
        return self._lanes[number]

    def _burst(
        self,
        lanes: Sequence[_Lane],
        contender: Contender,
        size: int,
        count: int,
        check: bool,
    ) -> Burst:
        self._far.call("serve", lanes=[lane.number for lane in lanes], contender=asdict(contender))
        namespace = self._path.client.path if self._path else None
        before = self._wire_bytes()
        for lane in lanes:
            address = self._far.host, lane.port
            lane.client.order("connect", contender, address, namespace, size, count)
        reports, starts, ends = zip(*(lane.client.answer() for lane in lanes), strict=True)

        burst = Burst([], [], {})
        for lane, own in zip(lanes, reports, strict=True):
            patience = _EXPLANATION_SECONDS if "error" in own[-1] else self._timeout
            served = self._far.call("reports", lane=lane.number, patience=patience)
            failed = len(burst.failures)
            for client, server in zip(own, [*served, *[None] * len(own)], strict=False):
                try:
                    burst.connections.append(_joined(client, server, contender if check else None))
                except RunFailed as failure:
                    burst.failures.append(str(failure))
            if len(burst.failures) > failed:
                # New processes, so that nothing left of that connection holds up the next.
                self._lanes.pop(lane.number).client.stop()
                self._far.call("stop", lane=lane.number)
        if made := len(burst.connections):
            if self._path and not burst.failures:
                burst.overall["wire_bytes"] = (self._wire_bytes() - before) / made
            if count > 1:
                burst.overall["handshakes_per_second"] = made / (max(ends) - min(starts))
        return burst

    def _wire_bytes(self) -> int:
        return sum(self._path.wire_bytes()) if self._path else 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._stack:
            for lane in self._lanes.values():
                lane.client.stop()


def _joined(client: Report, server: Report | None, wanted: Contender | None) -> Measures:
    """One connection's measures from both of its ends, if it was what it should have been."""
    ends = {"client": client, "server": server or {}}
    if errors := [f"{name}: {end['error']}" for name, end in ends.items() if "error" in end]:
        raise RunFailed("; ".join(errors))
    if server is None:
        raise RunFailed("the server did not report")
    if client["negotiated"]["key digest"] != server["negotiated"]["key digest"]:
        raise RunFailed("the two ends hold different keys")
    for name, end in ends.items():
        if wanted and (fault := exchange.fallback(end["negotiated"], wanted, server=end is server)):
            raise RunFailed(f"{name}: {fault}")
    near, far = client["measures"], server["measures"]
    return {name: near.get(name, 0) + far.get(name, 0) for name in near | far}
