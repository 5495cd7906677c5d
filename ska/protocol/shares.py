"""Wrapping one share for the server.

An X25519 share is a libsodium sealed box, and any other is encapsulation plus AEAD, because
a KMS can open exactly those without exporting a key. Unwrapping has two steps: the vault
turns `vault_input` into a secret, and `unwrap` turns that into the share.
"""

from typing import NamedTuple

from nacl import bindings
from nacl.exceptions import CryptoError

from ska.errors import AuthenticationFailed, Malformed
from ska.protocol import labels
from ska.protocol.crypto import kem
from ska.protocol.crypto.secret import KEY_BYTES, Secret
from ska.protocol.crypto.symmetric import (
    AEAD_TAG_BYTES,
    combine,
    decrypt_once,
    digest,
    encrypt_once,
)
from ska.protocol.encoding import join, number, sized


class WrapKey(NamedTuple):
    kem: str
    public: bytes

    @property
    def id(self) -> bytes:
        return digest(labels.WRAP_KEY_ID, self.kem.encode(), self.public)


def wrapped_bytes(name: str) -> int:
    """A sealed box has this size too: an ephemeral key, the share and a 16-byte tag."""
    return kem.find(name).ciphertext_bytes + KEY_BYTES + AEAD_TAG_BYTES


def wrap(key: WrapKey, share: Secret, terms_digest: bytes, position: int) -> bytes:
    if key.kem == kem.X25519:
        try:
            return bindings.crypto_box_seal(share.reveal(), key.public)
        except CryptoError:
            raise Malformed from None
    secret, ciphertext = kem.find(key.kem).encapsulate(key.public)
    share_key = _share_key(secret, ciphertext, terms_digest, position)
    return ciphertext + encrypt_once(share_key, share.reveal(), b"")


def vault_input(name: str, wrapped: bytes) -> bytes:
    kem.check_size(name, wrapped, wrapped_bytes(name))
    return wrapped if name == kem.X25519 else wrapped[: kem.find(name).ciphertext_bytes]


def opener(name: str, private: Secret) -> kem.Decapsulate:
    """The vault's step, for a vault that holds the private key in this process."""
    if name != kem.X25519:
        return kem.find(name).load(private)
    public = bindings.crypto_scalarmult_base(sized(private.reveal(), KEY_BYTES))

    def open_box(box: bytes) -> Secret:
        try:
            return Secret(bindings.crypto_box_seal_open(box, public, private.reveal()))
        except CryptoError:
            raise Malformed from None

    return open_box


def unwrap(name: str, wrapped: bytes, opened: Secret, terms_digest: bytes, position: int) -> Secret:
    if name == kem.X25519:
        return opened
    ciphertext = vault_input(name, wrapped)
    share_key = _share_key(opened, ciphertext, terms_digest, position)
    try:
        return Secret(decrypt_once(share_key, wrapped[len(ciphertext) :], b""))
    except AuthenticationFailed:
        # The same failure as for a bad box, so that the answer tells nothing of the cause.
        raise Malformed from None


def _share_key(secret: Secret, ciphertext: bytes, terms_digest: bytes, position: int) -> Secret:
    # The terms name the wrap key by the hash of its public key.
    return combine(labels.SHARE_KEY, join(terms_digest, number(position), ciphertext), secret)
