"""A real `ska agent` in a child process, for tests and measurements."""

import os
import socket
import ssl
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from ska.agent.consumers.credentials import Consumers
from ska.agent.folder import Folder
from ska.common.addresses import free_port
from ska.device import Device
from ska.errors import Unavailable

AGENT = (sys.executable, "-m", "ska", "agent")
_START_SECONDS = 90


class AgentProcess:
    """Runs on a free loopback port, with a consumer in `bundle` and its output in `log`."""

    def __init__(self, home: Path, *options: str, command: Sequence[str] = AGENT) -> None:
        self.home = home
        self.port = free_port()
        self.log = home / "agent.log"
        self.bundle = home / "consumer"
        if not self.bundle.exists():
            with Device.open(home) as device:
                Consumers(Folder(device.home), device.name).add("throwaway", str(self.bundle))
        self._argv = [*command, "--home", str(home), "--listen", f"127.0.0.1:{self.port}", *options]
        self.process: subprocess.Popen[bytes] | None = None

    def context(self) -> ssl.SSLContext:
        """The TLS settings of the consumer."""
        context = ssl.create_default_context(cafile=self.bundle / "ca.pem")
        context.load_cert_chain(self.bundle / "cert.pem", self.bundle / "key.pem")
        return context

    def start(self) -> None:
        """Return once the agent says that it is ready, as it does to systemd."""
        with (
            tempfile.TemporaryDirectory() as scratch,
            socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notices,
            self.log.open("ab") as log,
        ):
            notices.bind(path := os.path.join(scratch, "notify"))
            notices.settimeout(0.05)
            self.process = process = subprocess.Popen(
                self._argv,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | {"NOTIFY_SOCKET": path},
                process_group=0,
            )
            deadline = time.monotonic() + _START_SECONDS
            try:
                while process.poll() is None and time.monotonic() < deadline:
                    with suppress(TimeoutError):
                        if notices.recv(64) == b"READY=1":
                            return
                last = self.log.read_text().strip().rpartition("\n")[2]
                raise Unavailable(f"the throwaway agent did not start: {last}")
            except BaseException:
                self.stop(kill=True)
                raise

    def stop(self, *, kill: bool = False) -> int | None:
        """Return its exit status."""
        process, self.process = self.process, None
        if process is None:
            return None
        (process.kill if kill else process.terminate)()
        return process.wait()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
