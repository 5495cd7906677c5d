"""The records of devices and invites, and their identities."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from ska.errors import Malformed
from ska.protocol import identity
from ska.protocol.crypto.secret import Secret
from ska.server.store import tables
from ska.server.store.rows import ACTIVE, INVITED, REVOKED, SUSPENDED, DeviceRow, IdentityRow
from ska.server.store.sealing import StorageKeys
from ska.server.store.tables import DEVICES, IDENTITIES, Checked, DamagedRecord, Rows, Session

NO_KEY = Secret(b"")
SET_ASIDE = "damaged_records"
"""The table to which a restore moves the rows that it cannot use."""

_HOLDS_NAME = f"status <> '{REVOKED}'"


class DeviceKeys(NamedTuple):
    secret: Secret
    """The invite's secret, then the chain's key; none once revoked."""
    invite_mac_key: Secret
    mac_key: Secret = NO_KEY
    old_mac_key: Secret = NO_KEY
    """Kept after a rekey, until the first call on the new chain."""


class Devices:
    def __init__(self, session: Session, storage_keys: StorageKeys) -> None:
        self.rows = Rows(session, DEVICES)
        self.identities = Rows(session, IDENTITIES)
        self._cursor = session.cursor
        self._storage_keys = storage_keys

    def get(self, device_id: bytes, *, lock: bool = False) -> DeviceRow | None:
        return self._sound(self.rows.survey("id = ?", device_id, lock=lock))

    def sound(self, device_id: bytes) -> DeviceRow | None:
        """`get`, for a caller to whom a damaged row is as good as none."""
        return next((row for row, sound, _ in self.rows.survey("id = ?", device_id) if sound), None)

    def name_or_nothing(self, device_id: bytes) -> str:
        return row.name if (row := self.sound(device_id)) else ""

    def holder_of(self, name: str) -> object:
        """Return the id in the row that holds a name, whether or not the row is sound."""
        return self.rows.scalar("id", f"name = ? AND {_HOLDS_NAME}", name)

    def revoked_as(self, name: str) -> list[DeviceRow]:
        found = self.rows.survey(f"name = ? AND status = '{REVOKED}'", name)
        return [row for row, sound, _ in found if sound]

    def named(self, name: str, *, lock: bool = False) -> DeviceRow | None:
        """Return the device or invite that holds a name. A revoked one holds none."""
        return self._sound(self.rows.survey(f"name = ? AND {_HOLDS_NAME}", name, lock=lock))

    def among(self, ids: Sequence[bytes], names: Sequence[str]) -> list[DeviceRow]:
        """Return the sound rows that have one of the ids or hold one of the names."""
        found = self.rows.survey(f"id IN ({tables.marks(ids)})", *ids)
        found += self.rows.survey(f"name IN ({tables.marks(names)}) AND {_HOLDS_NAME}", *names)
        return [row for row, sound, _ in found if sound]

    def with_status(self, status: str) -> Iterator[DeviceRow]:
        for page in self.rows.pages("status = ?", status):
            yield from (row for row, sound, _ in page if sound)

    def by_name(self) -> Iterator[Checked[DeviceRow]]:
        """Yield every row. Only the order is held in memory."""
        ids = self._cursor.query("SELECT id FROM devices ORDER BY name, invited, status DESC")
        for start in range(0, len(ids), tables.PAGE):
            page = [device_id for (device_id,) in ids[start : start + tables.PAGE]]
            found = self.rows.survey(f"id IN ({tables.marks(page)})", *page)
            by_id = {each.row.id: each for each in found}
            yield from (by_id[device_id] for device_id in page if device_id in by_id)

    def keys(self, row: DeviceRow) -> DeviceKeys:
        if not row.secrets:
            return DeviceKeys(NO_KEY, NO_KEY)
        try:
            return DeviceKeys(*self._storage_keys.unseal((row.id,), row.generation, row.secrets))
        except DamagedRecord:
            raise damaged(row.name) from None

    def holding(self, row: DeviceRow, keys: DeviceKeys, generation: int | None = None) -> DeviceRow:
        generation, sealed = self._storage_keys.seal((row.id,), keys, generation)
        return row._replace(generation=generation, secrets=sealed)

    def identity(self, row: DeviceRow) -> IdentityRow:
        return self.identities_of([row])[row.id]

    def identities_of(self, page: Sequence[DeviceRow]) -> dict[bytes, IdentityRow]:
        """Return the identity of each that has enrolled."""
        found = self.sound_identities([row.id for row in page])
        for row in page:
            if row.status in (ACTIVE, SUSPENDED) and row.id not in found:
                raise damaged(row.name)
        return found

    def sound_identities(self, ids: Sequence[bytes]) -> dict[bytes, IdentityRow]:
        found = self.identities.survey(f"device IN ({tables.marks(ids)})", *ids)
        return {row.device: row for row, sound, _ in found if sound}

    def put(self, page: Sequence[DeviceRow], identities: dict[bytes, IdentityRow]) -> None:
        """Write rows in place of any that have their ids."""
        if ids := [row.id for row in page]:
            self.rows.remove_where(f"id IN ({tables.marks(ids)})", *ids)
            self.identities.remove_where(f"device IN ({tables.marks(ids)})", *ids)
            self.rows.add(*page)
            self.identities.add(*(identities[at] for at in ids if at in identities))

    def erase(self, row: DeviceRow) -> None:
        """Revoke, and drop the chain's key. The MAC keys stay, to tell the device why."""
        try:
            erased = self.holding(row, self.keys(row)._replace(secret=NO_KEY))
        except DamagedRecord:
            erased = row._replace(generation=0, secrets=b"")
        self.rows.replace(row, erased._replace(status=REVOKED, last_reply=b""))

    def revoke_damaged(self, name: str, now: int) -> list[DeviceRow]:
        """Put a bare revoked row in place of each damaged one of this name."""
        found = [each for page in self.rows.pages() for each in page if not each.sound]
        bare = []
        for each in found:
            if self.name_of(each) == name:
                self.rows.remove(each.row)
                row = DeviceRow(each.row.id, name, REVOKED, "", b"", now, now, now)
                for keys in self.sound_identities([row.id]).values():
                    row = row._replace(fingerprint=identity.fingerprint(keys.identity))
                bare.append(row)
        self.rows.add(*bare)
        return bare

    def set_aside(self, row: DeviceRow) -> None:
        self._cursor.execute(
            f"CREATE TABLE IF NOT EXISTS {SET_ASIDE} AS SELECT * FROM devices WHERE FALSE"
        )
        self._cursor.execute(f"INSERT INTO {SET_ASIDE} SELECT * FROM devices WHERE id = ?", row.id)
        self.rows.remove(row)

    def name_of(self, found: Checked[DeviceRow]) -> str:
        """Return a damaged row's name. The terms have it too, in case the damage is to it."""
        with suppress(Malformed, TypeError):
            name = found.row.read_terms().name
            if self.rows.check(found.row._replace(name=name), found.tag).sound:
                return name
        return ascii(str(found.row.name)[:63])[1:-1]

    def counts(self) -> dict[str, int]:
        """Each of these is answered from an index."""
        total, named = self.rows.count(), self.rows.count(_HOLDS_NAME)
        counts = {each: self.rows.count(f"status = '{each}'") for each in (INVITED, SUSPENDED)}
        return {ACTIVE: named - sum(counts.values()), REVOKED: total - named} | counts

    def count_open_invites(self, now: int) -> int:
        return self.rows.count(f"status = '{INVITED}' AND invite_expires > ?", now)

    def has_open_invite(self, now: int, made_by: int) -> bool:
        where = f"status = '{INVITED}' AND invite_expires > ? AND invited <= ?"
        return self.rows.any(where, now, made_by)

    def latest_invite(self) -> int:
        latest = self.rows.survey(f"status = '{INVITED}' ORDER BY invited DESC LIMIT 1")
        return max((row.invited for row, sound, _ in latest if sound), default=0)

    def _sound(self, found: list[Checked[DeviceRow]]) -> DeviceRow | None:
        if found and not found[0].sound:
            raise damaged(self.name_of(found[0]))
        return found[0].row if found else None


def damaged(name: str) -> DamagedRecord:
    return DamagedRecord(
        f"the store's record of {name} is damaged or was changed; run `ska restore` with the "
        f"latest backup, or `ska revoke {name}` and invite it again"
    )
