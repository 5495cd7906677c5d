"""The agent's files, in a device's home.

agent/agent.toml           the settings, written by the user
agent/authority.json       the CA of this agent and its consumers
agent/server.pem           the listener's certificate and key, made at each start
agent/HASH.NAME.consumer   one consumer, under the SHA-256 of its certificate or PSK
agent/wireguard.json       the outputs of every kind, and each tunnel's state, without its key
agent/wireguard.spare      the same as of the agent's start, in case the former is lost
agent/claims.json          the static keys that peers have announced
agent/running/             locked by the running agent, and holds its socket for reloads

A consumer is found by its file's name, so damage to a file shuts out that one alone, and cannot
keep it from being revoked.
"""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress

from ska.common import files
from ska.common.documents import Damaged, Format, Json
from ska.errors import ConfigError, StorageError
from ska.protocol.names import read_name

AUTHORITY = "authority.json"
REPORT = "wireguard.json"
SPARE_REPORT = "wireguard.spare"
CLAIMS = "claims.json"
CONSUMER = ".consumer"


_LOCK_SECONDS = 5
_NEW_AUTHORITY = "put it back, or else remove it, revoke every consumer and add each again"
_MEMBERS_OF_1 = {AUTHORITY: ("key", "certificate"), REPORT: ("stopped", "tunnels")}


def _from_1(name: str, data: Json) -> Json:
    """With no checksum, only a missing member shows damage."""
    kept = {member: data[member] for member in _MEMBERS_OF_1.get(name, ("name", "created_at"))}
    if name == REPORT:
        return kept | _tunnels_from_1(kept["tunnels"])
    return kept | {"peers": []} if name.endswith(CONSUMER) else kept


def _tunnels_from_1(tunnels: list[Json]) -> Json:
    """Of the settings, closing needs only each interface's peers."""
    outputs: dict[str, Json] = {}
    rows = []
    for old in tunnels:
        named = {"kind": "wireguard", "name": old["interface"]}
        output = outputs.setdefault(
            old["interface"], named | {"port": 0, "timing": [1, 2], "peers": []}
        )
        output["peers"].append([old["peer"], old["public_key"], None])
        rows.append(named | {member: old[member] for member in ("peer", "public_key", "period")})
    return {"outputs": list(outputs.values()), "tunnels": rows}


FORMAT = Format({1: _from_1})


def consumer_file(fingerprint: str, name: str) -> str:
    return f"{fingerprint}.{name}{CONSUMER}"


def read_consumer_file(file: str) -> tuple[str, str]:
    """Return the fingerprint and the name. Format 1 had the name inside, where it may be lost."""
    fingerprint, _, name = file.removesuffix(CONSUMER).partition(".")
    return fingerprint, name or f"unnamed-{fingerprint[:8]}"


def _remedy(name: str) -> str:
    if name.endswith(CONSUMER):
        return f"run `ska consumer {read_consumer_file(name)[1]} --revoke`, and add it again"
    if name == AUTHORITY:
        return _NEW_AUTHORITY
    return "restart the agent, or run `ska agent --close` if it is to stay stopped"


class Folder:
    def __init__(self, home: str) -> None:
        self.home = os.path.abspath(home)
        self.path = os.path.join(self.home, "agent")
        self.running = os.path.join(self.path, "running")

    def exists(self) -> bool:
        return os.path.isdir(self.path)

    def locked(self) -> files.Locked:
        """For writing. Reading needs no lock, as each file is replaced whole."""
        self._make()
        return files.Locked(self.path, _LOCK_SECONDS)

    def consumer_files(self) -> list[str]:
        try:
            names = os.listdir(self.path) if self.exists() else []
        except OSError as error:
            raise files.failure("read", self.path, error) from None
        return sorted(name for name in names if name.endswith(CONSUMER))

    def load[T](self, name: str, decode: Callable[[Json], T]) -> T | None:
        path, raw = os.path.join(self.path, name), self._read(name)
        if raw is not None:
            return FORMAT.decode(path, raw, decode, _remedy(name))
        # A new CA would shut the consumers out, with no word of why.
        if name == AUTHORITY and self.consumer_files():
            raise Damaged(f"{path} is missing; {_NEW_AUTHORITY}")
        return None

    def problems(self) -> list[str]:
        """Say what is wrong with each file, and what to do about it."""
        found = []
        for name in (AUTHORITY, REPORT, SPARE_REPORT, CLAIMS, *self.consumer_files()):
            try:
                self.load(name, dict)
            except StorageError as error:
                found.append(str(error))
        return found

    def migrate(self) -> None:
        """Write the CA and the consumers in today's format. After a crash, it only runs again."""
        if not self._outdated():
            return
        with self.locked() as locked:
            for file, data in self._outdated().items():
                if file == AUTHORITY:
                    save(locked, {file: data})
                else:
                    save(locked, {consumer_file(read_consumer_file(file)[0], data["name"]): data})
                    locked.remove(file)

    def claim(self) -> files.Locked:
        """Become the one agent of this home."""
        self._make()
        # `is_claimed` holds the lock for an instant.
        with suppress(files.LockHeld):
            return files.Locked(self.running, 0.4)
        raise ConfigError(f"an agent is already running on {self.home}; stop it first")

    def is_claimed(self) -> bool:
        if not os.path.isdir(self.running):
            return False
        try:
            with files.Locked(self.running, 0):
                return False
        except files.LockHeld:
            return True

    def _outdated(self) -> dict[str, Json]:
        """What is damaged stays as it is, for `problems` to name."""
        old = [file for file in self.consumer_files() if file.count(".") == 1]
        if not FORMAT.is_current(AUTHORITY, self._read(AUTHORITY) or b""):
            old.append(AUTHORITY)
        found: dict[str, Json] = {}
        for file in old:
            with suppress(StorageError):
                if data := self.load(file, _named):
                    found[file] = data
        return found

    def _read(self, name: str) -> bytes | None:
        try:
            with open(path := os.path.join(self.path, name), "rb") as file:
                return file.read()
        except FileNotFoundError:
            return None
        except OSError as error:
            raise files.failure("read", path, error) from None

    def _make(self) -> None:
        if not os.path.isdir(self.running):
            for path in (self.path, self.running):
                files.make_directory(path)
                files.give_to_owner(path)


def _named(data: Json) -> Json:
    """A consumer's name becomes part of a path."""
    if "name" in data:
        read_name(data["name"].encode())
    return data


def save(locked: files.Locked, changes: Mapping[str, Json]) -> None:
    locked.replace({name: FORMAT.encode(name, data) for name, data in changes.items()})
