"""The file that `ska init --kms` takes: where the KMS is, and how to sign in to it."""

import os
import re
import ssl
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from ska.errors import ConfigError
from ska.protocol.secret import Secret
from ska.server import config
from ska.server.config import Address

FORMAT = 1
DEFAULT_TIMEOUT = 5
MAX_TIMEOUT = 60

_PATHS = ("ca", "certificate", "key", "token_file", "owner_certificate", "owner_key")
_SETTINGS = ("format", "url", *_PATHS, "timeout")
_OWNER = {"owner_certificate", "owner_key"}
_TOKEN = re.compile(rb"[!-~]{1,8192}")


class KmsConfig(NamedTuple):
    """Credentials are read for each new connection, so that replacing them needs no restart."""

    address: Address
    timeout: float
    ca: Path | None
    certificate: Path | None
    key: Path | None
    token_file: Path | None
    owner_certificate: Path | None
    owner_key: Path | None
    """Read only when a key is made, so a node that just serves can do without."""

    def as_owner(self) -> "KmsConfig":
        return self._replace(certificate=self.owner_certificate, key=self.owner_key)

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
    data = config.read_toml(path)
    try:
        settings = _parse(data, path.absolute().parent)
        settings.tls()
        settings.token()
    except ConfigError as error:
        raise ConfigError(f"in {path}, {error}") from None
    return settings


def _parse(data: dict[str, Any], folder: Path) -> KmsConfig:
    if data.get("format", FORMAT) != FORMAT:
        raise ConfigError(f"format is not the number {FORMAT}; correct it, or update SKA")
    if unknown := [key for key in data if key not in _SETTINGS]:
        raise ConfigError(
            f"{unknown[0][:80]!r} is not a setting; the settings are {', '.join(_SETTINGS)}, "
            "as in kms-config/client.toml"
        )
    if "url" not in data:
        raise ConfigError('the KMS is not named; add url = "https://HOST:PORT"')
    for key in data.keys() & {"url", *_PATHS}:
        if not (isinstance(data[key], str) and data[key].strip() and data[key].isprintable()):
            raise ConfigError(f"{key} must be text in quotes, on one line; correct it")
    timeout = data.get("timeout", DEFAULT_TIMEOUT)
    if type(timeout) not in (int, float) or not 0 < timeout <= MAX_TIMEOUT:
        raise ConfigError(f"timeout must be a number of seconds, up to {MAX_TIMEOUT}; correct it")
    if "certificate" not in data and ("key" in data or "token_file" not in data):
        raise ConfigError("there is no way to sign in; set certificate and key, or token_file")
    if data.keys() & _OWNER and not data.keys() >= {"owner_certificate", "certificate"}:
        raise ConfigError("an owner needs both owner_certificate and certificate; set them")
    paths = {key: folder / os.path.expanduser(data[key]) if key in data else None for key in _PATHS}
    return KmsConfig(config.read_url(data["url"]), timeout, **paths)


def _unusable(what: str, error: OSError) -> ConfigError:
    if isinstance(error, ssl.SSLError):
        return ConfigError(f"cannot load {what}; give files in PEM that belong together")
    return ConfigError(f"cannot read {what}: {error.strerror}; check the path and its permissions")
