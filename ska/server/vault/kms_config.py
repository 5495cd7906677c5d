"""The file that `ska init --kms` takes: where the KMS is, and how to sign in to it."""

import re
import ssl
from pathlib import Path
from typing import Annotated, NoReturn

import msgspec

from ska.common import settings
from ska.common.addresses import Address, read_url
from ska.errors import ConfigError
from ska.protocol.crypto.secret import Secret

_TOKEN = re.compile(rb"[!-~]{1,8192}")


class KmsConfig(settings.Section, frozen=True, kw_only=True):
    """Credentials are read again after any failure, so that replacing them needs no restart."""

    format: int = 1
    url: str
    timeout: Annotated[
        float, msgspec.Meta(gt=0, le=60, description="a number of seconds, up to 60")
    ] = 5
    ca: Path | None = None
    certificate: Path | None = None
    key: Path | None = None
    token_file: Path | None = None
    owner_certificate: Path | None = None
    owner_key: Path | None = None
    """Read only when a key is made, so a node that just serves can do without."""

    def __post_init__(self) -> None:
        read_url(self.url)
        if not self.certificate and (self.key or not self.token_file):
            raise ConfigError("there is no way to sign in; set certificate and key, or token_file")
        owner = self.owner_certificate or self.owner_key
        if owner and not (self.owner_certificate and self.certificate):
            raise ConfigError("an owner needs both owner_certificate and certificate; set them")

    @property
    def address(self) -> Address:
        return read_url(self.url)

    def as_owner(self) -> "KmsConfig":
        return msgspec.structs.replace(self, certificate=self.owner_certificate, key=self.owner_key)

    def user(self) -> str:
        """Cosmian knows the holder of a certificate by its common name."""
        from cryptography import x509

        try:
            pem = self.certificate.read_bytes() if self.certificate else b""
            subject = x509.load_pem_x509_certificate(pem).subject
            return str(subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)[0].value)
        except (OSError, ValueError, IndexError, x509.InvalidVersion):
            raise ConfigError(
                f"cannot read a common name from {self.certificate}; issue one that has it"
            ) from None

    def tls(self) -> ssl.SSLContext:
        try:
            context = ssl.create_default_context(cafile=self.ca)
        except OSError as error:
            raise _unusable(f"the KMS's CA {self.ca}", error) from None
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        if self.certificate:
            try:
                context.load_cert_chain(self.certificate, self.key, self._refuse_password)
            except OSError as error:
                what = f"the certificate {self.certificate} with the key {self.key or 'in it'}"
                raise _unusable(what, error) from None
        return context

    def token(self) -> Secret | None:
        if not self.token_file:
            return None
        try:
            token = self.token_file.read_text("utf-8-sig", "replace").strip().encode()
        except OSError as error:
            raise _unusable(f"the API token {self.token_file}", error) from None
        if not _TOKEN.fullmatch(token):
            raise ConfigError(f"{self.token_file} must hold one API token in UTF-8, and no more")
        return Secret(token)

    def _refuse_password(self) -> NoReturn:
        """OpenSSL would otherwise ask at the terminal."""
        raise ConfigError(
            f"the key {self.key or self.certificate} is encrypted; decrypt it with `openssl pkey`"
        )


def load(path: Path) -> KmsConfig:
    loaded = settings.load(path, KmsConfig)
    try:
        loaded.tls()
        loaded.token()
    except ConfigError as error:
        raise ConfigError(f"in {path}, {error}") from None
    return loaded


def _unusable(what: str, error: OSError) -> ConfigError:
    if isinstance(error, ssl.SSLError):
        return ConfigError(f"cannot load {what}; give files in PEM that belong together")
    return ConfigError(f"cannot read {what}: {error.strerror}; check the path and its permissions")
