"""The store's list of wrap keys: one current key for each KEM, and the retired ones."""

from ska.errors import Unavailable
from ska.protocol import exchange
from ska.protocol.scheme import Scheme
from ska.protocol.shares import WrapKey
from ska.server.database import Cursor, Database
from ska.server.vault import Vault, VaultUnavailable


def enable(database: Database, vault: Vault, scheme: Scheme) -> tuple[WrapKey, ...]:
    """Make the server ready for devices of `scheme`, and return its current wrap keys."""
    for kem in scheme.wrap_kems:
        vault.check(kem)
    limit = exchange.request_limit(scheme)
    with database.reading() as cursor:
        present = {
            kem for (kem,) in cursor.query("SELECT kem FROM wrap_keys WHERE retired IS NULL")
        }
        ready = present.issuperset(scheme.wrap_kems) and request_limit(cursor) >= limit
    if not ready:
        made = {kem: vault.create_wrap_key(kem) for kem in scheme.wrap_kems if kem not in present}
        with database.writing() as cursor:
            surplus = [key[0] for kem, key in made.items() if not add(cursor, kem, *key)]
            raise_request_limit(cursor, limit)
        for handle in surplus:
            vault.destroy(handle)
    with database.reading() as cursor:
        return current(cursor, scheme)


def add(cursor: Cursor, kem: str, handle: str, public: bytes) -> bool:
    """Return whether the KEM had no current key."""
    sql = "INSERT INTO wrap_keys VALUES (?, ?, ?, NULL, ?) ON CONFLICT DO NOTHING"
    return bool(cursor.execute(sql, WrapKey(kem, public).id, kem, handle, public))


def request_limit(cursor: Cursor) -> int:
    return int(cursor.query("SELECT request_limit FROM ska_meta")[0][0])


def raise_request_limit(cursor: Cursor, limit: int) -> None:
    cursor.execute("UPDATE ska_meta SET request_limit = ? WHERE request_limit < ?", limit, limit)


def current(cursor: Cursor, scheme: Scheme) -> tuple[WrapKey, ...]:
    return tuple(WrapKey(kem, _current(cursor, "public", kem)) for kem in scheme.wrap_kems)


def current_ids(cursor: Cursor, scheme: Scheme) -> tuple[bytes, ...]:
    return tuple(_current(cursor, "id", kem) for kem in scheme.wrap_kems)


def handles(cursor: Cursor, ids: tuple[bytes, ...]) -> dict[str, str]:
    """Return the vault's handle of each key, by KEM."""
    marks = ", ".join("?" * len(ids))
    rows = cursor.query(f"SELECT kem, handle FROM wrap_keys WHERE id IN ({marks})", *ids)
    if len(rows) != len(ids):
        raise VaultUnavailable(
            "a wrap key that a request needs is gone; give the device a new invite"
        )
    return {row[0]: row[1] for row in rows}


def hold(cursor: Cursor, keys: tuple[WrapKey, ...]) -> None:
    """Keep current keys from being retired until this transaction's invites can be seen."""
    for key in keys:
        sql = "UPDATE wrap_keys SET retired = NULL WHERE id = ? AND retired IS NULL"
        if not cursor.execute(sql, key.id):
            raise Unavailable("the wrap keys were rotated just now; run the command again")


def _current(cursor: Cursor, column: str, kem: str) -> bytes:
    rows = cursor.query(f"SELECT {column} FROM wrap_keys WHERE kem = ? AND retired IS NULL", kem)
    if not rows:
        raise VaultUnavailable(f"the store lists no wrap key for {kem}; run `ska rotate`")
    return bytes(rows[0][0])
