"""The signatures that a device can put on a link offer. Every private key is a 32-byte seed."""

from typing import NamedTuple, Protocol

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric import ed25519, mldsa

from ska.errors import AuthenticationFailed
from ska.protocol.crypto.secret import KEY_BYTES, Random, Secret

ED25519 = "Ed25519"


class _Public(Protocol):
    def verify(self, signature: bytes, data: bytes) -> None: ...
    def public_bytes_raw(self) -> bytes: ...


class _Private(Protocol):
    def sign(self, data: bytes) -> bytes: ...
    def public_key(self) -> _Public: ...


class _LoadPrivate(Protocol):
    def __call__(self, data: bytes) -> _Private: ...


class _LoadPublic(Protocol):
    def __call__(self, data: bytes) -> _Public: ...


class Signature(NamedTuple):
    load_private: _LoadPrivate
    load_public: _LoadPublic
    public_bytes: int
    signature_bytes: int

    def generate(self, random: Random) -> tuple[Secret, bytes]:
        seed = random(KEY_BYTES)
        return Secret(seed), self.public(Secret(seed))

    def public(self, private: Secret) -> bytes:
        return self.load_private(private.reveal()).public_key().public_bytes_raw()

    def sign(self, private: Secret, message: bytes) -> bytes:
        return self.load_private(private.reveal()).sign(message)

    def verify(self, public: bytes, signature: bytes, message: bytes) -> None:
        try:
            self.load_public(public).verify(signature, message)
        except InvalidSignature, ValueError:
            raise AuthenticationFailed(
                "the key server sent something that its owner did not sign; tell its operator"
            ) from None


SIGNATURES = {
    "ML-DSA-44": Signature(
        mldsa.MLDSA44PrivateKey.from_seed_bytes,
        mldsa.MLDSA44PublicKey.from_public_bytes,
        public_bytes=1312,
        signature_bytes=2420,
    ),
    "ML-DSA-65": Signature(
        mldsa.MLDSA65PrivateKey.from_seed_bytes,
        mldsa.MLDSA65PublicKey.from_public_bytes,
        public_bytes=1952,
        signature_bytes=3309,
    ),
    "ML-DSA-87": Signature(
        mldsa.MLDSA87PrivateKey.from_seed_bytes,
        mldsa.MLDSA87PublicKey.from_public_bytes,
        public_bytes=2592,
        signature_bytes=4627,
    ),
    ED25519: Signature(
        ed25519.Ed25519PrivateKey.from_private_bytes,
        ed25519.Ed25519PublicKey.from_public_bytes,
        public_bytes=32,
        signature_bytes=64,
    ),
}
