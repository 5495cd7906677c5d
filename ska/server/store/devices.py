"""The records of devices and invites, and their identities."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from ska.errors import Malformed
from ska.protocol import identity
from ska.protocol.crypto.secret import Secret
from ska.protocol.encoding import join
from ska.protocol.scheme import ID_BYTES
from ska.server.store import tables
from ska.server.store.rows import ACTIVE, INVITED, REVOKED, SUSPENDED, DeviceRow, IdentityRow
from ska.server.store.sealing import StorageKeys
from ska.server.store.tables import DEVICES, IDENTITIES, Checked, DamagedRecord, Rows, Session

NO_KEY = Secret(b"")
SET_ASIDE = "damaged_records"
"""The table to which a restore moves the rows that it cannot use."""

_LIVE = f"status <> '{REVOKED}'"
_HOLDS_NAME = f"{_LIVE} AND standby = 0"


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

    def named(self, name: str, *, lock: bool = False, standby: bool = False) -> DeviceRow | None:
        """Return the device or invite that holds a name. A revoked one holds none.

        With `standby`, return the invite that will replace it.
        """
        where = f"name = ? AND {_LIVE} AND standby = {int(standby)}"
        return self._sound(self.rows.survey(where, name, lock=lock))

    def among(self, ids: Sequence[bytes], names: Sequence[str]) -> list[DeviceRow]:
        """Return the sound rows that have one of the ids or hold one of the names."""
        found = self.rows.survey(f"name IN ({tables.marks(names)}) AND {_HOLDS_NAME}", *names)
        return self.rows.among(ids) + [row for row, sound, _ in found if sound]

    def with_status(self, status: str) -> Iterator[DeviceRow]:
        # With the status in its text and no order, the query can use an index.
        found = self._cursor.query(f"SELECT id FROM devices WHERE status = '{status}'")
        for start in range(0, len(found), tables.PAGE):
            page = self.rows.among([row[0] for row in found[start : start + tables.PAGE]])
            yield from (row for row in page if row.status == status)

    def suspended(self) -> Iterator[DeviceRow]:
        """`with_status`, for a caller that may want only the first few."""
        where, after = f"status = '{SUSPENDED}' AND name > ? ORDER BY name LIMIT {tables.PAGE}", ""
        while page := self.rows.survey(where, after):
            yield from (row for row, sound, _ in page if sound)
            after = page[-1].row.name

    def last_enrolled_as(self, name: str) -> DeviceRow | None:
        """Return the enrolled holder of the name, or else the latest that was revoked."""
        found = self.rows.survey("name = ? AND keyed IS NOT NULL ORDER BY keyed", name)
        rows = [row for row, sound, _ in found if sound]
        return max(reversed(rows), key=lambda row: row.status != REVOKED, default=None)

    def page(
        self, after: str, limit: int, prefix: str, status: str, group: str
    ) -> list[Checked[DeviceRow]]:
        """Return about `limit` rows, in order, that may fit. The last name has all its rows."""
        where, values = starting(prefix, after)
        # By the name too, or a device would pass for a token if its `uses` were changed.
        where += " AND (uses IS NULL OR name NOT LIKE '%*%')"
        if status in (ACTIVE, INVITED, SUSPENDED, REVOKED):
            where += f" AND status = '{status}'"
        elif status == "expired":
            where += f" AND (status = '{INVITED}' OR silence IS NOT NULL)"
        if group:
            where, values = (
                f"{where} AND ' ' || group_names || ' ' LIKE ?",
                [*values, f"% {group} %"],
            )
        order = "ORDER BY name, invited"
        found = self.rows.survey(f"{where} {order} LIMIT {limit}", *values)
        if len(found) == limit:
            last = found[-1].row.name
            found = [each for each in found if each.row.name != last]
            found += self.rows.survey(f"name = ? AND {where} {order}", last, *values)
        return found

    def tokens(self, prefix: str, after: str, limit: int) -> list[DeviceRow]:
        where, values = starting(prefix, after)
        where = f"uses IS NOT NULL AND {where} ORDER BY name LIMIT {limit}"
        return [row for row, sound, _ in self.rows.survey(where, *values) if sound]

    def has_other_admin(self, leaving: DeviceRow) -> bool:
        found = self.rows.survey("role = 'admin' AND id <> ?", leaving.id)
        others = (row for row, sound, _ in found if sound and row.status == ACTIVE)
        return any(leaving.prefix.startswith(row.prefix) for row in others)

    def invited_by(self, inviter: bytes) -> list[DeviceRow]:
        found = self.rows.survey(f"status = '{INVITED}' AND inviter = ?", inviter, lock=True)
        return [row for row, sound, _ in found if sound]

    def silent_since(self, past: int) -> list[DeviceRow]:
        where = f"silence IS NOT NULL AND status = '{ACTIVE}' AND seen + silence < ?"
        where += f" LIMIT {tables.PAGE}"
        return [row for row, sound, _ in self.rows.survey(where, past, lock=True) if sound]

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

    def erase(self, row: DeviceRow, ended: int | None = None) -> None:
        """Revoke, and drop the chain's key. The MAC keys stay, to tell the device why."""
        try:
            erased = self.holding(row, self.keys(row)._replace(secret=NO_KEY))
        except DamagedRecord:
            erased = row._replace(generation=0, secrets=b"")
        self.rows.replace(row, erased._replace(status=REVOKED, last_reply=b"", ended=ended))

    def misnamed(self, name: str) -> list[object]:
        """Return the ids of rows that have the name only in their terms. This reads every row."""
        # It comes after two ids there.
        field, start = join(name.encode()), len(join(bytes(ID_BYTES), bytes(ID_BYTES))) + 1
        where = f"substr(terms, {start}, {len(field)}) = ? AND name <> ?"
        return [each.row.id for each in self.rows.survey(where, field, name)]

    def revoke_damaged(self, name: str, misnamed: Sequence[object], now: int) -> list[DeviceRow]:
        """Put a bare revoked row in place of each damaged one of this name."""
        found, bare = self.rows.survey("name = ?", name), []
        for device_id in misnamed:
            found += self.rows.checked(device_id)
        for each in found:
            if not each.sound and self.name_of(each) == name:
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
        """Tokens are left out. Each count is answered from an index."""
        total, named = self.rows.count(), self.rows.count(_LIVE)
        counts = {each: self.rows.count(f"status = '{each}'") for each in (INVITED, SUSPENDED)}
        counts |= {ACTIVE: named - sum(counts.values()), REVOKED: total - named}
        for status in (INVITED, REVOKED):
            counts[status] -= self.rows.count(f"uses IS NOT NULL AND status = '{status}'")
        return counts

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


def starting(prefix: str, after: str) -> tuple[str, list[str]]:
    """Names sort by their bytes, and `~` comes after every letter of one."""
    # One lower bound, as SQLite might start its search from the lesser of two.
    where, start = ("name >= ?", prefix) if prefix > after else ("name > ?", after)
    return (f"{where} AND name < ?", [start, prefix + "~"]) if prefix else (where, [start])


def damaged(name: str) -> DamagedRecord:
    return DamagedRecord(
        f"the store's record of {name} is damaged or was changed; run `ska restore` with the "
        f"latest backup, or `ska revoke {name}` and invite it again"
    )
