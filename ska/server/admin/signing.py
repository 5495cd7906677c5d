"""Keeping what the authority has signed."""

from ska.errors import ConfigError, ProtocolError
from ska.protocol import admin, trust
from ska.protocol.encoding import join
from ska.protocol.trust import Power
from ska.server.store.cards import signer_of
from ska.server.store.records import Records
from ska.server.store.rows import ACTIVE, SUSPENDED, CharterRow

_NOT_SIGNED = "the key server's authority has not signed that; check --authority"


def put_charter(records: Records, deployment: bytes, signed: bytes, now: int) -> list[str]:
    old = records.cards.charter()
    try:
        new = trust.follow(old, [signed]) if old else trust.first_charter(deployment, signed)
        if new != trust.unverified_charter(signed):
            raise ProtocolError
    except ProtocolError:
        raise ConfigError(_NOT_SIGNED) from None
    if new == old:
        return []
    records.cards.charters.add(CharterRow(new.number, signed))
    records.decisions.add(now, "charter")
    keys = " ".join(trust.key_id(key).hex()[:16] for key in new.keys)
    records.audit.add(now, "authority changed" if old else "authority made", "", f"keys {keys}")
    return [new.origin.hex()]


def put_warrants(records: Records, request: admin.PutWarrants, now: int) -> list[str]:
    charter, signed_for = records.cards.charter(), []
    for signed in request.signed:
        try:
            if not charter:
                raise ProtocolError
            warrant, signer = trust.verify_warrants(charter, [signed]), signer_of(charter, signed)
        except ProtocolError:
            raise ConfigError(_NOT_SIGNED) from None
        row = (
            records.devices.named(warrant.name, lock=True)
            if warrant.power is Power.DEVICE
            else None
        )
        if row and row.fingerprint == warrant.subject and not records.cards.has_card(row):
            records.devices.rows.replace(
                row, row._replace(warrants=join(records.cards.put(signed, signer, row.id)))
            )
            records.audit.add(now, "signed", row.name, f"fingerprint {row.fingerprint.hex()}")
            signed_for.append(row.name)
        elif records.cards.warrants.any("id = ?", warrant.id):
            records.cards.put(signed, signer)
    return signed_for


def unsigned(records: Records, after: bytes) -> admin.UnsignedPage:
    page = next(records.devices.rows.pages(after=[after]), [])
    rows = [row for row, sound, _ in page if sound and row.status in (ACTIVE, SUSPENDED)]
    found = (
        admin.Unsigned(row.id, row.name, row.fingerprint)
        for row in records.cards.without_card(rows)
    )
    return admin.UnsignedPage(tuple(found), page[-1].row.id if page else b"")
