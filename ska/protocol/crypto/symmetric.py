"""Hashing, key derivation, MACs and sealing. Every input is labelled and length-prefixed."""

import hashlib
import hmac

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.hashes import SHA512
from cryptography.hazmat.primitives.kdf.hkdf import HKDF, HKDFExpand

from ska.errors import AuthenticationFailed
from ska.protocol import labels
from ska.protocol.crypto.secret import KEY_BYTES, Random, Secret
from ska.protocol.encoding import join

DIGEST_BYTES = 32
MAC_BYTES = 32
SALT_BYTES = 32
AEAD_TAG_BYTES = 16

_SHA512 = SHA512()
# Each AES key encrypts one message, so one nonce serves all.
_NONCE = bytes(12)


def digest(label: bytes, *inputs: bytes) -> bytes:
    return hashlib.sha512(join(label, *inputs)).digest()[:DIGEST_BYTES]


def combine(label: bytes, context: bytes, *secrets: Secret) -> Secret:
    """Make one key that is secret as long as any of `secrets` is."""
    material = join(context, *(secret.reveal() for secret in secrets))
    return Secret(HKDF(_SHA512, KEY_BYTES, salt=label, info=label).derive(material))


def expand(key: bytes, info: bytes, length: int) -> bytes:
    """`derive` on bare bytes, for the key tree, which prepares `info` once."""
    return HKDFExpand(_SHA512, length, info).derive(key)


def derive(key: Secret, label: bytes, *context: bytes) -> Secret:
    return Secret(expand(key.reveal(), join(label, *context), KEY_BYTES))


def mac(key: Secret, *inputs: bytes) -> bytes:
    return hmac.digest(key.reveal(), join(labels.MAC, *inputs), "sha512")[:MAC_BYTES]


def encrypt_once(key: Secret, plaintext: bytes, associated: bytes) -> bytes:
    """Encrypt under a key that is never used again."""
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM  # A session key needs no AES.

    return AESGCM(key.reveal()).encrypt(_NONCE, plaintext, associated)


def decrypt_once(key: Secret, ciphertext: bytes, associated: bytes) -> bytes:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    try:
        return AESGCM(key.reveal()).decrypt(_NONCE, ciphertext, associated)
    except InvalidTag:
        raise AuthenticationFailed from None


def seal(key: Secret, label: bytes, plaintext: bytes, associated: bytes, random: Random) -> bytes:
    """Encrypt under a salted key, so that a restored backup cannot repeat key and nonce."""
    salt = random(SALT_BYTES)
    return salt + encrypt_once(derive(key, label, salt), plaintext, associated)


def unseal(key: Secret, label: bytes, sealed: bytes, associated: bytes) -> bytes:
    salt, ciphertext = sealed[:SALT_BYTES], sealed[SALT_BYTES:]
    return decrypt_once(derive(key, label, salt), ciphertext, associated)
