"""Making the server's own keys, and listing them in the store."""

from collections.abc import Iterable
from typing import NamedTuple

from ska.protocol import exchange
from ska.protocol.scheme import Scheme
from ska.protocol.shares import WrapKey
from ska.server.admin import timekeeping
from ska.server.directory import Directory
from ska.server.store.records import Records
from ska.server.store.sealing import NewKey
from ska.server.vault import Vault


class NewKeys(NamedTuple):
    """Keys that the vault holds and the store does not list yet.

    They are made apart from the transaction, which a slow vault must not hold open.
    """

    storage: NewKey
    wrap: dict[str, tuple[str, bytes]]

    @classmethod
    def make(cls, vault: Vault, kems: Iterable[str]) -> NewKeys:
        return cls(NewKey.make(vault), {kem: vault.create_wrap_key(kem) for kem in kems})

    def install(self, records: Records, now: int) -> None:
        """Retire the keys that these replace."""
        # This waits for the invites under way, so the next statements see them.
        records.decisions.meta(lock=True)
        records.drop_damaged_keys(now)
        # A clock that is behind must not make the old keys due at once.
        now = timekeeping.stored(records)[1].latest(now)
        # A key is kept for the invites made by its retirement, which other clocks have stamped.
        retired = max(now, records.devices.latest_invite())
        for kem, key in self.wrap.items():
            records.wrap_keys.retire(kem, retired)
            records.wrap_keys.add(kem, *key)
        records.storage_keys.add(self.storage, now)

    def discard(self, vault: Vault) -> None:
        for handle in (self.storage.handle, *(handle for handle, _ in self.wrap.values())):
            vault.destroy(handle)


def enable(directory: Directory, scheme: Scheme) -> tuple[WrapKey, ...]:
    """Make the server ready for devices of `scheme`, and return its current wrap keys."""
    store = directory.store
    for kem in scheme.wrap_kems:
        directory.vault.check(kem)
    limit = exchange.request_limit(scheme)
    with store.reading() as records:
        missing = [kem for kem in scheme.wrap_kems if not records.wrap_keys.find(kem)]
        ready = not missing and records.decisions.meta().request_limit >= limit
    if not ready:
        pointer, vault = directory.release_keystone().pointer, directory.vault
        made = {kem: vault.create_wrap_key(kem) for kem in missing}
        with store.writing() as records:
            records.check_unmoved(pointer)
            records.raise_request_limit(limit)
            surplus = [key[0] for kem, key in made.items() if not records.wrap_keys.add(kem, *key)]
        for handle in surplus:
            vault.destroy(handle)
    with store.reading() as records:
        return records.wrap_keys.current(scheme.wrap_kems)
