"""Dropping what has run out: links, audit rows and retired keys."""

from ska.server.api import Server

_DAY = 86_400


def purge(server: Server, now: int) -> None:
    database = server.store.database
    with database.reading() as cursor:
        expired = cursor.query("SELECT 1 FROM links WHERE expires <= ? LIMIT 1", now)
        [(first,)] = cursor.query("SELECT COALESCE(MIN(id), 0) FROM audit")
        [(last,)] = cursor.query("SELECT COALESCE(MAX(id), 0) FROM audit")
    surplus = last - server.config.max_audit_rows
    if expired or first <= surplus:
        with database.writing() as cursor:
            cursor.execute("DELETE FROM links WHERE expires <= ?", now)
            cursor.execute("DELETE FROM audit WHERE id <= ?", surplus)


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
            now - server.config.backup_days * _DAY,
        )
        storage = [
            (handle,)
            for generation, handle in old
            if not cursor.query("SELECT 1 FROM devices WHERE generation = ? LIMIT 1", generation)
            and not cursor.query("SELECT 1 FROM links WHERE generation = ? LIMIT 1", generation)
        ]
    for table, handles in (("wrap_keys", wrap), ("storage_keys", storage)):
        for (handle,) in handles:
            server.vault.destroy(handle)
            with server.store.database.writing() as cursor:
                cursor.execute(f"DELETE FROM {table} WHERE handle = ?", handle)
