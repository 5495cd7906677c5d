"""Dropping what has run out: links, audit rows and retired keys."""

from ska.server.api import Server
from ska.server.database import Cursor
from ska.server.sealing import SEALED

_DAY = 86_400
# A transaction that began before a rotation may still be sealing under the old key.
_SETTLING_SECONDS = 60


def purge(server: Server, now: int) -> None:
    database = server.store.database
    with database.reading() as cursor:
        expired = cursor.query("SELECT 1 FROM links WHERE expires <= ? LIMIT 1", now)
        surplus = _last_surplus_event(cursor, server.config.max_audit_rows)
    if expired or surplus:
        with database.writing() as cursor:
            cursor.execute("DELETE FROM links WHERE expires <= ?", now)
            cursor.execute("DELETE FROM audit WHERE id <= ?", surplus)


def _last_surplus_event(cursor: Cursor, most: int) -> int:
    [(first, last)] = cursor.query(
        "SELECT (SELECT MIN(id) FROM audit), (SELECT MAX(id) FROM audit)"
    )
    if last is None or last - first < most:
        return 0
    # Count rows, not ids. PostgreSQL spends an id on each repeat of an event, so a device could
    # otherwise push the whole log out.
    rows = cursor.query("SELECT id FROM audit ORDER BY id DESC LIMIT 1 OFFSET ?", most)
    return int(rows[0][0]) if rows else 0


def destroy_retired_keys(server: Server, now: int) -> None:
    """Wrap keys go once no open invite can name them, storage keys once no backup needs them."""
    with server.store.database.reading() as cursor:
        wrap = cursor.query(
            "SELECT handle FROM wrap_keys WHERE retired IS NOT NULL AND NOT EXISTS (SELECT 1 FROM"
            " devices WHERE status = 'invited' AND invite_expires > ? AND invited <= retired)",
            now,
        )
        old = cursor.query(
            "SELECT generation, handle FROM storage_keys WHERE retired < ?",
            now - max(server.config.backup_days * _DAY, _SETTLING_SECONDS),
        )
        storage = [(handle,) for generation, handle in old if not _in_use(cursor, generation)]
    for table, handles in (("wrap_keys", wrap), ("storage_keys", storage)):
        for (handle,) in handles:
            server.vault.destroy(handle)
            with server.store.database.writing() as cursor:
                cursor.execute(f"DELETE FROM {table} WHERE handle = ?", handle)


def _in_use(cursor: Cursor, generation: int) -> bool:
    return any(
        cursor.query(f"SELECT 1 FROM {table} WHERE generation = ? LIMIT 1", generation)
        for table in SEALED
    )
