"""Sealing the store's secrets under storage keys, which the vault releases once each."""

import os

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


class Sealer:
    def __init__(self, vault: Vault) -> None:
        self._vault = vault
        self._keys: dict[int, Secret] = {}

    def add_generation(self, cursor: Cursor, now: int) -> int:
        key = Secret(os.urandom(KEY_BYTES))
        handle, protected = self._vault.protect(key)
        cursor.execute("UPDATE storage_keys SET retired = ? WHERE retired IS NULL", now)
        generation = self.current(cursor) + 1
        cursor.execute(
            "INSERT INTO storage_keys VALUES (?, ?, ?, NULL)", generation, handle, protected
        )
        return generation

    def current(self, cursor: Cursor) -> int:
        return int(cursor.query("SELECT COALESCE(MAX(generation), 0) FROM storage_keys")[0][0])

    def key(self, cursor: Cursor, generation: int) -> Secret:
        if generation not in self._keys:
            sql = "SELECT handle, protected FROM storage_keys WHERE generation = ?"
            if not (rows := cursor.query(sql, generation)):
                raise _damaged()
            self._keys[generation] = self._vault.release(*rows[0])
        return self._keys[generation]

    def seal(self, cursor: Cursor, row: RowKey, *secrets: Secret) -> tuple[int, bytes]:
        """Return the values of the row's `generation` and `secrets`."""
        generation = self.current(cursor)
        plaintext = join(*(secret.reveal() for secret in secrets))
        key = self.key(cursor, generation)
        return generation, seal(key, labels.RECORD, plaintext, _associated(row), os.urandom)

    def unseal(self, cursor: Cursor, row: RowKey, generation: int, sealed: bytes) -> list[Secret]:
        try:
            plaintext = unseal(
                self.key(cursor, generation), labels.RECORD, sealed, _associated(row)
            )
        except AuthenticationFailed:
            raise _damaged() from None
        return list(map(Secret, split(plaintext)))


def _associated(row: RowKey) -> bytes:
    """The tables' keys differ in their number of columns, so this binds the table too."""
    columns = (column if isinstance(column, bytes) else number(column) for column in row)
    return join(number(schema.FORMAT), *columns)


def _damaged() -> StoreUnavailable:
    return StoreUnavailable("a record in the store is damaged or was moved; restore a backup")
