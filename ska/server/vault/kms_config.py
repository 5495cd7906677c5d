"""The file that `--kms` takes: the kind of vault, where it is, and how to sign in to it.

Credentials are read again as they are used, so that replacing them needs no restart.
"""

import re
import ssl
from base64 import b64decode
from pathlib import Path
from typing import Annotated, Any, NoReturn

import msgspec
from msgspec import Meta

from ska.common import settings
from ska.common.addresses import Address, read_url
from ska.errors import ConfigError
from ska.protocol.crypto.secret import Secret

_TOKEN = re.compile(r"[!-~]{1,8192}")
_PIN = re.compile(r"[^\0-\x1f\ufffd]{1,256}")
_KEY = re.compile(r"[0-9A-Fa-f]{64}|[0-9A-Za-z+/]{43}=")
_PLAIN_ON_LOOPBACK = re.compile(r"http://(localhost|127(\.\d+){3}|\[::1\]):\d+/*", re.IGNORECASE)
_SEGMENTS = r"/?(\w[\w.-]*/)*\w[\w.-]*/?"
_Seconds = Annotated[float, Meta(gt=0, le=60, description="a number of seconds, up to 60")]
_VaultPath = Annotated[
    str, Meta(pattern=rf"(?a)^({_SEGMENTS})\Z", description='a path in Vault, such as "team/ska"')
]


class _Kind(settings.Section, frozen=True, forbid_unknown_fields=False):
    kind: Any = "cosmian"
    """0.1 knew no other."""


class _File(settings.Section, frozen=True, kw_only=True):
    format: int = 1
    kind: str = "cosmian"


class KeyFileConfig(_File, frozen=True, kw_only=True):
    key_file: Path

    def key(self) -> Secret:
        form = "32 random bytes in base64 or hex; make it with `openssl rand -base64 32`"
        text = _read_secret("the key file", self.key_file, _KEY, form)
        return Secret(b64decode(text) if text.endswith("=") else bytes.fromhex(text))

    def check(self) -> None:
        self.key()


class Pkcs11Config(_File, frozen=True, kw_only=True):
    module: Path
    token: Annotated[str, Meta(min_length=1, max_length=32, description="a token's label")]
    pin_file: Path
    timeout: _Seconds = 10

    def pin(self) -> Secret:
        form = "the user's PIN in UTF-8, and no more; correct it"
        return Secret(_read_secret("the PIN file", self.pin_file, _PIN, form).encode())

    def check(self) -> None:
        self.pin()


class HttpsConfig(_File, frozen=True, kw_only=True):
    url: str
    timeout: _Seconds = 5
    ca: Path | None = None
    certificate: Path | None = None
    key: Path | None = None
    token_file: Path | None = None

    @property
    def address(self) -> Address:
        return read_url(self.url)

    @property
    def origin(self) -> str:
        return f"https://{self.address}"

    def headers(self) -> dict[str, str]:
        token = self.token()
        return {"Authorization": f"Bearer {token.reveal().decode()}"} if token else {}

    def tls(self) -> ssl.SSLContext:
        try:
            context = ssl.create_default_context(cafile=self.ca)
        except OSError as error:
            raise _unusable(f"the KMS's CA {self.ca}", error) from None
        # As curl and release 0.1 do: a CA from plain `openssl req -x509` states no key usage.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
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
        form = "one API token in UTF-8, and no more; correct it"
        return Secret(_read_secret("the API token", self.token_file, _TOKEN, form).encode())

    def check(self) -> None:
        self.tls()
        self.token()

    def _refuse_password(self) -> NoReturn:
        """OpenSSL would otherwise ask at the terminal."""
        raise ConfigError(
            f"the key {self.key or self.certificate} is encrypted; decrypt it with `openssl pkey`"
        )


class TransitConfig(HttpsConfig, frozen=True, kw_only=True):
    mount: _VaultPath = "transit"
    namespace: _VaultPath = ""

    def __post_init__(self) -> None:
        _ = self.origin
        if not self.token_file:
            raise ConfigError("there is no way to sign in; set token_file")
        if self.key and not self.certificate:
            raise ConfigError("there is a key and no certificate; set both or neither")

    @property
    def origin(self) -> str:
        """A development server, and Vault's own proxy, listen on loopback without TLS."""
        url = self.url.strip()
        if _PLAIN_ON_LOOPBACK.fullmatch(url):
            return f"http://{read_url('https' + url[4:])}"
        if url.lower().startswith("http://"):
            raise ConfigError(
                "keys would cross the network in the clear; use https://HOST:PORT, "
                "or http://127.0.0.1:PORT"
            )
        return f"https://{self.address}"

    def headers(self) -> dict[str, str]:
        namespace = {"X-Vault-Namespace": self.namespace} if self.namespace else {}
        return super().headers() | {"X-Vault-Request": "true"} | namespace


class CosmianConfig(HttpsConfig, frozen=True, kw_only=True):
    owner_certificate: Path | None = None
    owner_key: Path | None = None
    """Read only when a key is made, so a node that just serves can do without."""

    def __post_init__(self) -> None:
        _ = self.origin
        if not self.certificate and (self.key or not self.token_file):
            raise ConfigError("there is no way to sign in; set certificate and key, or token_file")
        owner = self.owner_certificate or self.owner_key
        if owner and not (self.owner_certificate and self.certificate):
            raise ConfigError("an owner needs both owner_certificate and certificate; set them")

    def as_owner(self) -> CosmianConfig:
        return msgspec.structs.replace(self, certificate=self.owner_certificate, key=self.owner_key)

    def user(self) -> str:
        """Cosmian knows the holder of a certificate by its common name."""
        from cryptography import x509

        try:
            pem = self.certificate.read_bytes() if self.certificate else b""
            subject = x509.load_pem_x509_certificate(pem).subject
            return str(subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)[0].value)
        except OSError, ValueError, IndexError, x509.InvalidVersion:
            raise ConfigError(
                f"cannot read a common name from {self.certificate}; issue one that has it"
            ) from None


KmsConfig = CosmianConfig | KeyFileConfig | TransitConfig | Pkcs11Config
KINDS: dict[str, type[KmsConfig]] = {
    "key-file": KeyFileConfig,
    "transit": TransitConfig,
    "pkcs11": Pkcs11Config,
    "cosmian": CosmianConfig,
}


def kind(path: Path | None) -> str:
    if not path:
        return "embedded"
    named = settings.load(path, _Kind).kind
    if not isinstance(named, str) or named not in KINDS:
        raise ConfigError(
            f"in {path}, kind must be one of {', '.join(KINDS)}; "
            "correct it, and for Vault or OpenBao write transit"
        )
    return named


def load(path: Path) -> KmsConfig:
    loaded: KmsConfig = settings.load(path, KINDS[kind(path)])
    try:
        loaded.check()
    except ConfigError as error:
        raise ConfigError(f"in {path}, {error}") from None
    return loaded


def _read_secret(what: str, path: Path, pattern: re.Pattern[str], form: str) -> str:
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            text = file.read(settings.MAX_BYTES).strip()
    except OSError as error:
        raise _unusable(f"{what} {path}", error) from None
    if not pattern.fullmatch(text):
        raise ConfigError(f"{path} must hold {form}")
    return text


def _unusable(what: str, error: OSError) -> ConfigError:
    if isinstance(error, ssl.SSLError):
        return ConfigError(f"cannot load {what}; give files in PEM that belong together")
    return ConfigError(f"cannot read {what}: {error.strerror}; check the path and its permissions")
