"""Dropping what has run out: audit rows, links, old records and retired keys.

It also keeps the vault's credential from running out.
"""

from ska.protocol.links import MAX_LIFETIME
from ska.server.admin.timekeeping import DAY, Readings, Timekeeper
from ska.server.directory import Directory
from ska.server.store import audit


class Upkeep:
    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._timekeeper = Timekeeper(directory)

    def run(self) -> None:
        """Call it every few seconds."""
        self._trim_audit()
        if readings := self._timekeeper.tick():
            with audit.acting("server", "upkeep"):
                self._purge(readings)
                self._destroy_retired_keys(readings)
        self._directory.vault.stay_signed_in()
        self._directory.unlock()
        with self._directory.store.reading() as records:
            records.check_keys()

    def _trim_audit(self) -> None:
        store = self._directory.store
        with store.reading() as records:
            surplus = records.audit.surplus(self._directory.config.max_audit_rows)
        if surplus:
            with store.writing() as records:
                records.audit.drop_through(surplus)

    def _purge(self, readings: Readings) -> None:
        store, now = self._directory.store, self._directory.now()
        past, latest = readings.surely_past, readings.latest(now)
        store.unlock()
        store.transact(lambda records: records.date_endings(latest))
        if past:
            with store.writing() as records:
                # Only a wrong clock makes a link that expires so far ahead.
                records.links.drop_outside(past, latest + MAX_LIFETIME + DAY)
            store.decide(lambda records: records.revoke_silent(past, now))
            # By then no peer holds a link with such a device.
            store.transact(lambda records: records.drop_ended(past - MAX_LIFETIME, now))

    def _destroy_retired_keys(self, readings: Readings) -> None:
        directory = self._directory
        with directory.store.reading() as records:
            due = records.due_keys(readings.surely_past, directory.config.backup_days * DAY)
        if due:
            # Another vault than the store's would call each key gone, and erase none.
            directory.release_keystone()
        for row in due:
            directory.vault.destroy(row.handle)
            with directory.store.writing() as records:
                records.forget_key(row, directory.now())
            directory.store.database.flush()
