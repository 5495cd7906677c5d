"""`ska revoke`."""

from contextlib import suppress

from ska.errors import InputError, Unavailable
from ska.protocol import identity
from ska.server.directory import Directory
from ska.server.store.records import Records
from ska.server.store.rows import REVOKED, DeviceRow
from ska.server.store.tables import DamagedRecord


def revoke(directory: Directory, name: str) -> None:
    store, now = directory.store, directory.now()

    def erase(records: Records) -> None:
        for row in refused:
            if current := records.devices.get(row.id):
                records.devices.erase(current)

    # Calls go on while the vault is away, so the refusal must not wait for it.
    refused = store.decide(lambda records: refuse(records, name, now))
    with suppress(Unavailable):
        store.unlock()
        store.decide(erase)


def refuse(records: Records, name: str, now: int) -> list[DeviceRow]:
    """Revoke whatever goes by the name: its holder, a damaged row, a request to rejoin."""
    records.decisions.meta(lock=True)
    devices, holder = records.devices, None
    with suppress(DamagedRecord):
        holder = devices.named(name, lock=True)
    if holder:
        refused = [devices.rows.replace(holder, holder._replace(status=REVOKED))]
    else:
        refused = devices.revoke_damaged(name, now)
    unknown = {
        row.device: DeviceRow(row.device, name, REVOKED, "", row.terms, now, now)._replace(
            fingerprint=identity.fingerprint(row.identity)
        )
        for row in records.rejoins.named(name)
        if not (holder and holder.fingerprint == identity.fingerprint(row.identity))
    }
    if not (refused or unknown):
        raise InputError(f"{name} is unknown or already revoked; see `ska devices`")
    for row in (*refused, *unknown.values()):
        records.announce_revocation(row, now)
    if unknown or not holder:
        # The store cannot tell who holds links with it.
        records.decisions.new_era()
    records.audit.add(now, "revoked", name)
    return refused
