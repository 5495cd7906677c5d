"""A throwaway Cosmian KMS, and the published prototype's sequence of `ckms` commands against it."""

import base64
import json
import os
import secrets
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from cryptography.hazmat.primitives.keywrap import InvalidUnwrap, aes_key_unwrap

from bench.baselines.programs import MissingError, ProgramError, require, run
from ska.common.addresses import free_port

VERSION = "5.28.0"
START_SECONDS = 120
SHARE_BYTES = 16
ARGON2 = ("-id", "-t", "3", "-m", "16", "-p", "4")
# In Covercrypt, `::+` makes an attribute hybridised: it adds ML-KEM to the classical scheme.
ATTRIBUTES = {"Share": ["First::+", "Second::+"]}
POLICIES = ("Share::First", "Share::Second")

_START = Path(__file__).parents[2] / "kms-config" / "start.sh"


def build_folder() -> Path:
    """Where `kms-config/build.sh` leaves its work."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "ska" / f"cosmian-{VERSION}"


def _built(program: str, option: str) -> Path:
    """Only look for a build: making one takes ten minutes, which nobody should meet unasked."""
    path = build_folder() / "bin" / program
    if not (path.exists() and _START.exists()):
        raise MissingError(
            f"{program} is not available; in a clone of SKA, run `kms-config/build.sh{option}`, "
            "and run bench from that clone"
        )
    return path


@dataclass(frozen=True)
class Kms:
    folder: Path
    url: str

    @property
    def config(self) -> Path:
        """The file that `ska init --kms` takes."""
        return self.folder / "client.toml"


@contextmanager
def cosmian(folder: Path) -> Iterator[Kms]:
    """Run Cosmian on loopback, with mutual TLS and RSA certificates as the prototype had."""
    _built("cosmian_kms", "")
    port = free_port()
    kms, log_path = Kms(folder, f"https://127.0.0.1:{port}"), folder / "log"
    command = [str(_START), "--dir", str(folder), "--port", str(port), "--rsa"]
    with log_path.open("wb") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            deadline = time.monotonic() + START_SECONDS
            while not kms.config.exists():
                if process.poll() is not None or time.monotonic() > deadline:
                    reason = " ".join(log_path.read_text().split())[-300:]
                    raise ProgramError(f"Cosmian did not start: {reason}")
                time.sleep(0.05)
            yield kms
        finally:
            process.kill()


class Route(NamedTuple):
    """How one share is wrapped and unwrapped."""

    family: str
    policies: list[str]
    public_key: str
    private_key: str


class Prototype:
    """The `hybrid` agreement of Nugroho, Ikram and Kaafar: 15 `ckms` processes and one `argon2`."""

    def __init__(self, kms: Kms) -> None:
        self._program = _built("ckms", " --ckms")
        require(["argon2"], "on Debian, install argon2")
        self._folder = kms.folder
        settings = {
            "server_url": kms.url,
            "verified_cert": (kms.folder / "ca.pem").read_text(),
            "tls_client_pem_cert_path": str(kms.folder / "client.pem"),
            "tls_client_pem_key_path": str(kms.folder / "client.key"),
        }
        lines = (f"{name} = {json.dumps(value)}" for name, value in settings.items())
        self._config = kms.folder / "ckms.toml"
        self._config.write_text("\n".join(["[http_config]", *lines]))
        self._attributes = kms.folder / "attributes.json"
        self._attributes.write_text(json.dumps(ATTRIBUTES))
        self._environment = os.environ | {"COSMIAN_KMS_CLI_FORMAT": "json"}

    def create_keys(self) -> list[Route]:
        """The first four commands, which make the KMS keys for the four shares."""

        def pair(command: str, *arguments: str | Path) -> tuple[str, str]:
            made = json.loads(self._ckms(self._folder, command, *arguments))
            return made["public_key_unique_identifier"], made["private_key_unique_identifier"]

        routes = [Route("ec", [], *pair("ec keys create"))] * 2
        public, master = pair("cc keys create-master-key-pair -s", self._attributes)
        for policy in POLICIES:
            user_key = self._create(self._folder, "cc keys create-user-key", master, policy)
            routes.append(Route("cc", [policy], public, user_key))
        return routes

    def agree(self, routes: list[Route] | None = None) -> None:
        """Run the sequence, with new KMS keys unless given some. Check the shares and the key."""
        with tempfile.TemporaryDirectory(dir=self._folder) as name:
            self._sequence(Path(name), routes or self.create_keys())

    def _ckms(self, work: Path, command: str, *arguments: str | Path) -> bytes:
        words = [self._program, "-c", self._config, *command.split(), *arguments]
        return run(words, env=self._environment, cwd=work)

    def _create(self, work: Path, command: str, *arguments: str) -> str:
        return str(json.loads(self._ckms(work, command, *arguments))["unique_identifier"])

    def _sequence(self, work: Path, routes: list[Route]) -> None:
        ckms, create = partial(self._ckms, work), partial(self._create, work)
        shares = [secrets.token_bytes(SHARE_BYTES) for _ in routes]
        for index, (family, policies, public, _) in enumerate(routes):
            (work / f"{index}.in").write_bytes(shares[index])
            ckms(f"{family} encrypt {index}.in", *policies, "-k", public, "-o", f"{index}.enc")
        for index, (family, _, _, private) in enumerate(routes):
            ckms(f"{family} decrypt {index}.enc", "-k", private, "-o", f"{index}.out")
            if (work / f"{index}.out").read_bytes() != shares[index]:
                raise ProgramError("ckms did not return the share that it was given")

        combined = base64.b64encode(b"".join(shares))
        derived = bytes.fromhex(
            run(["argon2", secrets.token_hex(8), *ARGON2, "-r"], stdin=combined).decode()
        )
        (work / "derived").write_bytes(derived)
        wrapper = create("sym keys import derived -f aes")
        root = create("sym keys create")
        ckms("sym keys export root -f raw -m nist-key-wrap", "-k", root, "-w", wrapper)
        try:
            aes_key_unwrap(derived, (work / "root").read_bytes())
        except InvalidUnwrap:
            raise ProgramError("the exported key is not wrapped under the derived one") from None
