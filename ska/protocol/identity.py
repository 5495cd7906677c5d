"""A device's long-term keys."""

from typing import NamedTuple

from ska.errors import Malformed
from ska.protocol import labels
from ska.protocol.crypto import kem
from ska.protocol.crypto.secret import Random, Secret
from ska.protocol.crypto.signatures import SIGNATURES
from ska.protocol.crypto.symmetric import digest
from ska.protocol.encoding import join, read_texts, sized, split, texts
from ska.protocol.observer import NOBODY, Observer
from ska.protocol.scheme import MAX_DEVICE_KEMS, Scheme, has_post_quantum
from ska.protocol.structures import pack, unpack


def fingerprint(encoded_identity: bytes) -> bytes:
    return digest(labels.FINGERPRINT, encoded_identity)


class Signed(NamedTuple):
    body: bytes
    signatures: tuple[bytes, ...]


class Identity(NamedTuple):
    kems: tuple[str, ...]
    signatures: tuple[str, ...]
    kem_keys: tuple[bytes, ...]
    signature_keys: tuple[bytes, ...]

    @property
    def fingerprint(self) -> bytes:
        return fingerprint(self.encode())

    def as_strong_as(self, scheme: Scheme) -> bool:
        """Whether both are post-quantum, or both are not, in KEMs and in signatures."""
        return (has_post_quantum(self.kems), has_post_quantum(self.signatures)) == scheme.strength[
            1:
        ]

    def check(self, scheme: Scheme) -> None:
        """Check that these are keys for exactly the algorithms of `scheme`."""
        if (self.kems, self.signatures) != (scheme.kems, scheme.signatures):
            raise Malformed
        for name, key in zip(self.kems, self.kem_keys, strict=True):
            kem.check_size(name, key, kem.find(name).public_bytes)

    def verify(self, label: bytes, data: bytes) -> bytes:
        """Return the body of what `Signer.sign` made. Every signature must be good."""
        body, signatures = unpack(Signed, data)
        if len(signatures) != len(self.signatures):
            raise Malformed
        for name, key, each in zip(self.signatures, self.signature_keys, signatures, strict=True):
            SIGNATURES[name].verify(key, each, join(label, body))
        return body

    def encode(self) -> bytes:
        keys = join(*self.kem_keys), join(*self.signature_keys)
        return join(texts(self.kems), texts(self.signatures), *keys)

    @classmethod
    def decode(cls, data: bytes) -> Identity:
        fields = split(data, 4)
        kems, signatures = read_texts(fields[0]), read_texts(fields[1])
        known = SIGNATURES.keys() & signatures
        if not (0 < len(kems) <= MAX_DEVICE_KEMS and 0 < len(known) == len(signatures)):
            raise Malformed
        signature_keys = split(fields[3], len(signatures))
        for name, key in zip(signatures, signature_keys, strict=True):
            sized(key, SIGNATURES[name].public_bytes)
        return cls(kems, signatures, tuple(split(fields[2], len(kems))), tuple(signature_keys))


class Signer(NamedTuple):
    """The private half of an identity's signing keys."""

    fingerprint: bytes
    algorithms: tuple[str, ...]
    keys: tuple[Secret, ...]

    def sign(self, label: bytes, body: bytes) -> bytes:
        pairs = zip(self.algorithms, self.keys, strict=True)
        signatures = (SIGNATURES[name].sign(key, join(label, body)) for name, key in pairs)
        return pack(Signed(body, tuple(signatures)))


def generate_keys(
    algorithms: tuple[str, ...], random: Random, observer: Observer
) -> tuple[tuple[Secret, ...], tuple[bytes, ...]]:
    """Return a private and a public key for each KEM or signature."""
    pairs = [(SIGNATURES.get(name) or kem.find(name)).generate(random) for name in algorithms]
    for name, (private, public) in zip(algorithms, pairs, strict=True):
        observer.material("private key", name, private.reveal())
        observer.material("public key", name, public)
    return tuple(pair[0] for pair in pairs), tuple(pair[1] for pair in pairs)


def generate(
    scheme: Scheme, random: Random, observer: Observer
) -> tuple[Signer, tuple[Secret, ...], Identity]:
    """The second result is the private half of prekey 0."""
    kem_private, kem_public = generate_keys(scheme.kems, random, observer)
    signing, verifying = generate_keys(scheme.signatures, random, observer)
    public = Identity(scheme.kems, scheme.signatures, kem_public, verifying)
    return Signer(public.fingerprint, scheme.signatures, signing), kem_private, public


def is_whole(expected: bytes, keys: list[bytes], scheme: Scheme) -> bool:
    """Whether private keys give their fingerprint. Those of liboqs are no seeds, and so pass."""
    if not kem.BUILT_IN.keys() >= set(scheme.kems):
        return True
    seeds = iter(keys)
    return generate(scheme, lambda _: next(seeds), NOBODY)[0].fingerprint == expected


def encapsulate_to(
    kems: tuple[str, ...], publics: tuple[bytes, ...]
) -> tuple[tuple[Secret, ...], bytes]:
    """Return a secret for each key, and the joined ciphertexts."""
    pairs = [kem.find(name).encapsulate(key) for name, key in zip(kems, publics, strict=True)]
    return tuple(pair[0] for pair in pairs), join(*(pair[1] for pair in pairs))


def decapsulate_with(
    kems: tuple[str, ...], privates: tuple[Secret, ...], ciphertexts: bytes
) -> tuple[Secret, ...]:
    return tuple(
        kem.find(name).load(key)(ciphertext)
        for name, key, ciphertext in zip(kems, privates, split(ciphertexts, len(kems)), strict=True)
    )
