"""A process for each TLS client and server.

A process of its own gives each end its own CPU clock, lets clients run in parallel, and lets a
user's OpenSSL load without meeting the one that Python uses.
"""

import os
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from bench.errors import BenchError
from bench.tls.ends import End
from bench.tls.library import TlsError
from ska import SkaError


@dataclass(frozen=True)
class OpenSsl:
    """Which OpenSSL to use. By default it is the one inside `cryptography`."""

    libssl: Path | None = None
    providers: tuple[str, ...] = ()

    def environment(self) -> dict[str, str]:
        """A libssl must find its own libcrypto, also where the system has one of that name."""
        environment = dict(os.environ)
        if self.libssl:
            folders = str(self.libssl.parent), environment.get("LD_LIBRARY_PATH")
            environment["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
        return environment


class Worker:
    """Calls the methods of an `End` in another process."""

    def __init__(self, openssl: OpenSsl, timeout: float) -> None:
        self._control, theirs = Pipe()
        with theirs:
            program = "from bench.tls.workers import main; main()"
            self._process = subprocess.Popen(
                [sys.executable, "-Pc", program, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env=openssl.environment(),
                start_new_session=True,
            )
        try:
            libssl = str(openssl.libssl) if openssl.libssl else None
            self.version: str = self.call("start", libssl, openssl.providers, timeout)
        except BaseException:
            self.stop()
            raise

    def order(self, method: str, *arguments: object) -> None:
        # If the process has ended, the wait for its answer says so.
        with suppress(ConnectionError):
            self._control.send((method, arguments))

    def has_answered(self, patience: float) -> bool:
        return self._control.poll(patience)

    def answer(self) -> Any:
        try:
            answer = self._control.recv()
        except EOFError, ConnectionError:
            status = self._process.wait()
            raise BenchError(f"a TLS process ended with status {status}; see above") from None
        if isinstance(answer, BenchError):
            raise answer
        return answer

    def call(self, method: str, *arguments: object) -> Any:
        self.order(method, *arguments)
        return self.answer()

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self._control.close()


def main() -> None:
    control = Connection(int(sys.argv[1]))
    end = End(control)
    with suppress(EOFError, ConnectionError):
        while True:
            method, arguments = control.recv()
            try:
                answer = getattr(end, method)(*arguments)
            except BenchError as error:
                answer = error
            except (OSError, SkaError, TlsError) as error:
                answer = BenchError(f"a TLS process could not {method}: {error}")
            # `serve` has answered before its work.
            if method != "serve" or answer is not None:
                control.send(answer)
