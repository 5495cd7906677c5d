"""Sealing the store's secrets under storage keys, which the vault releases once each."""

import os
from collections.abc import Iterable
from secrets import randbits
from typing import NamedTuple

from ska.errors import AuthenticationFailed
from ska.protocol import labels
from ska.protocol.crypto.secret import KEY_BYTES, Secret
from ska.protocol.crypto.symmetric import seal, unseal
from ska.protocol.encoding import join, number, split
from ska.server.store.rows import StorageKeyRow
from ska.server.store.tables import STORAGE_KEYS, DamagedRecord, Rows, Session
from ska.server.vault import Releaser, Vault

RowKey = tuple[bytes | int, ...]

# The seal has a version of its own, so that a migration of the store needs no vault.
_SEAL_VERSION = number(1)


class NewKey(NamedTuple):
    """A storage key that the vault holds, and that the store does not list yet."""

    key: Secret
    handle: str
    protected: bytes

    @classmethod
    def make(cls, vault: Vault) -> NewKey:
        key = Secret(os.urandom(KEY_BYTES))
        return cls(key, *vault.protect(key))


class StorageKeys:
    def __init__(self, session: Session, vault: Releaser, released: dict[int, Secret]) -> None:
        self.rows = Rows(session, STORAGE_KEYS)
        self._vault = vault
        self._released = released

    def current(self) -> StorageKeyRow:
        for row, sound, _ in self.rows.survey("retired IS NULL ORDER BY generation DESC"):
            if sound:
                return row
        raise self.rows.damaged()

    def add(self, made: NewKey, now: int) -> None:
        """Retire the current key."""
        listed = [row for row, sound, _ in self.rows.survey() if sound]
        for row in listed:
            if row.retired is None:
                self.rows.replace(row, row._replace(retired=now))
        # Workers cache keys by generation, so a restored store must not use a number again.
        generation = max((row.generation for row in listed), default=0) + 1 + randbits(32)
        self.rows.add(StorageKeyRow(generation, made.handle, made.protected, None))
        self._released[generation] = made.key

    def key(self, generation: int) -> Secret:
        if generation not in self._released:
            if not (row := self.rows.get(generation)):
                raise self.rows.damaged()
            self._released[generation] = self._vault.release(row.handle, row.protected)
        return self._released[generation]

    def seal(
        self, row: RowKey, secrets: Iterable[Secret], generation: int | None = None
    ) -> tuple[int, bytes]:
        """Return the values of the row's `generation` and `secrets`."""
        generation = generation or self.current().generation
        plaintext = join(*(secret.reveal() for secret in secrets))
        key = self.key(generation)
        return generation, seal(key, labels.RECORD, plaintext, _associated(row), os.urandom)

    def unseal(self, row: RowKey, generation: int, sealed: bytes) -> list[Secret]:
        try:
            plaintext = unseal(self.key(generation), labels.RECORD, sealed, _associated(row))
        except AuthenticationFailed:
            raise DamagedRecord(
                "a record in the store is damaged, or the vault's key is not the one that sealed "
                "it; check the vault, then run `ska restore` with the latest backup"
            ) from None
        return list(map(Secret, split(plaintext)))


def _associated(row: RowKey) -> bytes:
    """The tables' keys differ in their number of columns, so this binds the table too."""
    columns = (column if isinstance(column, bytes) else number(column) for column in row)
    return join(_SEAL_VERSION, *columns)
