"""A hub that Rosenpass keys, with a Rosenpass process for each spoke."""

from base64 import b64decode
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from bench import machine
from bench.baselines.hub import Hub, Place
from bench.baselines.programs import require, run
from ska.agent.outputs import wg
from ska.protocol.crypto.secret import Secret

PERIOD = 120
"""Its `REKEY_AFTER_TIME_RESPONDER`, which no setting changes."""
_REMEDY = "run `cargo install --locked rosenpass@0.2.3`, as docs/measuring/baselines.md says"


class RosenpassHub(Hub):
    def __init__(self, place: Place, tunnels: int) -> None:
        require(["rosenpass"], _REMEDY)
        super().__init__(place, tunnels)
        self.version = run(["rosenpass", "--version"]).decode().strip()
        with ThreadPoolExecutor(len(machine.usable_cores())) as pool:
            list(pool.map(self._generate, ["hub", *range(tunnels)]))
        peers: list[str | Path] = []
        for number, spoke in enumerate(self.spokes):
            peers += "peer", "public-key", self._public(number)
            peers += "wireguard", self.interface, wg.spell(spoke.public)
        self.process = self._exchange("hub", self.port, *peers)

    def start_spoke(self, number: int) -> None:
        hub = "peer", "public-key", self._public("hub"), "endpoint", f"127.0.0.1:{self.port}"
        self._exchange(
            number, self.port + 1 + number, *hub, "outfile", self.folder / f"{number}.key"
        )

    def spoke_key(self, number: int) -> Secret | None:
        # It may be yet to write the file, or writing it now.
        with suppress(FileNotFoundError, ValueError):
            return Secret(b64decode((self.folder / f"{number}.key").read_bytes()))
        return None

    def _generate(self, name: object) -> None:
        files = "--public-key", self._public(name), "--secret-key", self._secret(name)
        run(["rosenpass", "gen-keys", *files])

    def _exchange(self, name: object, port: int, *peers: str | Path) -> psutil.Process:
        own = "public-key", self._public(name), "secret-key", self._secret(name)
        child = self.spawn("rosenpass", "exchange", *own, "listen", f"127.0.0.1:{port}", *peers)
        return psutil.Process(child.pid)

    def _public(self, name: object) -> Path:
        return self.folder / f"{name}.public"

    def _secret(self, name: object) -> Path:
        return self.folder / f"{name}.secret"
