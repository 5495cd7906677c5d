"""Dropping what has run out: links, audit rows and retired keys."""

from ska.server.directory import Directory

_DAY = 86_400


def run(directory: Directory) -> None:
    purge(directory)
    directory.store.unlock()
    destroy_retired_keys(directory)


def purge(directory: Directory) -> None:
    now = directory.now()
    with directory.store.reading() as records:
        expired = records.links.has_expired(now)
        surplus = records.audit.surplus(directory.config.max_audit_rows)
    if expired or surplus:
        with directory.store.writing() as records:
            records.links.drop_expired(now)
            records.audit.drop_through(surplus)


def destroy_retired_keys(directory: Directory) -> None:
    with directory.store.reading() as records:
        due = records.due_keys(directory.now(), directory.config.backup_days * _DAY)
    for row in due:
        directory.vault.destroy(row.handle)
        with directory.store.writing() as records:
            records.forget_key(row)
        directory.store.database.flush()
    with directory.store.reading() as records:
        records.check_keys()
