"""How a link comes to be: from the chain for the server, by a signed offer for a peer."""

from typing import NamedTuple

from ska.errors import AuthenticationFailed, Refused
from ska.protocol import labels
from ska.protocol.crypto.secret import KEY_BYTES, Random, Secret
from ska.protocol.crypto.signatures import SIGNATURES
from ska.protocol.crypto.symmetric import DIGEST_BYTES, combine, derive
from ska.protocol.encoding import join, number, read_number, sized, split
from ska.protocol.identity import Identity, PrivateIdentity, decapsulate_with, encapsulate_to
from ska.protocol.names import read_name
from ska.protocol.reasons import Reason
from ska.protocol.scheme import ID_BYTES, Terms
from ska.protocol.tree import MAX_SKEW, Link

DEFAULT_LIFETIME = 3600
MAX_LIFETIME = 86_400
LINK_ID_BYTES = 4


class Span(NamedTuple):
    """A link's id and its time of life."""

    id: int
    created: int
    expires: int

    @classmethod
    def starting(cls, now: float, lifetime: int, random: Random) -> "Span":
        return cls(int.from_bytes(random(LINK_ID_BYTES)), int(now), int(now) + lifetime)

    def check(self, now: float, lifetime: int) -> None:
        if not 0 < self.expires - self.created <= min(lifetime, MAX_LIFETIME):
            raise Refused(Reason.LIFETIME)
        if self.created > now + MAX_SKEW or self.expires <= now:
            raise Refused(Reason.CLOCK)

    def encode(self) -> bytes:
        return join(self.id.to_bytes(LINK_ID_BYTES), number(self.created), number(self.expires))

    @classmethod
    def decode(cls, data: bytes) -> "Span":
        link_id, created, expires = split(data, 3)
        return cls(read_link_id(link_id), read_number(created), read_number(expires))


def read_link_id(field: bytes) -> int:
    return int.from_bytes(sized(field, LINK_ID_BYTES))


def server_link(key: Secret, span: Span) -> Link:
    """`key` is the master secret of an exchange, or the chain key of a `renew` call."""
    return Link.plant(*span, derive(key, labels.SERVER_LINK, span.encode()))


class Party(NamedTuple):
    name: str
    fingerprint: bytes

    def encode(self) -> bytes:
        return join(self.name.encode(), self.fingerprint)

    @classmethod
    def decode(cls, data: bytes) -> "Party":
        name, fingerprint = split(data, 2)
        return cls(read_name(name), sized(fingerprint, DIGEST_BYTES))


class Offer(NamedTuple):
    """All that the signatures and the link key bind."""

    deployment: bytes
    issuer: Party
    collector: Party
    span: Span
    ciphertexts: bytes

    def encode(self) -> bytes:
        parties = self.issuer.encode(), self.collector.encode()
        return join(self.deployment, *parties, self.span.encode(), self.ciphertexts)

    @classmethod
    def decode(cls, data: bytes) -> "Offer":
        deployment, issuer, collector, span, ciphertexts = split(data, 5)
        parties = Party.decode(issuer), Party.decode(collector)
        return cls(sized(deployment, ID_BYTES), *parties, Span.decode(span), ciphertexts)


def unverified_offer(signed: bytes) -> Offer:
    return Offer.decode(split(signed, 2)[0])


def create_offer(
    terms: Terms, own: PrivateIdentity, peer: str, identity: Identity, span: Span
) -> tuple[tuple[Secret, ...], bytes]:
    """Step L1. Return the KEM secrets, and the signed offer."""
    if not identity.as_strong_as(terms.scheme):
        raise Refused(Reason.STRENGTH)
    secrets, ciphertexts = encapsulate_to(identity.kems, identity.kem_keys)
    parties = Party(terms.name, own.fingerprint), Party(peer, identity.fingerprint)
    offer = Offer(terms.deployment, *parties, span, ciphertexts).encode()
    signatures = (
        SIGNATURES[name].sign(key, join(labels.OFFER, offer))
        for name, key in zip(terms.scheme.signatures, own.signature_keys, strict=True)
    )
    return secrets, join(offer, join(*signatures))


def peer_link(offer: Offer, secrets: tuple[Secret, ...], part: Secret) -> Link:
    """Steps L3 and L4. `part` is the server's, which keeps the link from a later thief."""
    sized(part.reveal(), KEY_BYTES)
    return Link.plant(*offer.span, combine(labels.PEER_LINK, offer.encode(), part, *secrets))


def consume_offer(
    terms: Terms,
    own: PrivateIdentity,
    peer: str,
    pinned: Identity,
    link_id: int,
    signed: bytes,
    part: Secret,
    now: float,
    lifetime: int,
) -> Link:
    """Step L4."""
    if not pinned.as_strong_as(terms.scheme):
        raise Refused(Reason.STRENGTH)
    encoded, joined = split(signed, 2)
    signatures = split(joined, len(pinned.signatures))
    for name, key, signature in zip(
        pinned.signatures, pinned.signature_keys, signatures, strict=True
    ):
        SIGNATURES[name].verify(key, signature, join(labels.OFFER, encoded))
    offer = Offer.decode(encoded)
    parties = Party(peer, pinned.fingerprint), Party(terms.name, own.fingerprint)
    if offer[:3] != (terms.deployment, *parties) or offer.span.id != link_id:
        raise AuthenticationFailed(
            "the key server sent an offer that was made for another link; tell its operator"
        )
    offer.span.check(now, lifetime)
    secrets = decapsulate_with(terms.scheme.kems, own.kem_keys, offer.ciphertexts)
    return peer_link(offer, secrets, part)
