"""The holder of the server's private wrap keys and of its storage keys."""

import json
import os
import secrets
from base64 import b64decode, b64encode
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

from ska.errors import Malformed, StorageError, Unavailable
from ska.files import Locked
from ska.protocol import kem, shares
from ska.protocol.secret import KEY_BYTES, Secret

FILE = "vault.json"
FORMAT = 1


class VaultUnavailable(Unavailable):
    """The vault is away, refuses us, or failed a request."""


class Vault(Protocol):
    """Thread-safe and blocking. A handle names a key, and is no secret."""

    def check(self, kem_name: str) -> None:
        """Raise `ConfigError` unless keys of this KEM can be held. This needs no connection."""

    def create_wrap_key(self, kem_name: str) -> tuple[str, bytes]:
        """Return the handle and the raw public key."""

    def unwrap(self, items: Sequence[tuple[str, str, bytes]]) -> tuple[list[Secret], Secret]:
        """Open each (handle, KEM, `shares.vault_input`), and draw a fresh root key."""

    def protect(self, storage_key: Secret) -> tuple[str, bytes]:
        """Return a new handle, and what `release` needs besides. The store keeps both."""

    def release(self, handle: str, protected: bytes) -> Secret: ...

    def destroy(self, handle: str) -> None:
        """Erase a key for good. One that is already gone is no error."""

    def close(self) -> None: ...


class EmbeddedVault:
    """Keys in one private file."""

    def __init__(self, directory: Path) -> None:
        self._path = directory / FILE
        self._openers: dict[str, kem.Decapsulate] = {}

    @staticmethod
    def encode(keys: Mapping[str, Secret]) -> bytes:
        texts = {handle: b64encode(key.reveal()).decode() for handle, key in keys.items()}
        return json.dumps({"format": FORMAT, "keys": texts}, indent=1).encode()

    def check(self, kem_name: str) -> None:
        kem.find(kem_name)

    def create_wrap_key(self, kem_name: str) -> tuple[str, bytes]:
        private, public = kem.find(kem_name).generate(os.urandom)
        return self._add(private), public

    def unwrap(self, items: Sequence[tuple[str, str, bytes]]) -> tuple[list[Secret], Secret]:
        opened = [self._opener(handle, name)(data) for handle, name, data in items]
        return opened, Secret(os.urandom(KEY_BYTES))

    def protect(self, storage_key: Secret) -> tuple[str, bytes]:
        return self._add(storage_key), b""

    def release(self, handle: str, protected: bytes) -> Secret:
        try:
            return self._read()[handle]
        except StorageError as error:
            raise VaultUnavailable(str(error)) from None
        except KeyError:
            raise VaultUnavailable(
                f"{self._path} lacks a key that the store needs; "
                "put back the vault file that belongs with this store"
            ) from None

    def destroy(self, handle: str) -> None:
        with Locked(self._path.parent) as directory:
            keys = self._read()
            if keys.pop(handle, None):
                directory.replace({FILE: self.encode(keys)})
        self._openers.pop(handle, None)

    def close(self) -> None:
        self._openers.clear()

    def _opener(self, handle: str, kem_name: str) -> kem.Decapsulate:
        opener = self._openers.get(handle)
        if opener is None:
            try:
                opener = self._openers[handle] = shares.opener(kem_name, self.release(handle, b""))
            except Malformed:
                # The fault is ours, so the device must not hear that its share is bad.
                raise VaultUnavailable(
                    f"a key in {self._path} is damaged; restore the file from its backup"
                ) from None
        return opener

    def _add(self, key: Secret) -> str:
        handle = secrets.token_hex(8)
        with Locked(self._path.parent) as directory:
            directory.replace({FILE: self.encode(self._read() | {handle: key})})
        return handle

    def _read(self) -> dict[str, Secret]:
        try:
            data = json.loads(self._path.read_bytes())
            if data["format"] != FORMAT:
                raise StorageError(
                    f"{self._path} has format {data['format']!r} and this SKA reads {FORMAT}; "
                    "update SKA"
                )
            return {handle: Secret(b64decode(text)) for handle, text in data["keys"].items()}
        except OSError as error:
            problem = error.strerror
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            problem = "it is damaged"
        raise StorageError(f"cannot read {self._path}: {problem}; restore it from its backup")
