"""The store's first row, and the security decisions, whose latest the devices carry as a stamp."""

import os

from ska.server.store import schema
from ska.server.store.rows import NO_DECISION, DecisionRow, DeviceRow, MetaRow
from ska.server.store.tables import DECISIONS, META, Rows, Session

REVOCATION = "revocation"
HALTED = (
    "the key server has halted: a device has shown it a decision that its store lacks, so the "
    "store went back in time; repeat any lost revocations, then run `ska confirm --all`"
)


class Decisions:
    def __init__(self, session: Session) -> None:
        self.rows = Rows(session, DECISIONS)
        self._meta = Rows(session, META)

    def meta(self, *, lock: bool = False) -> MetaRow:
        """Decisions, invites and rotations take turns, by locking this row before any other."""
        if not (row := self._meta.get(schema.FORMAT, lock=lock)):
            raise self._meta.damaged()
        return row

    def sound_meta(self) -> MetaRow | None:
        return next((row for row, sound, _ in self._meta.survey() if sound), None)

    def put_meta(self, row: MetaRow) -> None:
        self._meta.remove_where("TRUE")
        self._meta.add(row)

    def change_meta(self, old: MetaRow, new: MetaRow) -> None:
        self._meta.replace(old, new)

    def add(self, now: int, kind: str, about: DeviceRow | None = None) -> None:
        meta = self.meta(lock=True)
        who = (about.id, about.name, about.fingerprint) if about else (b"", "", b"")
        row = DecisionRow(os.urandom(len(NO_DECISION)), now, kind, *who)
        self.rows.add(row)
        dismisses = kind == REVOCATION and about and about.role == "admin"
        dismissal = row.id if dismisses else meta.dismissal
        self.change_meta(meta, meta._replace(decision=row.id, dismissal=dismissal))

    def knows(self, decision: bytes) -> bool:
        return decision == NO_DECISION or any(
            each.sound for each in self.rows.survey("id = ?", decision)
        )

    def has_revoked(self, device_id: bytes) -> bool:
        return self._revocation("device = ?", device_id)

    def has_revoked_keys(self, name: str, fingerprint: bytes) -> bool:
        return self._revocation("name = ? AND fingerprint = ?", name, fingerprint)

    def revoked_keys(self, name: str, most: int) -> list[bytes]:
        """Return the fingerprints, the latest first. That of an invite is empty."""
        found = self.rows.survey(
            f"kind = '{REVOCATION}' AND name = ? ORDER BY at DESC LIMIT ?", name, most
        )
        return [row.fingerprint for row, sound, _ in found if sound]

    def new_era(self) -> None:
        """Have every device state all its links again."""
        meta = self.meta(lock=True)
        self.change_meta(meta, meta._replace(era=os.urandom(8)))

    def _revocation(self, where: str, *values: object) -> bool:
        found = self.rows.survey(f"kind = '{REVOCATION}' AND {where}", *values)
        return any(each.sound for each in found)
