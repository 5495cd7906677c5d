"""The hash chain whose keys protect a device's calls."""

from typing import NamedTuple

from ska.protocol import labels
from ska.protocol.crypto.secret import Secret
from ska.protocol.crypto.symmetric import derive


class Chain(NamedTuple):
    counter: int
    key: Secret
    mac_key: Secret

    def step(self, steps: int = 1) -> Chain:
        key = self.key
        for _ in range(steps):
            key = derive(key, labels.NEXT)
        return Chain(self.counter + steps, key, self.mac_key)

    @property
    def rekey_secret(self) -> Secret:
        return derive(self.key, labels.REKEY_SECRET)

    @property
    def recovery_secret(self) -> Secret:
        """That of a ticket which is made with the chain at this point."""
        return derive(self.key, labels.RECOVERY_SECRET)
