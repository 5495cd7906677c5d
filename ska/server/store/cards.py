"""The authority's charters and warrants, from which the server puts cards together."""

from collections.abc import Sequence

from ska.protocol import labels, trust
from ska.protocol.encoding import split
from ska.protocol.trust import Card, Charter
from ska.server.store import tables
from ska.server.store.rows import DeviceRow, IdentityRow, WarrantRow
from ska.server.store.tables import CHARTERS, WARRANTS, Rows, Session


class Cards:
    def __init__(self, session: Session) -> None:
        self.charters = Rows(session, CHARTERS)
        self.warrants = Rows(session, WARRANTS)

    def number(self) -> int:
        number = self.charters.scalar("MAX(number)")
        return number if isinstance(number, int) and number > 0 else 0

    def after(self, number: int) -> tuple[bytes, ...]:
        found = self.charters.survey("number > ? ORDER BY number", number)
        if not all(each.sound for each in found):
            raise self.charters.damaged()
        return tuple(each.row.signed for each in found)

    def charter(self) -> Charter | None:
        latest = self.after(max(self.number() - 1, 0))
        return trust.unverified_charter(latest[-1]) if latest else None

    def put(self, signed: bytes, signer: bytes, device: bytes = b"") -> bytes:
        """Keep a warrant that has been verified, and return its id."""
        row = WarrantRow(trust.unverified_warrant(signed).id, signer, device, signed)
        for old, sound, _ in self.warrants.survey("id = ?", row.id):
            row = row._replace(device=old.device) if sound else row
            self.warrants.remove(old)
        self.warrants.add(row)
        return row.id

    def chain(self, ids: bytes) -> tuple[bytes, ...]:
        """Return none if any is lost."""
        found = [self.warrants.get(each) for each in split(ids)]
        return tuple(row.signed for row in found if row) if all(found) else ()

    def card(self, device: DeviceRow, keys: IdentityRow) -> Card | None:
        return Card(chain, keys.attestation) if (chain := self.chain(device.warrants)) else None

    def has_card(self, device: DeviceRow) -> bool:
        return not self.without_card([device])

    def without_card(self, page: Sequence[DeviceRow]) -> list[DeviceRow]:
        chains = [split(row.warrants) for row in page]
        wanted = list({each for ids in chains for each in ids})
        held = {row.id for row in self.warrants.among(wanted)} if wanted else set()
        return [
            row for row, ids in zip(page, chains, strict=True) if not (ids and held.issuperset(ids))
        ]

    def replaced_by(self, device: DeviceRow) -> tuple[bytes, ...]:
        chain = self.chain(device.warrants)
        return trust.unverified_warrant(chain[0]).replaces if len(chain) == 1 else ()

    def signed_by_none_of(self, key_ids: Sequence[bytes], after: bytes) -> list[WarrantRow]:
        others = f"signer NOT IN ({tables.marks([b'', *key_ids])})"
        where = f"id > ? AND {others} ORDER BY id LIMIT {tables.PAGE}"
        return [each.row for each in self.warrants.survey(where, after, b"", *key_ids)]

    def drop_of(self, device: DeviceRow) -> None:
        for each in split(device.warrants):
            self.warrants.remove_where("id = ? AND device = ?", each, device.id)


def signer_of(charter: Charter, signed: bytes) -> bytes:
    return trust.key_id(trust.verify(charter.keys, labels.WARRANT, signed)[1])
