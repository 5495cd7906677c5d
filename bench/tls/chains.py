"""Throwaway certificate chains, in any algorithm that the chosen OpenSSL can sign with.

`cryptography` lays out each certificate. OpenSSL then puts in the key and signs, as it alone
knows SLH-DSA and the algorithms of providers.
"""

import os
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import Any

from cryptography import x509
from cryptography.hazmat import asn1
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, mldsa, rsa
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from bench.errors import UsageError
from bench.tls.contenders import Contender, signature_of
from bench.tls.library import Library

SERVER_NAME = "server.test"
# OpenSSL refuses a longer Certificate message, and `cryptography` cannot raise the limit.
MAX_CHAIN_BYTES = 100 * 1024
DUMMY_BYTES = 1000
# A certificate in a TLS 1.3 chain is framed by its length and an empty list of extensions.
FRAMING_BYTES = 5
# Under the enterprise number that RFC 5612 reserves for examples.
PADDING_OID = x509.ObjectIdentifier("1.3.6.1.4.1.32473.1")
_MAX_PEM_BYTES = 1 << 24

_GENERATORS: dict[str, Callable[[], Any]] = {
    "rsa2048": lambda: rsa.generate_private_key(65537, 2048),
    "p256": lambda: ec.generate_private_key(ec.SECP256R1()),
    "p384": lambda: ec.generate_private_key(ec.SECP384R1()),
    "p521": lambda: ec.generate_private_key(ec.SECP521R1()),
    "ed25519": ed25519.Ed25519PrivateKey.generate,
    "mldsa44": mldsa.MLDSA44PrivateKey.generate,
    "mldsa65": mldsa.MLDSA65PrivateKey.generate,
    "mldsa87": mldsa.MLDSA87PrivateKey.generate,
}
_DIGESTS = {"rsa2048": b"SHA256", "p256": b"SHA256", "p384": b"SHA384", "p521": b"SHA512"}
# The shipped OpenSSL signs with an SLH-DSA key, but has no call to make one. So these chains use
# the key whose three seeds are zero, and this is its PK.root (FIPS 205, algorithm 18), from
# `openssl genpkey -pkeyopt hexseed:00...`. The work of signing does not depend on the key.
SLH_DSA_ROOTS = {
    "sphincs128s": "be6bd7e8e198eaf62d572f13fc79f26f",
    "sphincs128f": "21efcf729673137ed71ab360986c8751",
    "sphincs192s": "b53372f9ff6b3948d0da099ffc20556673068b99e66ae858",
    "sphincs192f": "8bd7a512bf0be2093376d0cad1a8568652270dbb565bd9f0",
    "sphincs256s": "e160efeb2ebaf5d1c51998a39177d03dd2d002085a64bf623b035794e5441ac0",
    "sphincs256f": "0fc6e33846b55e5d9497c45b8f336d5d66c831995965f896522321e2e0791a52",
}


@asn1.sequence
class _Algorithm:
    identifier: x509.ObjectIdentifier


@asn1.sequence
class _Pkcs8:
    version: int
    algorithm: _Algorithm
    key: bytes


def _private_key(signature: str) -> bytes:
    if signature in _GENERATORS:
        key = _GENERATORS[signature]()
        return bytes(key.private_bytes(Encoding.DER, PrivateFormat.PKCS8, NoEncryption()))
    root = bytes.fromhex(SLH_DSA_ROOTS[signature])
    # NIST numbers the sets in the order of the table.
    oid = f"2.16.840.1.101.3.4.3.{20 + list(SLH_DSA_ROOTS).index(signature)}"
    algorithm = _Algorithm(identifier=x509.ObjectIdentifier(oid))
    return asn1.encode_der(_Pkcs8(version=0, algorithm=algorithm, key=bytes(3 * len(root)) + root))


def _layout(subject: str, issuer: str, *, ca: bool, padding: int = 0) -> x509.Certificate:
    """A certificate with an Ed25519 key, signed by that key."""
    now, key = datetime.now(UTC), ed25519.Ed25519PrivateKey.generate()
    builder = x509.CertificateBuilder(
        issuer_name=x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, issuer)]),
        subject_name=x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, subject)]),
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
        filler = x509.UnrecognizedExtension(PADDING_OID, os.urandom(padding))
        builder = builder.add_extension(filler, critical=False)
    return builder.sign(key, None)


def _wire_bytes(certificate: x509.Certificate) -> int:
    return len(certificate.public_bytes(Encoding.DER)) + FRAMING_BYTES


@cache
def _dummy(index: int) -> x509.Certificate:
    """A certificate that signs nothing and takes exactly 1 kB on the wire."""
    name, guess = f"dummy {index:03}", DUMMY_BYTES // 2
    size = _wire_bytes(_layout(name, name, ca=True, padding=guess))
    return _layout(name, name, ca=True, padding=guess + DUMMY_BYTES - size)


def _bio(library: Library, content: bytes = b"") -> Any:
    c = library.c
    bio = library.ffi.gc(c.BIO_new(c.BIO_s_mem()), c.BIO_free)
    c.BIO_write(bio, content, len(content))
    return bio


def _generate(library: Library, signature: str) -> Any:
    c, ffi, what = library.c, library.ffi, f"to make a {signature} key"
    if library.shipped or signature in _DIGESTS:
        key = c.d2i_PrivateKey_bio(_bio(library, _private_key(signature)), ffi.NULL)
    else:
        made = ffi.new("void **")
        name = signature_of(signature).algorithm.encode()
        maker = library.require(c.EVP_PKEY_CTX_new_from_name(ffi.NULL, name, ffi.NULL), what)
        maker = ffi.gc(maker, c.EVP_PKEY_CTX_free)
        library.require(c.EVP_PKEY_keygen_init(maker), what)
        library.require(c.EVP_PKEY_generate(maker, made), what)
        key = made[0]
    return ffi.gc(library.require(key, what), c.EVP_PKEY_free)


@cache
def _issue(
    library: Library, signature: str, subject: str, *issuers: str, ca: bool = True
) -> tuple[Any, x509.Certificate]:
    """A key and its certificate. Kept, since one signature in SLH-DSA can take a second."""
    c, ffi = library.c, library.ffi
    key = _generate(library, signature)
    issuer_key = _issue(library, signature, *issuers)[0] if issuers else key
    layout = _layout(subject, issuers[0] if issuers else subject, ca=ca).public_bytes(Encoding.DER)
    certificate = ffi.gc(c.d2i_X509_bio(_bio(library, layout), ffi.NULL), c.X509_free)
    digest = c.EVP_get_digestbyname(_DIGESTS[signature]) if signature in _DIGESTS else ffi.NULL
    library.require(c.X509_set_pubkey(certificate, key), f"a {signature} key in a certificate")
    library.require(c.X509_sign(certificate, issuer_key, digest), f"to sign with {signature}")
    c.i2d_X509_bio(written := _bio(library), certificate)
    return key, x509.load_der_x509_certificate(library.drain(written, _MAX_PEM_BYTES))


def _pem(certificates: list[x509.Certificate]) -> str:
    return "".join(each.public_bytes(Encoding.PEM).decode() for each in certificates)


def credentials(library: Library, contender: Contender) -> dict[str, str]:
    """PEM text: the `trusted` certificates, and a key and chain for `server` and `client`."""
    signature, null = contender.tls_signature, library.ffi.NULL
    issuers = ["intermediate", "root"] if contender.intermediate else ["root"]
    above = [_issue(library, signature, *issuers[at:])[1] for at in range(len(issuers))]
    sent = 0 if contender.cached else len(above) - 1
    files = {"trusted": _pem(above[sent:])}
    ends = [("server", SERVER_NAME, contender.pad_kb), ("client", "a.test", 0)]
    for role, name, dummies in ends[: 1 + contender.mutual]:
        key, leaf = _issue(library, signature, name, *issuers, ca=False)
        chain = [leaf, *above[:sent]]
        room = (MAX_CHAIN_BYTES - sum(map(_wire_bytes, chain)) - 4) // DUMMY_BYTES
        if dummies > room:
            remedy = f"use --pad {room} or less" if room >= 0 else "the chain is too long"
            raise UsageError(
                f"OpenSSL accepts at most 100 KiB of certificates; with {contender.sig}, {remedy}"
            )
        library.c.PEM_write_bio_PrivateKey(written := _bio(library), key, null, null, 0, null, null)
        secret = library.drain(written, _MAX_PEM_BYTES).decode()
        files[role] = secret + _pem([*chain, *map(_dummy, range(dummies))])
    return files
