"""The holder of the server's private wrap keys and of its storage keys."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

from ska.errors import ConfigError, Unavailable
from ska.protocol.crypto.secret import Secret


class VaultUnavailable(Unavailable):
    """The vault is away, refuses us, or failed a request."""


class KeyLost(VaultUnavailable):
    """The vault lacks a key, or holds it damaged. Waiting does not mend that."""


@contextmanager
def outage() -> Iterator[None]:
    """A credential that can no longer be read is an outage of the vault like any other."""
    try:
        yield
    except ConfigError as error:
        raise VaultUnavailable(str(error)) from None


class Releaser(Protocol):
    """All that the store needs of a vault."""

    def release(self, handle: str, protected: bytes) -> Secret: ...


class Vault(Releaser, Protocol):
    """Thread-safe and blocking. A handle names a key, and is no secret."""

    def check(self, kem_name: str) -> None:
        """Raise `ConfigError` unless keys of this KEM can be held. This needs no connection."""

    def create_wrap_key(self, kem_name: str) -> tuple[str, bytes]:
        """Return the handle and the raw public key."""

    def import_wrap_key(self, kem_name: str, private: Secret) -> str:
        """Take a key that comes from another vault, and return its handle."""

    def unwrap(self, items: Sequence[tuple[str, str, bytes]]) -> tuple[list[Secret], Secret]:
        """Open each (handle, KEM, `shares.vault_input`), and draw a fresh root key."""

    def protect(self, storage_key: Secret) -> tuple[str, bytes]:
        """Return a new handle, and what `release` needs besides. The store keeps both."""

    def destroy(self, handle: str) -> None:
        """Erase all that the vault holds of a key. One that is already gone is no error."""

    def stay_signed_in(self) -> None:
        """Renew a credential that would expire, if that is due. Call it every few seconds."""

    def close(self) -> None: ...
