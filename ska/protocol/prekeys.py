"""Prekeys: the KEM keys to which links are offered. Each rekey replaces them.

Prekey 0 is the identity's own KEM keys, for which the fingerprint vouches. Later ones are signed.
"""

from typing import NamedTuple

from ska.errors import Malformed, Refused
from ska.protocol import identity, labels
from ska.protocol.crypto import kem
from ska.protocol.crypto.secret import Random, Secret
from ska.protocol.identity import Identity, Signed, Signer
from ska.protocol.observer import NOBODY
from ska.protocol.reasons import Reason
from ska.protocol.scheme import Terms
from ska.protocol.structures import Digest, Id, pack, unpack
from ska.protocol.tree import MAX_SKEW

_MAX_STEP = 2**16


class Prekey(NamedTuple):
    deployment: Id
    fingerprint: Digest
    number: int
    keys: tuple[bytes, ...]


def next_number(latest: int, now: float) -> int:
    """The time passes any number that was once published, and that home and store have lost."""
    time = int(1000 * now)
    # After a clock that was ahead, the step still depends on the time.
    return time if time > latest else latest + 1 + time % _MAX_STEP


def check_number(number: int, latest: int, now: float) -> None:
    """It is bounded, so that a thief cannot use the numbers up."""
    if not latest < number <= max(latest + _MAX_STEP, int(1000 * (now + MAX_SKEW))):
        raise Refused(Reason.PREKEY)


def create(
    terms: Terms, signer: Signer, number: int, random: Random
) -> tuple[tuple[Secret, ...], bytes]:
    """Return the private keys, and the signed prekey."""
    privates, publics = identity.generate_keys(terms.scheme.kems, random, NOBODY)
    prekey = Prekey(terms.deployment, signer.fingerprint, number, publics)
    return privates, signer.sign(labels.PREKEY, pack(prekey))


def verify(deployment: bytes, owner: Identity, signed: bytes) -> Prekey:
    """`signed` is empty for a device that has never rekeyed."""
    if not signed:
        return Prekey(deployment, owner.fingerprint, 0, owner.kem_keys)
    prekey = unpack(Prekey, owner.verify(labels.PREKEY, signed))
    if prekey[:2] != (deployment, owner.fingerprint) or len(prekey.keys) != len(owner.kems):
        raise Malformed
    for name, key in zip(owner.kems, prekey.keys, strict=True):
        kem.check_size(name, key, kem.find(name).public_bytes)
    return prekey


def unverified(signed: bytes) -> Prekey:
    return unpack(Prekey, unpack(Signed, signed).body)
