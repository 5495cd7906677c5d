"""The vault whose keys lie in the store, sealed by a wrapper: a key file, Transit or PKCS#11.

Each key is sealed under a data key of its own, which only the wrapper can give. The handle carries
the sealed key. So every node that has the wrapper has the vault, and a key commits with its row.
"""

import os
import re
import secrets
from base64 import b64decode, b64encode
from typing import NamedTuple, Protocol

from ska.errors import AuthenticationFailed, Malformed
from ska.protocol import labels
from ska.protocol.crypto.secret import Secret
from ska.protocol.crypto.symmetric import seal, unseal
from ska.protocol.encoding import join, split
from ska.server.vault import KeyLost
from ska.server.vault.local import LocalVault

_HANDLE = re.compile(r"([a-z0-9-]+):(ska-[0-9a-f]{32}):([A-Za-z0-9+/=]+)")


class Wrapper(Protocol):
    """Thread-safe and blocking. Any failure raises `VaultUnavailable`. `str` says where it is."""

    kind: str

    def create(self, name: str) -> tuple[Secret, bytes]:
        """Return a new data key, and its wrapped form."""

    def unwrap(self, name: str, wrapped: bytes) -> Secret:
        """The caller finds out whether this is the right key."""

    def destroy(self, name: str) -> None:
        """Erase what the wrapper holds under this name, if anything."""

    def close(self) -> None: ...


class _Entry(NamedTuple):
    name: str
    wrapped: bytes
    sealed: bytes


class SealedVault(LocalVault):
    def __init__(self, wrapper: Wrapper) -> None:
        super().__init__()
        self._wrapper = wrapper

    def protect(self, storage_key: Secret) -> tuple[str, bytes]:
        name = f"ska-{secrets.token_hex(16)}"
        data_key, wrapped = self._wrapper.create(name)
        sealed = seal(data_key, labels.VAULT_ENTRY, storage_key.reveal(), name.encode(), os.urandom)
        return f"{self._wrapper.kind}:{name}:{b64encode(join(wrapped, sealed)).decode()}", b""

    def release(self, handle: str, protected: bytes) -> Secret:
        if not (entry := self._entry(handle)):
            raise KeyLost(
                f"a key that the store needs is in another kind of vault than {self._wrapper}; "
                "set `kms` in ska.toml as it was, or as `ska vault move` has left it"
            )
        data_key = self._wrapper.unwrap(entry.name, entry.wrapped)
        try:
            return Secret(unseal(data_key, labels.VAULT_ENTRY, entry.sealed, entry.name.encode()))
        except AuthenticationFailed:
            raise self._damaged() from None

    def destroy(self, handle: str) -> None:
        if entry := self._entry(handle):
            self._wrapper.destroy(entry.name)
        super().destroy(handle)

    def close(self) -> None:
        super().close()
        self._wrapper.close()

    def _entry(self, handle: str) -> _Entry | None:
        found = _HANDLE.fullmatch(handle)
        if not found or found[1] != self._wrapper.kind:
            return None
        try:
            wrapped, sealed = split(b64decode(found[3]))
        except ValueError, Malformed:
            return None
        return _Entry(found[2], wrapped, sealed)

    def _damaged(self) -> KeyLost:
        return KeyLost(
            f"{self._wrapper} is not the one that sealed a key that the store needs; "
            "put back the one that belongs with this store"
        )
