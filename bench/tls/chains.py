"""Throwaway certificate chains, written as PEM files for the two ends to load."""

import os
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import cache
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, mldsa, rsa

from bench.tls.contenders import SIZE_ONLY, STAND_IN_SIZES, Contender

SERVER_NAME = "server.test"
# OpenSSL refuses a longer Certificate message, and pyOpenSSL cannot raise the limit.
MAX_CHAIN_BYTES = 100 * 1024
DUMMY_BYTES = 1000
# A certificate in a TLS 1.3 chain is framed by its length and an empty list of extensions.
FRAMING_BYTES = 5
# Under the enterprise number that RFC 5612 reserves for examples.
PADDING_OID = x509.ObjectIdentifier("1.3.6.1.4.1.32473.1")
PADDING_OVERHEAD = 19

GENERATORS: dict[str, Callable[[], Any]] = {
    "rsa2048": lambda: rsa.generate_private_key(65537, 2048),
    "p256": lambda: ec.generate_private_key(ec.SECP256R1()),
    "ed25519": ed25519.Ed25519PrivateKey.generate,
    "mldsa44": mldsa.MLDSA44PrivateKey.generate,
    "mldsa65": mldsa.MLDSA65PrivateKey.generate,
    "mldsa87": mldsa.MLDSA87PrivateKey.generate,
}


def algorithm_of(certificate: x509.Certificate) -> str:
    """Our name for the algorithm of a certificate's key."""
    match key := certificate.public_key():
        case rsa.RSAPublicKey():
            return f"rsa{key.key_size}"
        case ec.EllipticCurvePublicKey():
            return f"p{key.curve.key_size}"
        case _:
            return type(key).__name__.removesuffix("PublicKey").lower()


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, common_name)])


def _certify(
    subject: str, key: Any, issuer: str, issuer_key: Any, *, ca: bool, padding: int = 0
) -> x509.Certificate:
    now = datetime.now(UTC)
    builder = x509.CertificateBuilder(
        issuer_name=_name(issuer),
        subject_name=_name(subject),
        public_key=key.public_key(),
        # Of fixed length, so that sizes are the same in every run.
        serial_number=x509.random_serial_number() | 1 << 158,
        not_valid_before=now - timedelta(days=1),
        not_valid_after=now + timedelta(days=30),
    ).add_extension(x509.BasicConstraints(ca=ca, path_length=None), critical=True)
    if not ca:
        names = x509.SubjectAlternativeName([x509.DNSName(subject)])
        builder = builder.add_extension(names, critical=False)
    if padding:
        # Random, so that certificate compression could not shrink it.
        filler = x509.UnrecognizedExtension(PADDING_OID, os.urandom(padding - PADDING_OVERHEAD))
        builder = builder.add_extension(filler, critical=False)
    prehashed = isinstance(issuer_key, rsa.RSAPrivateKey | ec.EllipticCurvePrivateKey)
    return builder.sign(issuer_key, hashes.SHA256() if prehashed else None)


def wire_bytes(chain: list[x509.Certificate]) -> int:
    return sum(len(c.public_bytes(serialization.Encoding.DER)) + FRAMING_BYTES for c in chain)


@cache
def _dummy(index: int) -> x509.Certificate:
    """A certificate that signs nothing and takes exactly 1 kB on the wire."""
    key, name = ed25519.Ed25519PrivateKey.generate(), f"dummy {index:03}"
    guess = DUMMY_BYTES // 2
    size = wire_bytes([_certify(name, key, name, key, ca=True, padding=guess)])
    return _certify(name, key, name, key, ca=True, padding=guess + DUMMY_BYTES - size)


def _padding(contender: Contender) -> tuple[int, int]:
    """Bytes that an intermediate and a leaf lack, against those of the algorithm imitated."""
    sizes = SIZE_ONLY.get(contender.sig, STAND_IN_SIZES)
    signature = sizes.signature - STAND_IN_SIZES.signature
    certificate = sizes.public_key - STAND_IN_SIZES.public_key + signature
    # The leaf also makes up for the CertificateVerify message, which travels in the same flight.
    return certificate, certificate + signature


def write_credentials(contender: Contender, folder: Path) -> None:
    """Write `root.pem`, and `server.pem` and `client.pem`, each a key followed by its chain."""
    generate = GENERATORS[contender.signer]
    ca_padding, leaf_padding = _padding(contender)
    issuer, issuer_key = "root", generate()
    root = _certify(issuer, issuer_key, issuer, issuer_key, ca=True)
    above = []
    if contender.intermediate:
        key = generate()
        above.append(_certify("intermediate", key, issuer, issuer_key, ca=True, padding=ca_padding))
        issuer, issuer_key = "intermediate", key

    pem = serialization.Encoding.PEM
    (folder / "root.pem").write_bytes(root.public_bytes(pem))
    for role, name, dummies in ("server", SERVER_NAME, contender.pad_kb), ("client", "a.test", 0):
        key = generate()
        chain = [_certify(name, key, issuer, issuer_key, ca=False, padding=leaf_padding), *above]
        room = (MAX_CHAIN_BYTES - wire_bytes(chain) - 4) // DUMMY_BYTES
        if dummies > room:
            raise ValueError(
                f"OpenSSL accepts at most 100 KiB of certificates; with {contender.sig}, "
                f"use --pad {room} or less"
            )
        chain += map(_dummy, range(dummies))
        secret = key.private_bytes(
            pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        (folder / f"{role}.pem").write_bytes(secret + b"".join(c.public_bytes(pem) for c in chain))
