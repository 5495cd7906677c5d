"""The vault that is one private file in the server's directory.

Each entry is a key and its digest, in base64, so damage to one shows and harms no other.
"""

import hmac
import json
import secrets
from base64 import b64decode, b64encode
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ska.common import files
from ska.protocol import labels
from ska.protocol.crypto.secret import Secret
from ska.protocol.crypto.symmetric import DIGEST_BYTES, digest
from ska.server.vault import KeyLost
from ska.server.vault.local import LocalVault

FILE = "vault.json"
FORMAT = 2


class EmbeddedVault(LocalVault):
    def __init__(self, directory: Path) -> None:
        super().__init__()
        self._path = directory / FILE

    def create(self) -> None:
        files.create(self._path, _encode({}))

    def protect(self, storage_key: Secret) -> tuple[str, bytes]:
        handle = secrets.token_hex(8)
        self._change({handle: _entry(handle, storage_key)})
        return handle, b""

    def destroy(self, handle: str) -> None:
        self._change({handle: ""})
        super().destroy(handle)

    def release(self, handle: str, protected: bytes) -> Secret:
        _, entries = self._read()
        if handle not in entries:
            raise KeyLost(
                f"{self._path} lacks a key that the store needs; "
                "put back the vault file that belongs with this store"
            )
        with suppress(ValueError):
            key = Secret(b64decode(entries[handle])[:-DIGEST_BYTES])
            if hmac.compare_digest(_entry(handle, key).encode(), entries[handle].encode()):
                return key
        raise self._damaged()

    def upgrade(self) -> None:
        """Give a file of format 1 its digests. A fault in the file shows when a key is used."""
        with suppress(KeyLost), files.Locked(self._path.parent) as directory:
            found, entries = self._read()
            if found < FORMAT:
                directory.replace({FILE: _encode(entries)})

    def _damaged(self) -> KeyLost:
        return KeyLost(f"a key in {self._path} is damaged; restore the file from its backup")

    def _change(self, changes: Mapping[str, str]) -> None:
        """An empty entry removes its key. The format stays, for 0.1 after a failed migration."""
        with files.Locked(self._path.parent) as directory:
            found, entries = self._read()
            kept = {at: text for at, text in {**entries, **changes}.items() if text}
            directory.replace({FILE: _encode(kept, found)})

    def _read(self) -> tuple[int, dict[str, str]]:
        """Return the file's format, and its entries in today's."""
        try:
            data = json.loads(self._path.read_bytes())
            entries = {handle: str(text) for handle, text in data["keys"].items()}
            if data["format"] == 1:
                return 1, {at: _entry(at, Secret(b64decode(key))) for at, key in entries.items()}
            if data["format"] != FORMAT:
                raise KeyLost(
                    f"{self._path} has format {data['format']!r} and this SKA reads {FORMAT}; "
                    "update SKA"
                )
            return FORMAT, entries
        except OSError as error:
            problem = error.strerror
        except ValueError, LookupError, TypeError, AttributeError, RecursionError:
            problem = "it is damaged"
        raise KeyLost(f"cannot read {self._path}: {problem}; restore it from its backup")


def _entry(handle: str, key: Secret) -> str:
    check = digest(labels.VAULT_ENTRY, handle.encode(), key.reveal())
    return b64encode(key.reveal() + check).decode()


def _encode(entries: Mapping[str, str], version: int = FORMAT) -> bytes:
    if version == 1:
        keys = {at: b64decode(text)[:-DIGEST_BYTES] for at, text in entries.items()}
        entries = {at: b64encode(key).decode() for at, key in keys.items()}
    return json.dumps({"format": version, "keys": entries}, indent=1).encode()
