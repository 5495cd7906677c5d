"""The keystone: the one secret of a deployment that outlasts every rotation and restore.

The vault holds it. The keys of row tags, passes, tickets and stamps are derived from it.
"""

import hmac
import os
from base64 import b64decode, b64encode
from pathlib import Path
from typing import NamedTuple

from ska.common import files
from ska.common.documents import Damaged, Format, Json
from ska.errors import Malformed, StorageError
from ska.protocol import labels
from ska.protocol.crypto.secret import KEY_BYTES, Secret
from ska.protocol.crypto.symmetric import derive, mac
from ska.protocol.structures import pack, unpack
from ska.server.vault import Vault
from ska.server.vault.embedded import EmbeddedVault

FILE = "store.key"
_FORMAT = Format({})


class Keystone(NamedTuple):
    secret: Secret
    pointer: bytes
    """Says where the vault has it, and is no secret."""

    @classmethod
    def make(cls, vault: Vault, check_key: Secret, secret: Secret | None = None) -> Keystone:
        secret = secret or Secret(os.urandom(KEY_BYTES))
        handle, protected = vault.protect(secret)
        check = mac(check_key, handle.encode(), protected)
        return cls(secret, pack(_Pointer(handle, protected, check)))

    @classmethod
    def release(cls, vault: Vault, check_key: Secret, pointer: object) -> Keystone:
        """The pointer picks a key of the vault, where on a shared KMS others can make one too."""
        try:
            handle, protected, check = unpack(_Pointer, pointer)
            if hmac.compare_digest(check, mac(check_key, handle.encode(), protected)):
                return cls(
                    vault.release(handle, protected), pack(_Pointer(handle, protected, check))
                )
        except Malformed, TypeError:
            pass
        raise StorageError(
            "the store's first record is damaged or was changed, or ca.key is not this server's; "
            "check that file, then run `ska restore` with the latest backup"
        )

    @property
    def handle(self) -> str:
        return handle_of(self.pointer)

    def key(self, label: bytes) -> Secret:
        return derive(self.secret, label)

    @property
    def note(self) -> Note:
        return Note(self.key(labels.ROW_KEY), self.pointer)


class _Pointer(NamedTuple):
    handle: str
    protected: bytes
    check: bytes


def handle_of(pointer: bytes) -> str:
    return unpack(_Pointer, pointer).handle


class Note(NamedTuple):
    """What `store.key` holds, so that a revocation is authentic while the vault is away.

    That the file exists says that the store has had tags. Else whoever can write to the store
    could set its format back, and have forgeries migrated.
    """

    row_key: Secret
    pointer: bytes


def has_note(path: Path) -> bool:
    return (path / FILE).exists()


def read_note(path: Path) -> Note | None:
    """Return None if it is missing or damaged: the store and the vault give it again."""

    def read(data: Json) -> Note:
        return Note(Secret(b64decode(data["row_key"])), b64decode(data["pointer"]))

    try:
        return _FORMAT.decode(str(path / FILE), (path / FILE).read_bytes(), read, "")
    except FileNotFoundError, Damaged:
        return None
    except OSError as error:
        raise files.failure("read", path / FILE, error) from None


def write_note(path: Path, note: Note) -> None:
    # The store has its tags by now, so 0.1 has no more use for the vault.
    EmbeddedVault(path).upgrade()
    data = {
        "row_key": b64encode(note.row_key.reveal()).decode(),
        "pointer": b64encode(note.pointer).decode(),
    }
    with files.Locked(path) as locked:
        locked.replace({FILE: _FORMAT.encode(FILE, data)})
