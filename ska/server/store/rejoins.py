"""Requests to rejoin, which wait for the operator."""

from collections.abc import Iterator

from ska.protocol.crypto.secret import Secret
from ska.server.store.devices import starting
from ska.server.store.rows import RejoinRow
from ska.server.store.sealing import StorageKeys
from ska.server.store.tables import REJOINS, Rows, Session


class Rejoins:
    def __init__(self, session: Session, storage_keys: StorageKeys) -> None:
        self.rows = Rows(session, REJOINS)
        self._storage_keys = storage_keys

    def of(self, device_id: bytes) -> list[RejoinRow]:
        return [row for row, sound, _ in self.rows.survey("device = ?", device_id) if sound]

    def named(self, name: str) -> list[RejoinRow]:
        return [row for row, sound, _ in self.rows.survey("name = ?", name) if sound]

    def page(self, after: str, limit: int, prefix: str) -> list[RejoinRow]:
        where, values = starting(prefix, after)
        names = f"SELECT name FROM rejoins WHERE {where} ORDER BY name LIMIT {limit}"
        found = self.rows.survey(f"name IN ({names}) ORDER BY name", *values)
        return [row for row, sound, _ in found if sound]

    def each(self) -> Iterator[RejoinRow]:
        for page in self.rows.pages():
            yield from (row for row, sound, _ in page if sound)

    def secrets(self, row: RejoinRow) -> list[Secret]:
        return self._storage_keys.unseal(row[:2], row.generation, row.secrets)

    def holding(self, row: RejoinRow, *secrets: Secret) -> RejoinRow:
        generation, sealed = self._storage_keys.seal(row[:2], secrets)
        return row._replace(generation=generation, secrets=sealed)

    def drop_of(self, device_id: bytes) -> None:
        self.rows.remove_where("device = ?", device_id)

    def drop_all(self) -> None:
        self.rows.clear()
