"""A real `ska serve` in a child process, for the demo, tests and measurements."""

import os
import signal
import ssl
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import httpx

from ska.common.addresses import free_port
from ska.errors import Unavailable
from ska.server import directory
from ska.server.admin.facade import Server

SERVE = (sys.executable, "-m", "ska", "serve")
_START_SECONDS = 90


def probe_context(path: Path) -> ssl.SSLContext:
    """The TLS settings of a health check on the server in `path`."""
    context = ssl.create_default_context(cafile=path / directory.CA)
    context.check_hostname = False  # A node may be asked at any of its addresses.
    context.load_cert_chain(path / directory.PROBE)
    return context


class ServerProcess:
    """Runs `command --dir PATH OPTIONS`, with its output appended to `log`."""

    def __init__(self, path: Path, url: str, *options: str, command: Sequence[str] = SERVE) -> None:
        self.url = url
        self.log = path / "serve.log"
        self._path = path
        self._argv = [*command, "--dir", str(path), *options]
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def pid(self) -> int:
        if self._process is None:
            raise Unavailable("the throwaway server is not running; start it first")
        return self._process.pid

    def start(self) -> None:
        """Return once a worker answers."""
        with self.log.open("ab") as log:
            self._process = process = subprocess.Popen(
                self._argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=0
            )
        deadline = time.monotonic() + _START_SECONDS
        try:
            while process.poll() is None and time.monotonic() < deadline:
                # The files are read each time, as a server with a new CA writes them as it starts.
                with suppress(httpx.TransportError):
                    context = probe_context(self._path)
                    url, left = self.url + "/health", max(deadline - time.monotonic(), 1)
                    if httpx.get(url, verify=context, trust_env=False, timeout=left).is_success:
                        return
                time.sleep(0.02)
            last = self.log.read_text().strip().rpartition("\n")[2]
            raise Unavailable(f"the throwaway server did not start: {last}")
        except BaseException:
            self.kill()
            raise

    def stop(self) -> int | None:
        """Stop it gracefully, and return its exit status."""
        process, self._process = self._process, None
        if process is None:
            return None
        process.terminate()
        return process.wait()

    def kill(self) -> None:
        """`kill -9` of the server and its workers."""
        process, self._process = self._process, None
        if process is not None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


@contextmanager
def throwaway(workers: int = 1, **options: Any) -> Iterator[tuple[Server, Path]]:
    """Yield a running server on loopback, and a scratch folder. `options` go to `Server.init`."""
    with tempfile.TemporaryDirectory(prefix="ska-") as scratch:
        url = f"https://127.0.0.1:{free_port()}"
        with (
            Server.init(
                Path(scratch, "server"), url, authority=Path(scratch, "authority.key"), **options
            ) as server,
            ServerProcess(server.path, url, "--workers", str(workers)),
        ):
            yield server, Path(scratch)
