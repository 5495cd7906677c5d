"""Offers that wait for their collectors, and the server's own ends of links."""

from ska.protocol.crypto.secret import Secret
from ska.server.store.rows import LinkRow
from ska.server.store.sealing import StorageKeys
from ska.server.store.tables import LINKS, Rows, Session


class Links:
    def __init__(self, session: Session, storage_keys: StorageKeys) -> None:
        self.rows = Rows(session, LINKS)
        self._storage_keys = storage_keys

    def secrets(self, row: LinkRow) -> list[Secret]:
        return self._storage_keys.unseal(row[:3], row.generation, row.secrets)

    def holding(self, row: LinkRow, *secrets: Secret) -> LinkRow:
        generation, sealed = self._storage_keys.seal(row[:3], secrets)
        return row._replace(generation=generation, secrets=sealed)

    def count_of(self, issuer: bytes) -> int:
        return self.rows.count("issuer = ?", issuer)

    def drop_of(self, issuer: bytes) -> None:
        self.rows.remove_where("issuer = ?", issuer)

    def drop_all(self) -> int:
        return self.rows.remove_where("TRUE")

    def has_expired(self, now: int) -> bool:
        return self.rows.any("expires <= ?", now)

    def drop_expired(self, now: int) -> None:
        self.rows.remove_where("expires <= ?", now)
