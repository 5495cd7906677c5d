"""What the vaults share that use their private keys in this process."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence

from ska.errors import Malformed
from ska.protocol import shares
from ska.protocol.crypto import kem
from ska.protocol.crypto.secret import KEY_BYTES, Secret
from ska.server.vault import KeyLost


class LocalVault(ABC):
    """A private wrap key is kept as a storage key is, so `release` gives it out."""

    def __init__(self) -> None:
        self._openers: dict[str, tuple[Secret, kem.Decapsulate]] = {}

    @abstractmethod
    def protect(self, storage_key: Secret) -> tuple[str, bytes]:
        """The handle alone gives the key again."""

    @abstractmethod
    def release(self, handle: str, protected: bytes) -> Secret: ...

    @abstractmethod
    def _damaged(self) -> KeyLost: ...

    def check(self, kem_name: str) -> None:
        kem.find(kem_name)

    def create_wrap_key(self, kem_name: str) -> tuple[str, bytes]:
        private, public = kem.find(kem_name).generate(os.urandom)
        return self.import_wrap_key(kem_name, private), public

    def import_wrap_key(self, kem_name: str, private: Secret) -> str:
        return self.protect(private)[0]

    def unwrap(self, items: Sequence[tuple[str, str, bytes]]) -> tuple[list[Secret], Secret]:
        kems = {handle: name for handle, name, _ in items}
        openers = {handle: self._opener(handle, name) for handle, name in kems.items()}
        return [openers[handle](data) for handle, _, data in items], Secret(os.urandom(KEY_BYTES))

    def destroy(self, handle: str) -> None:
        self._openers.pop(handle, None)

    def stay_signed_in(self) -> None:  # noqa: B027
        """Most have no credential that expires."""

    def close(self) -> None:
        self._openers.clear()

    def _opener(self, handle: str, kem_name: str) -> kem.Decapsulate:
        # Released at each use, so that a key that was erased or withdrawn is of no more use here.
        private = self.release(handle, b"")
        loaded, opener = self._openers.get(handle, (None, None))
        if not opener or loaded != private:
            try:
                opener = shares.opener(kem_name, private)
            except Malformed:
                # The fault is ours, so the device must not hear that its share is bad.
                raise self._damaged() from None
            self._openers[handle] = private, opener
        return opener
