"""A throwaway key server, behind calls whose arguments and results fit in JSON.

So the same calls serve on this machine, and through `bench.remote` on another.
"""

import hashlib
import json
import os
import sys
import tempfile
import time
import tomllib
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path
from typing import Any

import psutil

from bench import machine
from bench.errors import BenchError
from bench.net import Namespace, NetworkPath
from ska.common.addresses import Address
from ska.server import Server, config
from ska.server.throwaway import ServerProcess
from ska.server.vault import kms_config

_SERVE = (sys.executable, "-Pm", "bench.agreement.serve")


class Host:
    """The server lives from `start` until `stack` is closed."""

    def __init__(
        self, stack: ExitStack, listen: Address, kms: Path | None, path: NetworkPath | None = None
    ) -> None:
        self._stack, self._listen, self._kms, self._path = stack, listen, kms, path
        self._scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ska-bench-")))

    @property
    def calls(self) -> dict[str, Callable[..., Any]]:
        offered = self.start, self.invites, self.cpu_ms, self.stages, self.digest
        return {call.__name__: call for call in offered}

    def start(
        self,
        url: str,
        profile: str,
        argon2: str | None,
        vault: str,
        schemes: dict[str, Any],
        workers: int | None,
        observe: bool,
    ) -> dict[str, Any]:
        """Start a server that devices reach at `url`, and return what cells should record."""
        if vault == "cosmian" and not self._kms:
            raise BenchError("it has no KMS. Start it with --kms FILE.")
        if vault == "cosmian" and (kind := kms_config.kind(self._kms)) != vault:
            raise BenchError(f"--kms names a {kind} vault. Give it the file of a Cosmian KMS.")
        kms, folder = self._kms if vault == "cosmian" else None, self._scratch / "server"
        # For the health check, should `url` lead through NAT or a tap.
        inside = f"https://{self._listen}".replace("//0.0.0.0:", "//127.0.0.1:")
        authority = self._scratch / "authority.key"
        Server.init(
            folder, url, profile=profile, allow_classic=True, kms=kms, authority=authority
        ).close()
        changes: dict[str, Any] = {"listen": str(self._listen), "schemes": schemes}
        if argon2:
            cost = map(int, argon2.split("/"))
            changes["argon2"] = dict(zip(("passes", "memory_kib", "lanes"), cost, strict=True))
        edit_settings(folder / config.FILE, changes)
        self._server = self._stack.enter_context(Server.open(folder, authority=authority))
        settings = config.load(folder)

        stage_log = self._scratch / "stages"
        self._stage_log = self._stack.enter_context(stage_log.open("w+"))
        flags = ["--parent", str(os.getpid()), "--workers", str(workers or settings.workers)]
        if observe:
            flags += ["--stage-log", str(stage_log)]
        if self._path and kms:
            flags += ["--outside", self._stack.enter_context(Namespace(Namespace.CURRENT)).path]
        process = ServerProcess(folder, inside, *flags, command=_SERVE)
        # Its state is thrown away, so nothing is gained by waiting for a graceful stop.
        self._stack.callback(process.kill)
        with self._path.server.entered() if self._path else nullcontext():
            process.start()
        self._process = psutil.Process(process.pid)
        self._settle()
        cost_used = "/".join(map(str, settings.cost))
        return {"workers": workers or settings.workers, "argon2_cost": cost_used}

    def invites(self, scheme: str, names: list[str]) -> list[str]:
        with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            files = {name: Path(folder, str(number)) for number, name in enumerate(names)}
            self._server.invite_many(files, scheme=scheme)
            return [file.read_text() for file in files.values()]

    def cpu_ms(self) -> float:
        """What all of the server's processes have spent so far."""
        seconds = 0.0
        for process in self._process, *self._process.children(recursive=True):
            with suppress(OSError, psutil.NoSuchProcess):
                seconds += machine.cpu_seconds(process)
        return seconds * 1000

    def stages(self) -> list[tuple[str, float]]:
        """The stages that the server finished since the last call."""
        return [(name, float(ms)) for name, ms in map(str.split, self._stage_log.readlines())]

    def digest(self, device: str, key_id: str) -> str:
        """Collect a session key, and return enough to compare it with the device's."""
        return digest(self._server.collect(device, key_id).reveal())

    def _settle(self) -> None:
        """One worker answers; wait until the others have finished starting too."""
        for _ in range(100):
            before = self.cpu_ms()
            time.sleep(0.1)
            if self.cpu_ms() - before < 5:
                return


def digest(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()


def edit_settings(file: Path, changes: dict[str, Any]) -> None:
    def toml(value: object) -> str:
        if isinstance(value, dict):
            return "{" + ", ".join(f"{toml(k)} = {toml(v)}" for k, v in value.items()) + "}"
        return json.dumps(value, ensure_ascii=False)

    settings = tomllib.loads(file.read_text()) | changes
    file.write_text("".join(f"{toml(key)} = {toml(value)}\n" for key, value in settings.items()))
