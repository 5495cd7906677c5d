"""Sealing the store's secrets under storage keys, which the vault releases once each."""

import os
from collections.abc import Iterable
from secrets import randbits
from typing import NamedTuple

from ska.errors import AuthenticationFailed
from ska.protocol import labels
from ska.protocol.encoding import join, number, split
from ska.protocol.secret import KEY_BYTES, Secret
from ska.protocol.symmetric import seal, unseal
from ska.server import schema
from ska.server.database import Cursor, StoreUnavailable
from ska.server.vault import Vault

RowKey = tuple[bytes | int, ...]

# Each table with a `secrets` column, and the columns that name one of its rows.
SEALED = {"devices": ("id",), "links": ("issuer", "collector", "id")}


class DamagedRecord(StoreUnavailable):
    def __init__(
        self, message: str = "a record in the store is damaged or was moved; restore a backup"
    ) -> None:
        super().__init__(message)


class NewKey(NamedTuple):
    key: Secret
    handle: str
    protected: bytes


def new_key(vault: Vault) -> NewKey:
    key = Secret(os.urandom(KEY_BYTES))
    return NewKey(key, *vault.protect(key))


class Sealer:
    def __init__(self, vault: Vault) -> None:
        self._vault = vault
        self._keys: dict[int, Secret] = {}

    def add_generation(self, cursor: Cursor, now: int, made: NewKey | None = None) -> int:
        """On a running server, make the key first: a slow vault must not hold a transaction."""
        key, handle, protected = made or new_key(self._vault)
        cursor.execute("UPDATE storage_keys SET retired = ? WHERE retired IS NULL", now)
        # Workers cache keys by generation, so a restored store must not use a number again.
        generation = self.current(cursor) + 1 + randbits(32)
        cursor.execute(
            "INSERT INTO storage_keys VALUES (?, ?, ?, NULL)", generation, handle, protected
        )
        self._keys[generation] = key
        return generation

    def current(self, cursor: Cursor) -> int:
        return int(cursor.query("SELECT COALESCE(MAX(generation), 0) FROM storage_keys")[0][0])

    def key(self, cursor: Cursor, generation: int) -> Secret:
        if generation not in self._keys:
            sql = "SELECT handle, protected FROM storage_keys WHERE generation = ?"
            if not (rows := cursor.query(sql, generation)):
                raise DamagedRecord
            self._keys[generation] = self._vault.release(*rows[0])
        return self._keys[generation]

    def seal(self, cursor: Cursor, row: RowKey, *secrets: Secret) -> tuple[int, bytes]:
        """Return the values of the row's `generation` and `secrets`."""
        return self.seal_under(cursor, self.current(cursor), row, secrets)

    def seal_under(
        self, cursor: Cursor, generation: int, row: RowKey, secrets: Iterable[Secret]
    ) -> tuple[int, bytes]:
        plaintext = join(*(secret.reveal() for secret in secrets))
        key = self.key(cursor, generation)
        return generation, seal(key, labels.RECORD, plaintext, _associated(row), os.urandom)

    def unseal(self, cursor: Cursor, row: RowKey, generation: int, sealed: bytes) -> list[Secret]:
        try:
            plaintext = unseal(
                self.key(cursor, generation), labels.RECORD, sealed, _associated(row)
            )
        except AuthenticationFailed:
            raise DamagedRecord from None
        return list(map(Secret, split(plaintext)))


def _associated(row: RowKey) -> bytes:
    """The tables' keys differ in their number of columns, so this binds the table too."""
    columns = (column if isinstance(column, bytes) else number(column) for column in row)
    return join(number(schema.FORMAT), *columns)
