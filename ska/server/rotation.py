"""Replacing the wrap keys and the storage key while the server runs."""

from contextlib import suppress
from typing import NamedTuple

from ska.server.admin.facade import Server
from ska.server.admin.keys import NewKeys
from ska.server.service import upkeep
from ska.server.store.records import Records
from ska.server.vault import VaultUnavailable


class Rotated(NamedTuple):
    wrap_keys: list[str]
    """The KEMs that have a new key."""
    records_resealed: int
    invites_on_old_keys: int


def rotate(server: Server) -> Rotated:
    """If this is cut short, the server works on, and the next rotation finishes the job."""
    directory = server.directory
    store = directory.store
    # An old key that the vault lacks should stop the rotation before it changes anything.
    store.unlock()
    with store.reading() as records:
        kems = sorted({*server.config.scheme(None).wrap_kems, *records.wrap_keys.kems()})
    keys, now = NewKeys.make(directory.vault, kems), directory.now()

    def install(records: Records) -> int:
        keys.install(records, now)
        records.audit.add(now, "rotated", "", f"storage key, wrap keys {' '.join(kems)}")
        return records.devices.count_open_invites(now)

    invites = store.decide(install)
    resealed = store.reseal()
    # A worker may be erasing the same key. Workers also try again, and log what keeps failing.
    with suppress(VaultUnavailable):
        upkeep.destroy_retired_keys(directory)
    return Rotated(kems, resealed, invites)
