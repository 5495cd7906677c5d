"""The serving side: TLS servers, and the key server and device that SKA's contender needs.

All that goes in or out of its public methods is JSON, so it may run on another host.
"""

import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from bench.tls.contenders import SKA_PSK, Contender
from bench.tls.ends import CLIENT, SERVER, Report
from bench.tls.workers import OpenSsl, Worker
from ska import Device
from ska.common.addresses import Address, free_port
from ska.server import Server
from ska.server.throwaway import ServerProcess

_LOOPBACKS = {"0.0.0.0": "127.0.0.1", "::": "::1"}  # noqa: S104


class Servers:
    """One TLS server for each concurrent client, each on a port of its own."""

    def __init__(
        self,
        openssl: OpenSsl,
        host: str,
        namespace: str | None = None,
        public: Address | None = None,
    ) -> None:
        """Another host reaches this one at `public`, and its servers on the ports that follow."""
        self._openssl, self._host, self._namespace, self._public = openssl, host, namespace, public
        self._workers: dict[int, Worker] = {}
        self._stack = ExitStack()
        self._home: Path | None = None

    def calls(self) -> dict[str, Callable[..., Any]]:
        offered = self.start, self.stop, self.support, self.invite, self.install, self.serve
        return {method.__name__: method for method in (*offered, self.reports)}

    def start(self, lane: int, timeout: float) -> dict[str, Any]:
        self._workers[lane] = worker = Worker(self._openssl, timeout)
        address = Address(self._host, self._public.port + 2 + lane if self._public else 0)
        return {"port": worker.call("listen", address, self._namespace), "tls": worker.version}

    def stop(self, lane: int) -> None:
        self._workers.pop(lane).stop()

    def support(self, lane: int, groups: list[str], signatures: list[str]) -> Any:
        return self._workers[lane].call("support", groups, signatures)

    def invite(self) -> str:
        """Start a key server, enrol this side's device, and return the client's invite."""
        scratch = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-tls-")))
        # On one host it is on loopback, as an emulated path carries only TLS.
        listen = outside = Address("127.0.0.1", free_port())
        if self._public:
            outside = self._public._replace(port=self._public.port + 1)
            listen = outside._replace(host=self._host)
        inside = listen._replace(host=_LOOPBACKS.get(listen.host, listen.host))
        url = f"https://{outside}"
        server = Server.init(scratch / "server", url, authority=scratch / "authority.key")
        self._stack.enter_context(server)
        flags = "--workers", "1", "--listen", str(listen)
        self._stack.enter_context(ServerProcess(server.path, f"https://{inside}", *flags))
        for name in CLIENT, SERVER:
            server.invite(name, scratch / f"{name}.invite")
        self._home = scratch / SERVER
        Device.enroll(scratch / f"{SERVER}.invite", self._home).close()
        return (scratch / f"{CLIENT}.invite").read_text()

    def install(self, lane: int, contender: dict[str, Any], credentials: dict[str, str]) -> None:
        if contender["sig"] == SKA_PSK:
            credentials = {"home": str(self._home)}
        self._workers[lane].call("install", Contender(**contender), credentials, True)

    def serve(self, lanes: list[int], contender: dict[str, Any]) -> None:
        for lane in lanes:
            self._workers[lane].call("serve", Contender(**contender))

    def reports(self, lane: int, patience: float) -> list[Report]:
        """End `serve`. A server that is still held by a broken connection reports nothing."""
        worker = self._workers[lane]
        worker.order("reports")
        return list(worker.answer()) if worker.has_answered(patience) else []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._stack:
            for lane in list(self._workers):
                self.stop(lane)
