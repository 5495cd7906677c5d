"""Replacing the wrap keys and the storage key while the server runs."""

from typing import NamedTuple

from ska.server.admin.facade import Server
from ska.server.admin.keys import NewKeys
from ska.server.store.records import Records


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
    pointer = directory.release_keystone().pointer
    store.unlock()
    with store.reading() as records:
        kems = sorted({*server.config.scheme(None).wrap_kems, *records.wrap_keys.kems()})
    keys, now = NewKeys.make(directory.vault, kems), directory.now()

    def install(records: Records) -> int:
        records.check_unmoved(pointer)
        keys.install(records, now)
        records.decisions.add(now, "rotation")
        records.audit.add(now, "rotated", "", f"storage key, wrap keys {' '.join(kems)}")
        return records.devices.count_open_invites(now)

    invites = store.decide(install)
    resealed = store.reseal()
    return Rotated(kems, resealed, invites)
