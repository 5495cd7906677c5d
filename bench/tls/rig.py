"""A TLS client and server, on loopback or at the two ends of an emulated link."""

import socket
import subprocess
import sys
import tempfile
from contextlib import AbstractContextManager, ExitStack, nullcontext
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, Self

from bench.errors import BenchError, UsageError
from bench.net import NetworkPath
from bench.tls import chains, exchange
from bench.tls.contenders import Contender
from bench.tls.ends import RUN_ERRORS, End, Keying

START_SECONDS = 120


class RunFailed(Exception):
    """One connection failed, or was not what it should have been."""


class _Server:
    """The server's process. Only its socket is behind the link, so SKA's own calls are not."""

    def __init__(self, link: NetworkPath | None, keying: Keying | None, timeout: float) -> None:
        with link.server.entered() if link else nullcontext():
            listener = socket.create_server((link.server_address if link else "127.0.0.1", 0))
        self.address = listener.getsockname()
        self.control, theirs = Pipe()
        with listener, theirs:
            handles = theirs.fileno(), listener.fileno()
            program = "from bench.tls.server import main; main()"
            self._process = subprocess.Popen(
                [sys.executable, "-Pc", program, *map(str, handles)],
                pass_fds=handles,
                start_new_session=True,
            )
        self.control.send((keying, timeout))

    def reply(self, timeout: float) -> Any:
        try:
            return self.control.recv() if self.control.poll(timeout) else {"error": "timed out"}
        except (EOFError, ConnectionError):
            raise BenchError("the TLS server's process ended; its error is above") from None

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self.control.close()


class Rig:
    """Makes connections one at a time. `timeout` is the longest silence that a run survives."""

    def __init__(
        self,
        link: NetworkPath | None = None,
        keying: tuple[Keying, Keying] | None = None,
        timeout: float = 60,
    ) -> None:
        self._link, self._timeout = link, timeout
        self._client = End(server=False, keying=keying[0] if keying else None)
        self._server_keying = keying[1] if keying else None
        self._server: _Server | None = None
        self._folders: dict[Contender, Path] = {}
        self._cleanup = ExitStack()
        self._root = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="bench-tls-"))
        self._cleanup.callback(self._stop_server)

    def credentials(self, contender: Contender) -> Path:
        """The folder of this contender's certificates, which are made at first use."""
        if contender not in self._folders:
            folder = Path(tempfile.mkdtemp(dir=self._root))
            try:
                if not contender.uses_psk:
                    chains.write_credentials(contender, folder)
                self._client.context(contender, folder)
            except ValueError as error:
                raise UsageError(str(error)) from None
            self._folders[contender] = folder
        return self._folders[contender]

    def connect(self, contender: Contender, size: int = 0) -> dict[str, float]:
        """Make one connection and download `size` bytes. Returns its measures."""
        folder = self.credentials(contender)
        if self._server is None:
            self._server = _Server(self._link, self._server_keying, self._timeout)
        self._server.control.send((contender, folder))
        if self._server.reply(START_SECONDS) != "ready":
            raise BenchError("the TLS server's process did not get ready")
        try:
            return self._run(self._server, contender, folder, size)
        except RunFailed:
            # A new port, so that nothing left of this connection reaches the next.
            self._stop_server()
            raise

    def _run(
        self, server: _Server, contender: Contender, folder: Path, size: int
    ) -> dict[str, float]:
        context = self._client.context(contender, folder)
        before = self._wire_bytes()
        with self._client_side():
            sock = socket.socket()
        try:
            with sock:
                sock.settimeout(self._timeout)
                tls, measures = exchange.download(context, sock, server.address, size)
            report = server.reply(self._timeout)
            digest = exchange.check_negotiated(tls, contender, server=False)
        except RUN_ERRORS as error:
            reason = f"client: {self._client.explain(error)}"
            # A server that hung up knows why.
            if isinstance(error, ConnectionError) and (cause := server.reply(1).get("error")):
                reason += f"; server: {cause}"
            raise RunFailed(reason) from None
        if "error" in report:
            raise RunFailed(f"server: {report['error']}")
        if report["digest"] != digest:
            raise RunFailed("the two ends hold different keys")

        measures["server_cpu_ms"] = report["server_cpu_ms"]
        if self._link:
            measures["wire_bytes"] = self._wire_bytes() - before
        if contender.uses_psk:
            measures["ska_key_ms"] = self._client.key_ms + report["key_ms"]
        return measures

    def _client_side(self) -> AbstractContextManager[None]:
        return self._link.client.entered() if self._link else nullcontext()

    def _wire_bytes(self) -> int:
        return sum(self._link.wire_bytes()) if self._link else 0

    def _stop_server(self) -> None:
        if self._server is not None:
            server, self._server = self._server, None
            server.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()
