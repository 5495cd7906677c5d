"""Who someone is: the authority's charter, its warrants, and a device's card.

    card = [authority's warrant for an admin,] warrant for a voucher, the voucher's attestation
         | the authority's warrant for the device itself

No key that the server holds can sign any of these.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from enum import StrEnum
from typing import NamedTuple

from ska.errors import AuthenticationFailed, Malformed
from ska.protocol import labels
from ska.protocol.crypto.secret import Secret
from ska.protocol.crypto.signatures import ED25519, SIGNATURES
from ska.protocol.crypto.symmetric import derive, digest
from ska.protocol.encoding import join, split
from ska.protocol.identity import Identity, Signed, Signer
from ska.protocol.structures import Digest, Id, Name, pack, unpack

ALGORITHMS = "ML-DSA-65", ED25519
MAX_KEYS = 4
MAX_REPLACED = 16


class Key:
    """The private key of an authority, an admin or a voucher."""

    def __init__(self, seed: Secret) -> None:
        self.seed = seed
        seeds = tuple(derive(seed, labels.SIGNING_KEY, name.encode()) for name in ALGORITHMS)
        self._signer = Signer(b"", ALGORITHMS, seeds)
        self.sign = self._signer.sign

    @property
    def public(self) -> bytes:
        pairs = zip(ALGORITHMS, self._signer.keys, strict=True)
        return join(*(SIGNATURES[name].public(key) for name, key in pairs))


def key_id(public: bytes) -> bytes:
    return digest(labels.KEY_ID, public)


def verify(publics: Iterable[bytes], label: bytes, signed: bytes) -> tuple[bytes, bytes]:
    """Return the body, and the one of the keys that signed it."""
    for public in publics:
        with suppress(AuthenticationFailed):
            keys = Identity((), ALGORITHMS, (), tuple(split(public, len(ALGORITHMS))))
            return keys.verify(label, signed), public
    raise AuthenticationFailed("the authority has not signed that; tell the key server's operator")


class Charter(NamedTuple):
    """The authority's present keys. A key of each charter signs the next."""

    deployment: Id
    origin: Digest
    """The id of the first key: the authority's fingerprint."""
    number: int
    keys: tuple[bytes, ...]

    @classmethod
    def found(cls, deployment: bytes, public: bytes) -> Charter:
        return cls(deployment, key_id(public), 1, (public,))

    def successor(self, keys: Sequence[bytes]) -> Charter:
        return self._replace(number=self.number + 1, keys=tuple(keys))


def unverified_charter(signed: bytes) -> Charter:
    return unpack(Charter, unpack(Signed, signed).body)


def first_charter(deployment: bytes, signed: bytes) -> Charter:
    """Anyone can make one. It is worth as much as the way in which its origin is confirmed."""
    charter = unverified_charter(signed)
    if not charter.keys or charter != Charter.found(deployment, charter.keys[0]):
        raise Malformed
    verify(charter.keys, labels.CHARTER, signed)
    return charter


def follow(charter: Charter, later: Iterable[bytes]) -> Charter:
    for signed in later:
        if (new := unverified_charter(signed)).number > charter.number:
            verify(charter.keys, labels.CHARTER, signed)
            if new != charter.successor(new.keys) or not 0 < len(new.keys) <= MAX_KEYS:
                raise Malformed
            charter = new
    return charter


class Power(StrEnum):
    VOUCHER = "voucher"
    """The subject may attest to this one name."""
    TOKEN = "token"  # noqa: S105
    """The subject may attest to any name with this prefix."""
    ADMIN = "admin"
    """The subject may give either of those within this prefix."""
    DEVICE = "device"
    """The subject is the fingerprint of the device with this name."""

    @classmethod
    def _missing_(cls, value: object) -> Power:
        raise Malformed


class Warrant(NamedTuple):
    deployment: Id
    power: Power
    name: str
    subject: bytes
    replaces: tuple[Digest, ...] = ()
    """Fingerprints whose pins give way. It counts only if the authority itself has signed."""

    @property
    def id(self) -> bytes:
        return digest(labels.WARRANT, pack(self))

    def covers(self, name: str) -> bool:
        by_prefix = self.power in (Power.TOKEN, Power.ADMIN)
        return name.startswith(self.name) if by_prefix else name == self.name

    def signed_by(self, key: Key) -> bytes:
        return key.sign(labels.WARRANT, pack(self))


def unverified_warrant(signed: bytes) -> Warrant:
    return unpack(Warrant, unpack(Signed, signed).body)


def verify_warrants(charter: Charter, chain: Sequence[bytes]) -> Warrant:
    """Return the last of the chain, with no power to replace unless it is the only one."""
    if not 1 <= len(chain) <= 2:
        raise Malformed
    warrant = unpack(Warrant, verify(charter.keys, labels.WARRANT, chain[0])[0])
    fits = warrant.deployment == charter.deployment
    if chain[1:]:
        admin = warrant
        if admin.power is not Power.ADMIN:
            raise Malformed
        warrant = unpack(Warrant, verify([admin.subject], labels.WARRANT, chain[1])[0])
        fits &= warrant.deployment == charter.deployment and admin.covers(warrant.name)
        fits &= warrant.power in (Power.VOUCHER, Power.TOKEN) and not warrant.replaces
    if not fits:
        raise Malformed
    return warrant


class Attestation(NamedTuple):
    deployment: Id
    name: Name
    fingerprint: Digest


class Card(NamedTuple):
    warrants: tuple[bytes, ...]
    attestation: bytes
    """Signed by the voucher; empty under a warrant for the device itself."""


def verify_card(charter: Charter, card: Card, name: str, fingerprint: bytes) -> tuple[bytes, ...]:
    """Return the fingerprints that this one replaces."""
    warrant = verify_warrants(charter, card.warrants)
    if warrant.power is Power.DEVICE:
        is_right = warrant.subject == fingerprint
    else:
        attestation = unpack(
            Attestation, verify([warrant.subject], labels.ATTESTATION, card.attestation)[0]
        )
        is_right = attestation == (charter.deployment, name, fingerprint)
    if not (is_right and warrant.covers(name)) or warrant.power is Power.ADMIN:
        raise Malformed
    return () if warrant.power is Power.TOKEN else warrant.replaces
