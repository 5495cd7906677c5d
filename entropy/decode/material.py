"""Take a framed key apart: find the part of it that was drawn at random, and its structure.

Each function raises ValueError, with a cause that quotes nothing, for what it cannot take apart.
"""

import warnings
from collections.abc import Callable
from typing import Any

from entropy import structure
from entropy.decode.lines import from_base64
from entropy.structure import BELOW_A_MODULUS, KEY_TYPES, UNIFORM, Structure

Material = tuple[bytes, Structure]

_UNKNOWN = "holds no key of a kind that can be taken apart"
_ENCRYPTED = "is encrypted"
_BY_CLASS = {
    "X25519PublicKey": "x25519-public",
    "X25519PrivateKey": "x25519-private",
    "X448PrivateKey": "x448-private",
    "Ed448PublicKey": "ed448-public",
}


def of_der(der: bytes) -> Material:
    """Take apart a private or public key, or the public key of a certificate or request."""
    from cryptography import x509
    from cryptography.hazmat.primitives import serialization

    from entropy.decode import post_quantum

    loaders: list[Callable[[], Any]] = [
        # The key is only read, never used, and validating RSA takes a long time.
        lambda: serialization.load_der_private_key(der, None, unsafe_skip_rsa_key_validation=True),
        lambda: serialization.load_der_public_key(der),
        lambda: x509.load_der_x509_certificate(der).public_key(),
        lambda: x509.load_der_x509_csr(der).public_key(),
    ]
    return post_quantum.of_der(der) or _of_first(loaders)


def of_ssh(text: bytes) -> Material:
    """Take apart an OpenSSH private key's PEM block, or the type and base64 of a public key."""
    from cryptography.hazmat.primitives import serialization as ssh

    def public() -> Any:
        found = ssh.load_ssh_public_identity(text)
        return found.public_key() if isinstance(found, ssh.SSHCertificate) else found

    def private() -> Any:
        return ssh.load_ssh_private_key(text, None, unsafe_skip_rsa_key_validation=True)

    return _of_first([private if text.startswith(b"-") else public])


def of_web_key(key: dict[str, Any]) -> Material:
    """Take apart a JSON Web Key (RFC 7517): its private part if it has one."""

    def member(name: str) -> bytes:
        value = key.get(name)
        if not isinstance(value, str) or not (
            data := from_base64(value.encode("ascii", "replace"))
        ):
            raise ValueError(f'has no "{name}" in base64url')
        return data

    match key["kty"], "d" in key or "priv" in key:
        case "oct", _:
            return member("k"), UNIFORM
        case "RSA", _ if "p" in key:
            return _primes(int.from_bytes(member("p")), int.from_bytes(member("q")))
        case "RSA", _:
            return _octets(0, int.from_bytes(member("n"))), structure.RSA_MODULUS
        case "EC", private:
            return member("d" if private else "x"), BELOW_A_MODULUS
        case "OKP", private:
            kind = f"{key.get('crv')}{'Private' if private else 'Public'}Key"
            return _raw(kind, member("d" if private else "x"))
        case "AKP", private if str(key.get("alg")).startswith(("ML-DSA", "ML-KEM", "SLH-DSA")):
            kind = f"{key['alg'].replace('-', '')}{'Private' if private else 'Public'}Key"
            return _raw(kind, member("priv" if private else "pub"))
    raise ValueError(_UNKNOWN)


def _of_first(loaders: list[Callable[[], Any]]) -> Material:
    from cryptography import exceptions, x509

    refusals = (exceptions.InternalError, exceptions.UnsupportedAlgorithm, x509.InvalidVersion)
    for load in loaders:
        try:
            with warnings.catch_warnings(action="ignore"):  # Of old kinds, which are only read.
                return _of_key(load())
        except TypeError:
            raise ValueError(_ENCRYPTED) from None
        except (ValueError, NotImplementedError, *refusals):
            continue
    raise ValueError(_UNKNOWN)


def _of_key(key: Any) -> Material:
    match type(key).__name__:
        case "RSAPrivateKey":
            return _primes(key.private_numbers().p, key.private_numbers().q)
        case "RSAPublicKey":
            return _octets(key.key_size, key.public_numbers().n), structure.RSA_MODULUS
        case "ECPrivateKey":
            return _octets(key.key_size, key.private_numbers().private_value), BELOW_A_MODULUS
        case "ECPublicKey":
            return _octets(key.key_size, key.public_numbers().x), BELOW_A_MODULUS
        case "DSAPrivateKey":
            order = key.parameters().parameter_numbers().q
            return _octets(order.bit_length(), key.private_numbers().x), BELOW_A_MODULUS
        case "DSAPublicKey" | "DHPublicKey":
            return _octets(key.key_size, key.public_numbers().y), BELOW_A_MODULUS
    if raw := getattr(key, "private_bytes_raw", None) or getattr(key, "public_bytes_raw", None):
        return _raw(type(key).__name__, raw())
    raise ValueError(_UNKNOWN)


def _raw(kind: str, key: bytes) -> Material:
    name = _BY_CLASS.get(kind, "symmetric")
    if kind.startswith(("MLKEM", "MLDSA")) and kind.endswith("PublicKey"):
        name = f"ml-{kind[2:5].lower()}-public"
    if len(key) not in (KEY_TYPES[name].sizes or [len(key)]):
        raise ValueError("has a key of the wrong size")
    return key, KEY_TYPES[name]


def _primes(p: int, q: int) -> Material:
    return _octets(0, p, q), structure.RSA_PRIMES


def _octets(bits: int, *numbers: int) -> bytes:
    size = (max(1, bits, *(number.bit_length() for number in numbers)) + 7) // 8
    return b"".join(number.to_bytes(size) for number in numbers)
