"""ML-KEM, ML-DSA and SLH-DSA keys in DER (RFC 9935, 9881 and 9909).

`cryptography`'s key loaders take only some parameter sets, and private keys only as seeds,
which is not how OpenSSL writes them. Its ASN.1 parser reads them all.
"""

from contextlib import suppress

from cryptography.hazmat import asn1
from cryptography.x509 import ObjectIdentifier

from entropy.structure import KEY_TYPES, UNIFORM, Structure

_NIST = "2.16.840.1.101.3.4"
_FAMILIES = {
    **{f"{_NIST}.4.{arc}": "ml-kem" for arc in range(1, 4)},
    **{f"{_NIST}.3.{arc}": "ml-dsa" for arc in range(17, 20)},
    **{f"{_NIST}.3.{arc}": "slh-dsa" for arc in range(20, 32)},
}
_SEED_SIZES = {"ml-kem": 64, "ml-dsa": 32}


@asn1.sequence
class _Algorithm:
    identifier: ObjectIdentifier


@asn1.sequence
class _Public:
    algorithm: _Algorithm
    key: asn1.BitString


@asn1.sequence
class _Private:
    version: int
    algorithm: _Algorithm
    key: bytes


@asn1.sequence
class _Both:
    seed: bytes
    expanded: bytes


def of_der(der: bytes) -> tuple[bytes, Structure] | None:
    """Return the key's material and its structure, or None if it is of another kind."""
    with suppress(ValueError, KeyError):
        public = asn1.decode_der(_Public, der)
        family = _FAMILIES[public.algorithm.identifier.dotted_string]
        return _sized(public.key.as_bytes(), f"{family}-public")
    with suppress(ValueError, KeyError):
        private = asn1.decode_der(_Private, der)
        family, key = _FAMILIES[private.algorithm.identifier.dotted_string], private.key
        if family == "slh-dsa":
            return _sized(key, family)
        if key[:1] == b"\x04":
            return _sized(asn1.decode_der(bytes, key), f"{family}-private")
        seed = asn1.decode_der(_Both, key).seed if key[:1] == b"\x30" else key[2:]
        return (seed, UNIFORM) if len(seed) == _SEED_SIZES[family] else None
    return None


def _sized(key: bytes, name: str) -> tuple[bytes, Structure] | None:
    # An SLH-DSA key is nothing but seeds and a hash.
    form = KEY_TYPES.get(name, UNIFORM)
    return (key, form) if len(key) in (form.sizes or (32, 48, 64, 96, 128)) else None
