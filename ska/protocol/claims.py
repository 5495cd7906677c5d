"""The operation `claims`: the signed X25519 keys by which agents know each other."""

from typing import NamedTuple

from ska.errors import Malformed
from ska.protocol import labels
from ska.protocol.encoding import join, split
from ska.protocol.identity import Identity, Signed, Signer
from ska.protocol.structures import pack, unpack

WIREGUARD = "wireguard"
GATE = "gate"
MAX_HELD = 64
MAX_SOUGHT = 256
MAX_FOUND = 16


class Claim(NamedTuple):
    """In a search, what is not yet known is empty."""

    purpose: str
    name: str
    key: bytes

    @property
    def subject(self) -> bytes:
        """A WireGuard key has one device, and a device has one gate key."""
        known_by = self.key if self.purpose == WIREGUARD else self.name.encode()
        return join(self.purpose.encode(), known_by)


class Claims(NamedTuple):
    held: tuple[Claim, ...]
    """All that the caller claims. Any other claim of its own is withdrawn."""
    signed: tuple[bytes, ...]
    sought: tuple[Claim, ...]


class Claimed(NamedTuple):
    unsigned: tuple[Claim, ...]
    """Those of `held` that the server needs in `signed`."""
    contested: tuple[Claim, ...]
    """Those of `held` that another device claimed first."""
    found: tuple[bytes, ...]
    """Signed claims on the subjects in `sought`, where they differ from what the caller knows."""


def sign(deployment: bytes, signer: Signer, claim: Claim) -> bytes:
    return signer.sign(labels.CLAIM, join(deployment, pack(claim)))


def unverified(signed: bytes) -> Claim:
    claim = unpack(Claim, split(unpack(Signed, signed).body, 2)[1])
    if claim.purpose not in (WIREGUARD, GATE) or len(claim.key) != 32:
        raise Malformed
    return claim


def verify(deployment: bytes, name: str, identity: Identity, signed: bytes) -> Claim:
    claim = unverified(signed)
    if claim.name != name or identity.verify(labels.CLAIM, signed) != join(deployment, pack(claim)):
        raise Malformed
    return claim
