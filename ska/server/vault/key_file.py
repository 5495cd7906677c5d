"""The wrapper that is one key in a file, from which each data key is derived.

It holds nothing for any one key, so it has nothing to erase: a sealed key goes with its row.
"""

from ska.protocol import labels
from ska.protocol.crypto.secret import Secret
from ska.protocol.crypto.symmetric import derive
from ska.server.vault import outage
from ska.server.vault.kms_config import KeyFileConfig


class KeyFile:
    kind = "key-file"

    def __init__(self, settings: KeyFileConfig) -> None:
        self._settings = settings

    def __str__(self) -> str:
        return f"the key file {self._settings.key_file}"

    def create(self, name: str) -> tuple[Secret, bytes]:
        return self.unwrap(name, b""), b""

    def unwrap(self, name: str, wrapped: bytes) -> Secret:
        # Read at each use, so that health shows a lost file before a restart does.
        with outage():
            return derive(self._settings.key(), labels.DATA_KEY, name.encode())

    def destroy(self, name: str) -> None:
        pass

    def close(self) -> None:
        pass
