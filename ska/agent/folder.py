"""The agent's files, in a device's home.

agent/agent.toml       the settings, written by the user
agent/authority.json   the CA of this agent and its consumers
agent/server.pem       the listener's certificate and key, made at each start
agent/HASH.consumer    one consumer, under the SHA-256 of its certificate
agent/wireguard.json   each tunnel's state, without its key
agent/running/         locked by the running agent
"""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from ska.common import files
from ska.errors import ConfigError, StorageError

FORMAT = 1

T = TypeVar("T")
Json = dict[str, Any]


class Folder:
    def __init__(self, home: str) -> None:
        self.path = os.path.join(home, "agent")
        self._running = os.path.join(self.path, "running")

    def locked(self) -> files.Locked:
        if not os.path.isdir(self._running):
            for path in (self.path, self._running):
                files.make_directory(path)
                files.give_to_owner(path)
        return files.Locked(self.path)

    def load(self, name: str, decode: Callable[[Json], T]) -> T | None:
        path = os.path.join(self.path, name)
        try:
            with open(path, "rb") as file:
                data = json.load(file)
            if data["format"] != FORMAT:
                raise StorageError(
                    f"{path} has format {data['format']!r} and this SKA reads {FORMAT}; update SKA"
                )
            return decode(data)
        except FileNotFoundError:
            return None
        except OSError as error:
            raise files.failure("read", path, error) from None
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise StorageError(f"{path} is damaged; restore it, or remove it") from None

    def claim(self) -> files.Locked:
        """Become the one agent of this home."""
        with self.locked():
            pass
        # `is_claimed` holds the lock for an instant.
        with suppress(files.LockHeld):
            return files.Locked(self._running, 0.4)
        home = os.path.dirname(self.path)
        raise ConfigError(f"an agent is already running on {home}; stop it first")

    def is_claimed(self) -> bool:
        try:
            with files.Locked(self._running, 0):
                return False
        except files.LockHeld:
            return True


def encode(data: Json) -> bytes:
    return json.dumps({"format": FORMAT} | data).encode()
