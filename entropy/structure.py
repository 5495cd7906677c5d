"""Remove the structure that sound keys are known to have, leaving what should be uniform.

An ML-KEM public key is 47.5% ones and an X25519 key has fixed bits. Both would fail any
test of uniformity on their raw bytes, and both are sound.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_Q = 3329  # The modulus of ML-KEM.


@dataclass(frozen=True)
class Structure:
    """A known form of key."""

    note: str  # What the tests see in place of the raw bytes.
    extract: Callable[[bytes], bytes]


def _unpack(packed: bytes, width: int) -> NDArray[np.int64]:
    """Return FIPS 203's ByteDecode: little-endian integers of `width` bits."""
    bits = np.unpackbits(np.frombuffer(packed, np.uint8), bitorder="little")
    values: NDArray[np.int64] = bits.reshape(-1, width) @ (1 << np.arange(width))
    return values


def _ml_kem_public_key(key: bytes) -> bytes:
    # 3328 is 13 × 256, so the low byte of any coefficient below it is uniform.
    coefficients = _unpack(key[:-32], 12)
    return key[-32:] + bytes(coefficients[coefficients != _Q - 1].astype(np.uint8))


def _ml_dsa_public_key(key: bytes) -> bytes:
    # Rounding makes 0 and 1023 half as likely as the other values of t1.
    values = _unpack(key[32:], 10)
    return key[:32] + bytes(values[(values > 0) & (values <= 768)].astype(np.uint8))


def ml_kem_ciphertext(rank: int) -> Structure:
    """Return the structure of bytes that start with an ML-KEM ciphertext of module rank k."""
    u_width, v_width = (11, 5) if rank == 4 else (10, 4)
    u_size, v_size = 32 * rank * u_width, 32 * v_width
    # Compression sends unequal numbers of residues to each value. Values with the same
    # number are equally likely, so their rank among each other is uniform.
    sources = np.bincount(((np.arange(_Q) << u_width) + _Q // 2) // _Q % (1 << u_width))
    alike = np.flatnonzero(sources == np.bincount(sources).argmax())
    alike = alike[: len(alike) // 256 * 256]
    ranks = np.full(1 << u_width, -1)
    ranks[alike] = np.arange(len(alike))

    def extract(wrapped: bytes) -> bytes:
        found = ranks[_unpack(wrapped[:u_size], u_width)]
        return wrapped[u_size + v_size :] + found[found >= 0].astype(np.uint8).tobytes()

    return Structure("one byte from each of the equally likely compressed coefficients", extract)


def _inner_halves(pair: bytes) -> bytes:
    middle = len(pair) // 2
    return pair[1 : middle - 1] + pair[middle + 1 : -1]


ML_KEM_PUBLIC_KEY = Structure(
    "the seed and the low byte of each coefficient modulo 3329", _ml_kem_public_key
)
ML_DSA_PUBLIC_KEY = Structure(
    "the seed and the low byte of the equally likely coefficients", _ml_dsa_public_key
)
# This also fits a sealed box, which starts with a public key.
X25519_PUBLIC_KEY = Structure(
    "all but the byte that holds the point's fixed top bit", lambda key: key[:31] + key[32:]
)
# The ends hold what a modulus, a parity or clamping fixes.
LARGE_INTEGER = Structure("all but each key's first and last byte", lambda key: key[1:-1])
RSA_PRIMES = Structure("all but each prime's first and last byte", _inner_halves)


def of_key(kind: str) -> Structure | None:
    """Return the structure of a raw key, given a name such as `X25519PublicKey`."""
    if kind.startswith("MLKEM") and kind.endswith("PublicKey"):
        return ML_KEM_PUBLIC_KEY
    if kind.startswith("MLDSA") and kind.endswith("PublicKey"):
        return ML_DSA_PUBLIC_KEY
    return {
        "X25519PublicKey": X25519_PUBLIC_KEY,
        "X25519PrivateKey": LARGE_INTEGER,
        "X448PrivateKey": LARGE_INTEGER,
        "Ed448PublicKey": LARGE_INTEGER,
    }.get(kind)
