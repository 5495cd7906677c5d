"""What the server knows of links: offers that wait, links that are held, and its own ends."""

from ska.protocol.crypto.secret import Secret
from ska.server.store.rows import THE_SERVER, LinkRow
from ska.server.store.sealing import StorageKeys
from ska.server.store.tables import LINKS, Checked, Rows, Session


class Links:
    def __init__(self, session: Session, storage_keys: StorageKeys) -> None:
        self.rows = Rows(session, LINKS)
        self._cursor = session.cursor
        self._storage_keys = storage_keys

    def secrets(self, row: LinkRow) -> list[Secret]:
        return self._storage_keys.unseal(row[:3], row.generation, row.secrets)

    def holding(self, row: LinkRow, *secrets: Secret) -> LinkRow:
        generation, sealed = self._storage_keys.seal(row[:3], secrets)
        return row._replace(generation=generation, secrets=sealed)

    def mark(self, row: LinkRow, fetched: int) -> bool:
        """Return whether that is news. Either way the row needs its secrets no more."""
        if row.fetched != fetched:
            self.rows.replace(row, row._replace(fetched=fetched, generation=0, secrets=b""))
        return row.fetched != fetched

    def between(self, issuer: bytes, collector: bytes) -> list[Checked[LinkRow]]:
        return self.rows.survey("issuer = ? AND collector = ?", issuer, collector)

    def peers_of(self, device: bytes) -> list[tuple[bytes, str]]:
        """Return the id and name of each device that shares a link with this one."""
        ids = "SELECT collector FROM links WHERE issuer = ?"
        ids += " UNION SELECT issuer FROM links WHERE collector = ?"
        found = self._cursor.query(
            f"SELECT id, name FROM devices WHERE id IN ({ids})", device, device
        )
        return [(row[0], row[1]) for row in found]

    def count_offers(self, issuer: bytes, but_to: bytes, now: int) -> tuple[int, int]:
        """Return how many live offers of an issuer wait, and for how many other collectors."""
        [(offers, others)] = self._cursor.query(
            "SELECT COUNT(*), COUNT(DISTINCT CASE WHEN collector <> ? THEN collector END)"
            " FROM links WHERE issuer = ? AND fetched = 0 AND expires > ?",
            *(but_to, issuer, now),
        )
        return offers, others

    def oldest_prekey(self, collector: bytes) -> int | None:
        found: int | None = self.rows.scalar(
            "MIN(prekey)", "collector = ? AND fetched = 0", collector
        )
        return found

    def trim_to_server(self, issuer: bytes, most: int) -> None:
        pair = "issuer = ? AND collector = ?"
        beyond = f"{pair} ORDER BY expires DESC LIMIT 1 OFFSET ?"
        for row, _, _ in self.rows.survey(beyond, issuer, THE_SERVER, most):
            self.rows.remove(row)

    def drop_to(self, collector: bytes) -> None:
        self.rows.remove_where("collector = ?", collector)

    def drop_of(self, device: bytes) -> None:
        self.rows.remove_where("issuer = ?", device)
        self.drop_to(device)

    def drop_all(self) -> int:
        """Return how many offers and links to the server that voids."""
        voided = self.rows.count("generation <> 0")
        self.rows.clear()
        return voided

    def drop_outside(self, earliest: int, latest: int) -> None:
        self.rows.remove_where("expires < ?", earliest)
        self.rows.remove_where("expires > ?", latest)
