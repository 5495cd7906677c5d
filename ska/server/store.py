"""The server's records of devices, links and events. The SQL here serves both databases."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple, TypeVar

from ska.protocol.calls import Chain
from ska.protocol.scheme import Terms
from ska.protocol.secret import Secret
from ska.server import schema
from ska.server.database import Cursor, Database, Row
from ska.server.sealing import DamagedRecord, Sealer
from ska.server.vault import Vault

T = TypeVar("T")

THE_SERVER = b""
"""The collector of a link from a device to the server."""
NO_KEY = Secret(b"")

_DEVICE = (
    "id, status, group_names, terms, invite_expires, counter, generation, secrets, "
    "fingerprint, request_digest, reply"
)
_LINK = "issuer = ? AND collector = ? AND id = ?"


class LostRace(Exception):
    """Another request changed the row first. The transaction is undone; read and try again."""


class DeviceKeys(NamedTuple):
    secret: Secret
    """The invite's secret, then the chain's key; none once revoked."""
    invite_mac_key: Secret
    mac_key: Secret = NO_KEY
    old_mac_key: Secret = NO_KEY
    """Kept after a rekey, until the first call on the new chain."""


class DeviceRecord(NamedTuple):
    id: bytes
    status: str
    groups: frozenset[str]
    terms: Terms
    invite_expires: int
    counter: int
    keys: DeviceKeys
    fingerprint: bytes
    request_digest: bytes
    reply: bytes

    @property
    def chain(self) -> Chain:
        return Chain(self.counter, self.keys.secret, self.keys.mac_key)


class StoredLink(NamedTuple):
    expires: int
    secrets: list[Secret]
    version: bytes


class Records:
    def __init__(self, cursor: Cursor, sealer: Sealer) -> None:
        self.cursor = cursor
        self._sealer = sealer

    def device(self, device_id: bytes) -> DeviceRecord | None:
        sql = f"SELECT {_DEVICE} FROM devices WHERE id = ?"
        return self._device(self.cursor.query(sql, device_id))

    def named(self, name: str) -> DeviceRecord | None:
        """Return the device or invite that holds a name. A revoked one holds none.

        If its secrets are damaged it has no keys, so that it can be revoked and blocks no peer.
        """
        sql = f"SELECT {_DEVICE} FROM devices WHERE name = ? AND status <> 'revoked'"
        return self._device(self.cursor.query(sql, name), needs_keys=False)

    def identity(self, device_id: bytes) -> bytes:
        sql = "SELECT identity FROM identities WHERE device = ?"
        return bytes(self.cursor.query(sql, device_id)[0][0])

    def add_invite(
        self, terms: Terms, groups: frozenset[str], keys: DeviceKeys, now: int, expires: int
    ) -> bool:
        """Return whether the name was free."""
        return bool(
            self.cursor.execute(
                "INSERT INTO devices VALUES (?, ?, 'invited', ?, ?, ?, ?, NULL, NULL, 0,"
                " ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING",
                *(terms.device_id, terms.name, " ".join(sorted(groups)), terms.encode()),
                *(now, expires, *self._seal(terms.device_id, keys), b"", b"", b""),
            )
        )

    def hold(self, record: DeviceRecord) -> None:
        """Lock a device's row for this transaction, provided that it is as `record` has it."""
        self._must(
            "UPDATE devices SET counter = counter WHERE id = ? AND status = ? AND counter = ?",
            *(record.id, record.status, record.counter),
        )

    def spend_invite(self, record: DeviceRecord, identity: bytes, now: int) -> None:
        """`record` is the enrolled device."""
        self._must(
            "UPDATE devices SET status = 'active', keyed = ?, seen = ?, generation = ?,"
            " secrets = ?, fingerprint = ?, request_digest = ?, reply = ?"
            " WHERE id = ? AND status = 'invited'",
            *(now, now, *self._seal(record.id, record.keys), record.fingerprint),
            *(record.request_digest, record.reply, record.id),
        )
        self.cursor.execute("INSERT INTO identities VALUES (?, ?)", record.id, identity)

    def save_call(self, record: DeviceRecord, now: int, *, rekeyed: bool) -> None:
        """Follows `hold`. `keyed` grows whatever the clock does: a restore orders chains by it."""
        self.cursor.execute(
            "UPDATE devices SET counter = ?, generation = ?, secrets = ?, request_digest = ?,"
            " reply = ?, seen = ?, keyed = CASE WHEN keyed + ? > ? THEN keyed + ? ELSE ? END"
            " WHERE id = ?",
            *(record.counter, *self._seal(record.id, record.keys), record.request_digest),
            *(record.reply, now, *((1, now) if rekeyed else (0, 0)) * 2, record.id),
        )

    def shut_out(self, name: str) -> bytes | None:
        """Refuse a device, with no need of the storage key. Return its id."""
        sql = "UPDATE devices SET status = 'revoked' WHERE name = ? AND status <> 'revoked'"
        rows = self.cursor.query(f"{sql} RETURNING id", name)
        return bytes(rows[0][0]) if rows else None

    def revoke(self, record: DeviceRecord) -> None:
        """Refuse and erase. The MAC keys stay, so that the device can be told why."""
        self._must(
            "UPDATE devices SET status = 'revoked', generation = ?, secrets = ?, reply = ?"
            " WHERE id = ? AND status = ? AND counter = ?",
            *(*self._seal(record.id, record.keys._replace(secret=NO_KEY)), b""),
            *(record.id, record.status, record.counter),
        )
        # Offers to it can no longer be fetched, and go when they expire.
        self.cursor.execute("DELETE FROM links WHERE issuer = ?", record.id)

    def count_links(self, issuer: bytes) -> int:
        return int(self.cursor.query("SELECT COUNT(*) FROM links WHERE issuer = ?", issuer)[0][0])

    def add_link(self, key: tuple[bytes, bytes, int], expires: int, *secrets: Secret) -> bool:
        """Keep an offer, or a link to the server. Return whether its id was free."""
        sealed = self._sealer.seal(self.cursor, key, *secrets)
        sql = "INSERT INTO links VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING"
        return bool(self.cursor.execute(sql, *key, expires, *sealed))

    def link(self, key: tuple[bytes, bytes, int]) -> StoredLink | None:
        sql = f"SELECT expires, generation, secrets FROM links WHERE {_LINK}"
        for expires, generation, sealed in self.cursor.query(sql, *key):
            secrets = self._sealer.unseal(self.cursor, key, generation, sealed)
            return StoredLink(expires, secrets, sealed)
        return None

    def replace_link(
        self, key: tuple[bytes, bytes, int], old: StoredLink, *secrets: Secret
    ) -> None:
        self._must(
            f"UPDATE links SET generation = ?, secrets = ? WHERE {_LINK} AND secrets = ?",
            *(*self._sealer.seal(self.cursor, key, *secrets), *key, old.version),
        )

    def drop_link(self, key: tuple[bytes, bytes, int]) -> None:
        self.cursor.execute(f"DELETE FROM links WHERE {_LINK}", *key)

    def audit(self, now: int, event: str, device: str, detail: str = "") -> None:
        self.cursor.execute(
            "INSERT INTO audit (at, event, device, detail, times) VALUES (?, ?, ?, ?, 1)",
            *(now, event, device, detail),
        )

    def audit_repeatable(self, now: int, event: str, device: str, detail: str = "") -> None:
        """Count what a device can cause at will in one row an hour, so that it cannot flood."""
        # On PostgreSQL even an insert that conflicts uses up an id, and the log is trimmed by id.
        repeat = "UPDATE audit SET times = times + 1 WHERE device = ? AND event = ? AND hour = ?"
        if self.cursor.execute(repeat, device, event, now // 3600):
            return
        self.cursor.execute(
            "INSERT INTO audit (at, event, device, detail, hour, times) VALUES (?, ?, ?, ?, ?, 1)"
            " ON CONFLICT (device, event, hour) WHERE hour IS NOT NULL"
            " DO UPDATE SET times = audit.times + 1",
            *(now, event, device, detail, now // 3600),
        )

    def _must(self, sql: str, *parameters: object) -> None:
        if not self.cursor.execute(sql, *parameters):
            raise LostRace

    def _seal(self, device_id: bytes, keys: DeviceKeys) -> tuple[int, bytes]:
        return self._sealer.seal(self.cursor, (device_id,), *keys)

    def _device(self, rows: list[Row], *, needs_keys: bool = True) -> DeviceRecord | None:
        for row_id, status, groups, terms, expires, counter, generation, sealed, *rest in rows:
            try:
                keys = DeviceKeys(*self._sealer.unseal(self.cursor, (row_id,), generation, sealed))
            except DamagedRecord:
                if needs_keys:
                    raise
                keys = DeviceKeys(NO_KEY, NO_KEY)
            head = row_id, status, frozenset(groups.split()), Terms.decode(terms)
            return DeviceRecord(*head, expires, counter, keys, *rest)
        return None


class Store:
    def __init__(self, database: Database, vault: Vault) -> None:
        self.database = database
        self.deployment = schema.check(database)
        self.sealer = Sealer(vault)

    def unlock(self) -> None:
        """Get the current storage key now, so that no request has to wait for the vault."""
        with self.database.reading() as cursor:
            self.sealer.key(cursor, self.sealer.current(cursor))

    @contextmanager
    def reading(self) -> Iterator[Records]:
        with self.database.reading() as cursor:
            yield Records(cursor, self.sealer)

    @contextmanager
    def writing(self) -> Iterator[Records]:
        with self.database.writing() as cursor:
            yield Records(cursor, self.sealer)

    def transact(self, work: Callable[[Records], T]) -> T:
        """Run `work` in a transaction, again whenever it loses a race."""
        while True:
            with suppress(LostRace), self.writing() as records:
                return work(records)
