"""Replacing the wrap keys and the storage key while the server runs."""

import time
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from ska.server import sealing, tables, upkeep, wrap_keys
from ska.server.api import Server
from ska.server.database import Cursor
from ska.server.sealing import SEALED, NewKey, Sealer
from ska.server.store import Store
from ska.server.vault import Vault, VaultUnavailable


class Rotated(NamedTuple):
    wrap_keys: list[str]
    """The KEMs that have a new key."""
    records_resealed: int
    invites_on_old_keys: int


class NewKeys(NamedTuple):
    """Keys that the vault holds, and that the store does not list yet."""

    storage: NewKey
    wrap: dict[str, tuple[str, bytes]]

    @classmethod
    def make(cls, vault: Vault, kems: Iterable[str]) -> "NewKeys":
        return cls(sealing.new_key(vault), {kem: vault.create_wrap_key(kem) for kem in kems})

    def install(self, cursor: Cursor, sealer: Sealer, now: int) -> int:
        """Retire the keys that these replace, and return the new generation."""
        for kem, key in self.wrap.items():
            # This waits for every invite that holds the key, so the next statement sees them.
            sql = "UPDATE wrap_keys SET retired = -1 WHERE kem = ? AND retired IS NULL"
            cursor.execute(sql, kem)
            wrap_keys.add(cursor, kem, *key)
        # A key is kept for the invites made by `retired`, which other clocks may have stamped.
        [(latest,)] = cursor.query("SELECT MAX(invited) FROM devices WHERE status = 'invited'")
        cursor.execute("UPDATE wrap_keys SET retired = ? WHERE retired = -1", max(now, latest or 0))
        return sealer.add_generation(cursor, now, self.storage)

    def discard(self, vault: Vault) -> None:
        for handle in (self.storage.handle, *(handle for handle, _ in self.wrap.values())):
            vault.destroy(handle)


def rotate(server: Server) -> Rotated:
    """If this is cut short, the server works on, and the next rotation finishes the job."""
    store = server.store
    # An old key that the vault lacks should stop the rotation before it changes anything.
    store.unlock()
    with store.database.reading() as cursor:
        kems = current_kems(cursor, server.config.scheme(None).wrap_kems)
    keys, now = NewKeys.make(server.vault, kems), int(time.time())
    with store.writing() as records:
        # Rotations take turns.
        records.cursor.execute("UPDATE ska_meta SET format = format")
        keys.install(records.cursor, store.sealer, now)
        records.audit(now, "rotated", "", f"storage key, wrap keys {' '.join(kems)}")
        [(invites,)] = records.cursor.query(
            "SELECT COUNT(*) FROM devices WHERE status = 'invited' AND invite_expires > ?", now
        )
    resealed = reseal(store)
    # A worker may be erasing the same key. Workers also try again, and log what keeps failing.
    with suppress(VaultUnavailable):
        upkeep.destroy_retired_keys(server, int(time.time()))
    return Rotated(kems, resealed, invites)


def current_kems(cursor: Cursor, needed: Iterable[str]) -> list[str]:
    return sorted({*needed, *(kem for (kem,) in cursor.query("SELECT kem FROM wrap_keys"))})


def reseal(store: Store) -> int:
    """Bring every record under the current storage key, and return how many were not."""
    sealer, count = store.sealer, 0
    with store.database.reading() as reader:
        generation = sealer.current(reader)
        for table, key in SEALED.items():
            columns = ", ".join((*key, "generation", "secrets"))
            # A row that has changed since it was read was sealed afresh by whoever changed it.
            update = (
                f"UPDATE {table} SET generation = ?, secrets = ?"
                f" WHERE ({', '.join(key)}) = ({tables.marks(key)}) AND secrets = ?"
            )
            for page in tables.pages(reader, table, columns, key, f"generation < {generation}"):
                changes = []
                for row in page:
                    secrets = sealer.unseal(reader, row[:-2], *row[-2:])
                    sealed = sealer.seal_under(reader, generation, row[:-2], secrets)
                    changes.append((*sealed, *row[:-2], row[-1]))
                with store.database.writing() as cursor:
                    count += sum(cursor.execute(update, *change) for change in changes)
    return count
