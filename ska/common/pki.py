"""A private CA. Its certificates only guard the door, so they never expire."""

import ipaddress
from collections.abc import Sequence
from datetime import UTC, datetime

from cryptography import x509
from cryptography.exceptions import InternalError, InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from ska.common.files import StrPath
from ska.errors import ConfigError
from ska.protocol.crypto.secret import Secret
from ska.protocol.route import SYSTEM_CAS

Key = ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey | ed25519.Ed25519PrivateKey

# A wrong clock must not lock a device out. RFC 5280 reserves this end date for "no expiry".
_NOT_BEFORE = datetime(1970, 1, 1, tzinfo=UTC)
_NOT_AFTER = datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC)
_DAMAGE = InternalError, InvalidSignature, UnsupportedAlgorithm, x509.InvalidVersion, TypeError
# Each invite and each home carries them.
_MAX_PROXY_CA_BYTES = 64 * 1024


class CertificateAuthority:
    def __init__(self, key: Key, certificate: x509.Certificate) -> None:
        self._key = key
        self._certificate = certificate

    @classmethod
    def create(cls, name: str, *, use_rsa: bool = False) -> CertificateAuthority:
        """Make a CA on P-256 or RSA-2048. What it issues has the same kind of key."""
        key = _new_key(use_rsa)
        return cls(key, _sign(_draft(name, key, _subject(name), key, is_ca=True), key))

    @classmethod
    def derive(cls, name: str, seed: Secret) -> CertificateAuthority:
        """Make a CA on Ed25519, whose certificate is the same bytes wherever it is made."""
        key = ed25519.Ed25519PrivateKey.from_private_bytes(seed.reveal())
        return cls(key, _sign(_draft(name, key, _subject(name), key, is_ca=True, serial=1), key))

    @classmethod
    def load(cls, key: Secret, certificate: bytes) -> CertificateAuthority:
        """Raise `ValueError` if either is damaged."""
        try:
            private = serialization.load_pem_private_key(key.reveal(), None)
            own = x509.load_pem_x509_certificate(certificate)
            # A certificate's fields are parsed only when used. Its signature covers them all.
            own.verify_directly_issued_by(own)
        except _DAMAGE as error:
            raise ValueError("not an SKA CA") from error
        if not isinstance(private, Key) or private.public_key() != own.public_key():
            raise ValueError("not a key of an SKA CA")
        return cls(private, own)

    @property
    def key(self) -> Secret:
        return _private_pem(self._key)

    @property
    def certificate(self) -> bytes:
        return self._certificate.public_bytes(serialization.Encoding.PEM)

    @property
    def name(self) -> str:
        return self._certificate.subject.rfc4514_string().removeprefix("CN=")

    def issue(self, name: str, hosts: Sequence[str] = ()) -> tuple[Secret, bytes]:
        """Return a key and a certificate in PEM: a server's if it has hosts, else a client's."""
        key = _new_key(isinstance(self._key, rsa.RSAPrivateKey))
        purpose = ExtendedKeyUsageOID.SERVER_AUTH if hosts else ExtendedKeyUsageOID.CLIENT_AUTH
        builder = _draft(name, key, self._certificate.subject, self._key, is_ca=False)
        builder = builder.add_extension(x509.ExtendedKeyUsage([purpose]), critical=False)
        if hosts:
            names = x509.SubjectAlternativeName(map(_host, hosts))
            builder = builder.add_extension(names, critical=False)
        certificate = _sign(builder, self._key)
        return _private_pem(key), certificate.public_bytes(serialization.Encoding.PEM)

    def endorse(self, successor: CertificateAuthority) -> bytes:
        """Return a certificate that leads from `successor` to this CA, in PEM.

        They must have the same name, as a CA here may have no other below it.
        """
        draft = _draft(self.name, successor._key, self._certificate.subject, self._key, is_ca=True)
        return _sign(draft, self._key).public_bytes(serialization.Encoding.PEM)

    def credential(self, name: str, hosts: Sequence[str] = ()) -> Secret:
        """`issue`, with key and certificate in one PEM file."""
        key, certificate = self.issue(name, hosts)
        return Secret(key.reveal() + certificate)


def read_proxy_ca(path: StrPath) -> bytes:
    """Return a route's `proxy_ca`. Only certificates are kept, as the file may hold a key too."""
    if str(path) == SYSTEM_CAS.decode():
        return SYSTEM_CAS
    try:
        with open(path, "rb") as file:
            data = file.read(16 * _MAX_PROXY_CA_BYTES)
        # Without its zero bytes, UTF-16 is ASCII.
        if b"-----BEGIN" in (text := data.replace(b"\0", b"")):
            found = x509.load_pem_x509_certificates(text)
        else:
            found = [x509.load_der_x509_certificate(data)]
    except OSError as error:
        raise ConfigError(
            f"cannot read the proxy's CA {path}: {error.strerror}; name its file, or system"
        ) from None
    except (ValueError, *_DAMAGE):
        raise ConfigError(
            f"{path} holds no certificate; give the proxy's CA in PEM or DER"
        ) from None
    pem = b"".join(each.public_bytes(serialization.Encoding.PEM) for each in found)
    if len(pem) > _MAX_PROXY_CA_BYTES:
        raise ConfigError(
            f"{path} holds over {_MAX_PROXY_CA_BYTES >> 10} KiB of certificates; "
            "give only the proxy's CA, or system"
        )
    return pem


def _sign(draft: x509.CertificateBuilder, key: Key) -> x509.Certificate:
    return draft.sign(key, None if isinstance(key, ed25519.Ed25519PrivateKey) else hashes.SHA256())


def _new_key(use_rsa: bool) -> Key:
    if use_rsa:
        return rsa.generate_private_key(65537, 2048)
    return ec.generate_private_key(ec.SECP256R1())


def _private_pem(key: Key) -> Secret:
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    return Secret(key.private_bytes(*form, serialization.NoEncryption()))


def _subject(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _host(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _draft(
    name: str, key: Key, issuer: x509.Name, issuer_key: Key, *, is_ca: bool, serial: int = 0
) -> x509.CertificateBuilder:
    usage = x509.KeyUsage(
        digital_signature=not is_ca,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=is_ca,
        crl_sign=is_ca,
        encipher_only=False,
        decipher_only=False,
    )
    own_id = x509.SubjectKeyIdentifier.from_public_key(key.public_key())
    issuer_id = x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer_key.public_key())
    return (
        x509.CertificateBuilder()
        .subject_name(_subject(name))
        .issuer_name(issuer)
        .public_key(key.public_key())
        .serial_number(serial or x509.random_serial_number())
        .not_valid_before(_NOT_BEFORE)
        .not_valid_after(_NOT_AFTER)
        .add_extension(x509.BasicConstraints(is_ca, 0 if is_ca else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(own_id, critical=False)
        .add_extension(issuer_id, critical=False)
    )
