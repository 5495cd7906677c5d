"""Revoking devices, invites and tokens. None of it needs the vault, which may be away."""

from contextlib import suppress

from ska.errors import InputError
from ska.protocol import admin, identity, names
from ska.protocol.admin import Role
from ska.server.admin.rights import Actor
from ska.server.store.records import Records
from ska.server.store.rows import ACTIVE, REVOKED, DeviceRow
from ska.server.store.tables import DamagedRecord


def revoke(
    records: Records, actor: Actor, request: admin.Revoke, misnamed: list[object], now: int
) -> list[str]:
    """Revoke whatever goes by the name: its holder, a damaged row, a request to rejoin."""
    name, devices = request.name, records.devices
    rows: list[DeviceRow] = []
    actor.check_name(name)
    for standby in (False, True):
        with suppress(DamagedRecord):
            rows += filter(None, [devices.named(name, lock=True, standby=standby)])
    for row in rows:
        actor.check_target(row)
        is_admin = (row.role, row.status) == (Role.ADMIN, ACTIVE)
        if is_admin and not (request.force or devices.has_other_admin(row)):
            raise InputError(
                f"{name} is the last admin of its reach, and after it only the server's directory "
                "could do its work; invite another first, or add --force"
            )
        asking = [] if row.fingerprint else records.rejoins.of(row.id)
        records.revoke(row, now)
        if asking:
            # The store has lost this invite's enrolment, and peers know the device by its keys.
            known = row._replace(fingerprint=identity.fingerprint(asking[0].identity))
            records.announce_revocation(known, now)
            records.decisions.new_era()
    if not rows:
        if not (lost := _revoke_lost(records, actor, name, misnamed, now)):
            if devices.revoked_as(name) or records.decisions.revoked_keys(name, 1):
                return []
            raise InputError(f"{name} is unknown; see `ska devices`")
        for row in lost:
            records.announce_revocation(row, now)
        # The store cannot tell who holds links with it.
        records.decisions.new_era()
    records.audit.add(now, "revoked", name)
    return [name]


def revoke_token(records: Records, actor: Actor, typed: str, now: int) -> list[str]:
    found, after = [], ""
    while page := records.devices.tokens(actor.prefix, after, 500):
        found += [row for row in page if typed in (names.token_id(row.id), row.read_terms().name)]
        after = page[-1].name
    if not found:
        raise InputError(f"no token within reach has the id or prefix {typed}; see `ska token`")
    revoked = []
    for row in found:
        actor.check_groups(row.groups)
        if row.status != REVOKED:
            records.revoke(records.devices.get(row.id, lock=True) or row, now)
            records.audit.add(now, "token revoked", "", names.token_id(row.id))
            revoked.append(names.token_id(row.id))
    return revoked


def _revoke_lost(
    records: Records, actor: Actor, name: str, misnamed: list[object], now: int
) -> list[DeviceRow]:
    """The store has no sound row for these, so nothing says how far their roles reach."""
    lost = records.devices.revoke_damaged(name, misnamed, now)
    for row in records.rejoins.named(name):
        bare = DeviceRow(row.device, name, REVOKED, "", row.terms, now, now, role=row.role)
        lost.append(bare._replace(fingerprint=identity.fingerprint(row.identity)))
    if lost:
        actor.check_unlimited(f"revoke {name}, whose record is lost")
    return lost
