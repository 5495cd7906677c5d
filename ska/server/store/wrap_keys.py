"""The store's list of wrap keys: one current key for each KEM, and the retired ones."""

from collections.abc import Iterable

from ska.protocol.shares import WrapKey
from ska.server.store.rows import WrapKeyRow
from ska.server.store.tables import WRAP_KEYS, Rows, Session
from ska.server.vault import KeyLost


class WrapKeys:
    def __init__(self, session: Session) -> None:
        self.rows = Rows(session, WRAP_KEYS)

    def find(self, kem: str) -> WrapKeyRow | None:
        return self.rows.find("kem = ? AND retired IS NULL", kem)

    def current(self, kems: Iterable[str]) -> tuple[WrapKey, ...]:
        keys = []
        for kem in kems:
            if not (row := self.find(kem)):
                raise KeyLost(f"the store lists no wrap key for {kem}; run `ska rotate`")
            keys.append(WrapKey(kem, row.public))
        return tuple(keys)

    def kems(self) -> set[str]:
        return {row.kem for row, sound, _ in self.rows.survey() if sound}

    def handles(self, ids: Iterable[bytes]) -> dict[str, str]:
        """Return the vault's handle of each key, by KEM."""
        handles = {}
        for key_id in ids:
            if not (row := self.rows.get(key_id)):
                raise KeyLost("a wrap key that a request needs is gone; make a new invite")
            handles[row.kem] = row.handle
        return handles

    def add(self, kem: str, handle: str, public: bytes) -> bool:
        """Return whether the KEM had no current key."""
        return bool(self.rows.add(WrapKeyRow(WrapKey(kem, public).id, kem, handle, None, public)))

    def retire(self, kem: str, at: int) -> None:
        if row := self.find(kem):
            self.rows.replace(row, row._replace(retired=at))
