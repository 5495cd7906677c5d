"""What `NAME.pin` holds."""

from typing import NamedTuple

from ska.protocol import labels
from ska.protocol.crypto.symmetric import digest


class Pin(NamedTuple):
    identity: bytes
    prekey: bytes = b""
    """The latest, signed. An issuer never goes back to a lower number."""
    revoked: bytes = b""
    """All that is left of a revoked peer: its fingerprint, so that no other keys take its name."""

    @property
    def fingerprint(self) -> bytes:
        return self.revoked or digest(labels.FINGERPRINT, self.identity)
