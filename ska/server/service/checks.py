"""Whether this node can serve. Each check raises the true cause."""

import os
from collections.abc import Iterable, Mapping

from ska.errors import Malformed
from ska.protocol import shares
from ska.protocol.crypto.secret import KEY_BYTES, Secret
from ska.protocol.shares import WrapKey
from ska.server.directory import Directory
from ska.server.vault import KeyLost, Vault


def check_store(directory: Directory) -> None:
    directory.store.check_writable()
    with directory.store.reading() as records:
        records.storage_keys.current()


def check_vault(directory: Directory) -> None:
    """Use each current key, as the next enrolment would."""
    directory.release_keystone()
    vault = directory.vault
    with directory.store.reading() as records:
        storage = records.storage_keys.current()
        keys = records.wrap_keys.current(records.wrap_keys.kems())
        handles = records.wrap_keys.handles(key.id for key in keys)
    vault.release(storage.handle, storage.protected)
    check_wrap_keys(vault, keys, handles)
    with directory.store.reading() as records:
        records.check_keys()


def check_wrap_keys(vault: Vault, keys: Iterable[WrapKey], handles: Mapping[str, str]) -> None:
    """`handles` go by KEM."""
    share = Secret(os.urandom(KEY_BYTES))
    boxes = {key.kem: shares.wrap(key, share, b"", 0) for key in keys}
    try:
        items = [(handles[kem], kem, shares.vault_input(kem, box)) for kem, box in boxes.items()]
        for (kem, box), opened in zip(boxes.items(), vault.unwrap(items)[0], strict=True):
            shares.unwrap(kem, box, opened, b"", 0)
    except Malformed:
        raise KeyLost(
            "a wrap key in the vault is not the one that the store lists; "
            "restore the vault from its backup, or run `ska rotate`"
        ) from None
