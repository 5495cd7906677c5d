"""How a link comes to be: from the chain for the server, by a signed offer for a peer."""

from collections.abc import Mapping
from typing import NamedTuple

from ska.errors import AuthenticationFailed, Malformed, Refused
from ska.protocol import labels
from ska.protocol.crypto import kem
from ska.protocol.crypto.secret import KEY_BYTES, Random, Secret
from ska.protocol.crypto.symmetric import DIGEST_BYTES, combine, derive
from ska.protocol.encoding import join, number, read_number, sized, split
from ska.protocol.identity import Identity, Signer, decapsulate_with, encapsulate_to
from ska.protocol.names import read_name
from ska.protocol.prekeys import Prekey
from ska.protocol.reasons import Reason
from ska.protocol.scheme import ID_BYTES, Terms
from ska.protocol.tree import MAX_SKEW, Link

DEFAULT_LIFETIME = 72 * 3600
MAX_LIFETIME = 14 * 86_400
LINK_ID_BYTES = 4


class Span(NamedTuple):
    """A link's id and its time of life."""

    id: int
    created: int
    expires: int

    @classmethod
    def starting(cls, now: float, lifetime: int, random: Random) -> Span:
        return cls(int.from_bytes(random(LINK_ID_BYTES)), int(now), int(now) + lifetime)

    def check(self, now: float, lifetime: int) -> None:
        if not 0 < self.expires - self.created <= min(lifetime, MAX_LIFETIME):
            raise Refused(Reason.LIFETIME)
        if self.created > now + MAX_SKEW or self.expires <= now:
            raise Refused(Reason.CLOCK)

    def encode(self) -> bytes:
        return join(self.id.to_bytes(LINK_ID_BYTES), number(self.created), number(self.expires))

    @classmethod
    def decode(cls, data: bytes) -> Span:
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
    def decode(cls, data: bytes) -> Party:
        name, fingerprint = split(data, 2)
        return cls(read_name(name), sized(fingerprint, DIGEST_BYTES))


class Offer(NamedTuple):
    """All that the signatures and the link key bind."""

    deployment: bytes
    issuer: Party
    collector: Party
    span: Span
    ciphertexts: bytes
    prekey: int

    def encode(self) -> bytes:
        parties = self.issuer.encode(), self.collector.encode()
        prekey = [number(self.prekey)] if self.prekey else []
        return join(self.deployment, *parties, self.span.encode(), self.ciphertexts, *prekey)

    def check_liboqs(self, kems: tuple[str, ...]) -> None:
        """For the server, so that no key is issued on an offer that its collector cannot open."""
        if not kem.BUILT_IN.keys() >= set(kems):
            for name, each in zip(kems, split(self.ciphertexts, len(kems)), strict=True):
                kem.check_size(name, each, kem.find(name).ciphertext_bytes)

    @classmethod
    def decode(cls, data: bytes) -> Offer:
        fields = split(data)
        # Prekey 0 has no field, so that each offer has one encoding.
        prekey = read_number(fields[5]) if len(fields) > 5 else 0
        if len(fields) != 5 + bool(prekey):
            raise Malformed
        deployment, issuer, collector, span, ciphertexts = fields[:5]
        parties = Party.decode(issuer), Party.decode(collector)
        return cls(sized(deployment, ID_BYTES), *parties, Span.decode(span), ciphertexts, prekey)


def unverified_offer(signed: bytes) -> Offer:
    return Offer.decode(split(signed, 2)[0])


def create_offer(
    terms: Terms, signer: Signer, peer: str, identity: Identity, prekey: Prekey, span: Span
) -> tuple[tuple[Secret, ...], bytes]:
    """Step L1. Return the KEM secrets, and the signed offer."""
    if not identity.as_strong_as(terms.scheme):
        raise Refused(Reason.STRENGTH)
    secrets, ciphertexts = encapsulate_to(identity.kems, prekey.keys)
    parties = Party(terms.name, signer.fingerprint), Party(peer, identity.fingerprint)
    offer = Offer(terms.deployment, *parties, span, ciphertexts, prekey.number)
    return secrets, signer.sign(labels.OFFER, offer.encode())


def peer_link(offer: Offer, secrets: tuple[Secret, ...], part: Secret) -> Link:
    """Steps L3 and L4. `part` is the server's, which keeps the link from a later thief."""
    sized(part.reveal(), KEY_BYTES)
    return Link.plant(*offer.span, combine(labels.PEER_LINK, offer.encode(), part, *secrets))


def consume_offer(
    terms: Terms,
    fingerprint: bytes,
    prekeys: Mapping[int, tuple[Secret, ...]],
    peer: str,
    pinned: Identity,
    link_id: int,
    signed: bytes,
    part: Secret,
) -> tuple[Link, int]:
    """Step L4. Return the link, and its prekey's number. This needs no clock."""
    if not pinned.as_strong_as(terms.scheme):
        raise Refused(Reason.STRENGTH)
    offer = Offer.decode(pinned.verify(labels.OFFER, signed))
    parties = Party(peer, pinned.fingerprint), Party(terms.name, fingerprint)
    if offer[:3] != (terms.deployment, *parties) or offer.span.id != link_id:
        raise AuthenticationFailed(
            "the key server sent an offer that was made for another link; tell its operator"
        )
    offer.span.check(offer.span.created, MAX_LIFETIME)
    if offer.prekey not in prekeys:
        raise Refused(Reason.PREKEY)
    secrets = decapsulate_with(terms.scheme.kems, prekeys[offer.prekey], offer.ciphertexts)
    return peer_link(offer, secrets, part), offer.prekey
