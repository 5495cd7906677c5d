"""Remove the structure that sound keys are known to have, leaving what should be uniform.

An ML-KEM public key is 47.5% ones and an X25519 key has fixed bits. Both would fail any
test of uniformity on their raw bytes, and both are sound.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

_Q = 3329  # The modulus of ML-KEM.
_P = 2**255 - 19  # The field of X25519.


@dataclass(frozen=True)
class Structure:
    """A known form of key."""

    note: str  # What the tests see in place of the raw bytes.
    extract: Callable[[bytes], bytes]
    sizes: tuple[int, ...] = ()
    fits: Callable[[bytes], bool] = lambda key: True  # Given one of `sizes`.
    # Bits by which each key that fits tells this structure from a fault, such as a stuck bit.
    evidence: int = 0

    @property
    def explanation(self) -> str:
        return f"These keys have a known structure, so the tests see {self.note}."


def _fill(key: bytes, masks: dict[int, int]) -> bytes:
    """Replace the masked bits of some bytes with bits of a hash of the key.

    Every other bit is tested where it stands, and equal keys stay equal.
    """
    filled, noise = bytearray(key), hashlib.shake_128(key).digest(len(masks))
    for (index, mask), byte in zip(masks.items(), noise, strict=True):
        filled[index] = filled[index] & ~mask | byte & mask
    return bytes(filled)


def _fixed_bits(what: str, size: int, fixed: dict[int, tuple[int, int]]) -> Structure:
    """Return the structure of keys that have, by byte, a mask of bits with a fixed value."""
    masks = {index: mask for index, (mask, _) in fixed.items()}
    return Structure(
        f"all but {what}",
        lambda key: _fill(key, masks),
        (size,),
        lambda key: all(key[index] & mask == value for index, (mask, value) in fixed.items()),
        sum(mask.bit_count() for mask in masks.values()),
    )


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


@cache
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

    return Structure(_COMPRESSED, extract)


def _is_on_curve25519(key: bytes) -> bool:
    """Half of all numbers are no point's u, which tells public keys from a stuck top bit."""
    u = int.from_bytes(key, "little")
    return u < _P and pow(u * (u * u + 486662 * u + 1), _P // 2, _P) == 1


def _ec_point(key: bytes) -> bytes:
    # A coordinate of P-521 has one bit in its first byte.
    return _fill(key, {0: 0xFF} | {67: {1: 0xFE}, 133: {1: 0xFE, 67: 0xFE}}.get(len(key), {}))


def _rsa_primes(pair: bytes) -> bytes:
    middle = len(pair) // 2
    return _fill(pair, {0: 0xFF, middle - 1: 3, middle: 0xFF, -1: 3})


_COMPRESSED = "one byte from each of the equally likely compressed coefficients"
_COEFFICIENTS = "the seed and the low byte of each coefficient modulo 3329"

UNIFORM = Structure("all of each key", lambda key: key)
BELOW_A_MODULUS = Structure("all but each number's first byte", lambda key: _fill(key, {0: 0xFF}))
# Some generators make every prime 3 modulo 4.
RSA_PRIMES = Structure("all but each prime's first byte and last two bits", _rsa_primes)
RSA_MODULUS = Structure(
    "all but each modulus's first byte and last two bits",
    lambda key: _fill(key, {0: 0xFF, -1: 3}),
    (128, 256, 384, 512),
    lambda key: key[0] >= 0x80 and key[-1] % 2 == 1,
)
# This also extracts from a sealed box, which starts with a public key.
X25519_PUBLIC_KEY = Structure(
    "all but the point's fixed top bit",
    lambda key: _fill(key, {31: 0x80}),
    (32,),
    _is_on_curve25519,
    evidence=1,
)
ML_KEM_PUBLIC_KEY = Structure(
    _COEFFICIENTS,
    _ml_kem_public_key,
    (800, 1184, 1568),
    lambda key: bool(_Q - 256 < _unpack(key[:-32], 12).max() < _Q),
    evidence=100,
)
ML_DSA_PUBLIC_KEY = Structure(
    "the seed and the low byte of the equally likely coefficients",
    _ml_dsa_public_key,
    (1312, 1952, 2592),
)

# By the name that `--key-type` takes.
KEY_TYPES = {
    "symmetric": UNIFORM,
    "x25519-public": X25519_PUBLIC_KEY,
    "x25519-private": _fixed_bits("the five clamped bits", 32, {0: (7, 0), 31: (0xC0, 0x40)}),
    "x448-private": _fixed_bits("the three clamped bits", 56, {0: (3, 0), 55: (0x80, 0x80)}),
    "ed448-public": _fixed_bits("the seven bits that are always 0", 57, {56: (0x7F, 0)}),
    "ec-public": Structure(
        "all but the point's prefix",
        _ec_point,
        (33, 49, 67, 65, 97, 133),
        lambda key: key[0] in ((2, 3) if len(key) in (33, 49, 67) else (4,)),
        evidence=7,
    ),
    "rsa-modulus": RSA_MODULUS,
    "ml-kem-public": ML_KEM_PUBLIC_KEY,
    # An expanded key is its secret coefficients, the public key, that key's hash and a seed.
    "ml-kem-private": Structure(
        _COEFFICIENTS,
        lambda key: key[-32:] + _ml_kem_public_key(key[:-64]),
        (1632, 2400, 3168),
        lambda key: ML_KEM_PUBLIC_KEY.fits(key[:-64]),
        evidence=100,
    ),
    "ml-kem-ciphertext": Structure(
        _COMPRESSED,
        lambda key: ml_kem_ciphertext(len(key) // 350).extract(key),
        (768, 1088, 1568),
    ),
    "ml-dsa-public": ML_DSA_PUBLIC_KEY,
    "ml-dsa-private": Structure(
        "the two seeds at the start of each expanded key",
        lambda key: key[:64],
        (2560, 4032, 4896),
        # Bytes 64 to 127 are a hash, and the secret coefficients after them are packed loosely.
        lambda key: bool(
            _unpack(key[128:512], 4).max() == 8
            if len(key) == 4032
            else _unpack(key[128:512], 3).max() == 4
        ),
        evidence=100,
    ),
    "uuid4": _fixed_bits("the version and variant", 16, {6: (0xF0, 0x40), 8: (0xC0, 0x80)}),
    "des": Structure(
        "all but the parity bits",
        lambda key: _fill(key, dict.fromkeys(range(len(key)), 1)),
        (8, 16, 24),
        lambda key: all(byte.bit_count() % 2 for byte in key),
        evidence=8,
    ),
}
