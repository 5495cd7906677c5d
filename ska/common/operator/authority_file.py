"""The file that holds one key of a deployment's authority. The key server never reads it."""

import os
import sys
import unicodedata
from base64 import b64decode, b64encode
from pathlib import Path
from typing import NamedTuple

from ska.common import files
from ska.common.documents import Format, Json
from ska.errors import AuthenticationFailed, ConfigError, InputError, Malformed
from ska.protocol import labels, trust
from ska.protocol.crypto.secret import KEY_BYTES, Secret
from ska.protocol.crypto.symmetric import seal, unseal
from ska.protocol.encoding import join, split
from ska.protocol.structures import pack
from ska.protocol.trust import Charter, Key

VARIABLE = "SKA_AUTHORITY"
PASSPHRASE_VARIABLE = "SKA_PASSPHRASE"  # noqa: S105

_FORMAT = Format({})
_MAX_BYTES = 64 * 1024 * 1024
_SALT_BYTES = 16
# RFC 9106's second recommendation.
_COST = {"time_cost": 3, "memory_cost": 64 * 1024, "parallelism": 4}


class AuthorityFile(NamedTuple):
    path: Path
    charters: tuple[bytes, ...]
    """Signed, from the first. A store that has lost some gets them again from here."""
    seed: Secret
    """Sealed, if there is a salt."""
    salt: bytes = b""
    taken_over: frozenset[bytes] = frozenset()
    """The ids of the warrants that retired keys had signed, for a store that is put back."""

    @property
    def charter(self) -> Charter:
        return trust.unverified_charter(self.charters[-1])

    def unlock(self, passphrase: str | None) -> Key:
        if not self.salt:
            return Key(self.seed)
        key = _stretch(passphrase or ask_passphrase(f"Passphrase of {self.path}: "), self.salt)
        try:
            return Key(Secret(unseal(key, labels.AUTHORITY_FILE, self.seed.reveal(), b"")))
        except AuthenticationFailed:
            raise InputError(f"that is not the passphrase of {self.path}; try again") from None

    def holding(self, key: Key, passphrase: str | None) -> AuthorityFile:
        if not passphrase:
            return self._replace(seed=key.seed, salt=b"")
        salt = os.urandom(_SALT_BYTES)
        sealed = seal(
            _stretch(passphrase, salt), labels.AUTHORITY_FILE, key.seed.reveal(), b"", os.urandom
        )
        return self._replace(seed=Secret(sealed), salt=salt)

    def create(self) -> None:
        files.make_directory(self.path.parent)
        files.create(self.path, self._encode())

    def save(self) -> None:
        path = self.path.resolve()
        with files.Locked(path.parent) as folder:
            folder.replace({path.name: self._encode()})

    def _encode(self) -> bytes:
        data = {"key": _text(self.seed.reveal()), "salt": _text(self.salt)}
        data["taken_over"] = _text(join(*sorted(self.taken_over)))
        return _FORMAT.encode("", data | {"charters": list(map(_text, self.charters))}) + b"\n"


def found(path: Path, deployment: bytes) -> AuthorityFile:
    key = new_key()
    charter = key.sign(labels.CHARTER, pack(Charter.found(deployment, key.public)))
    return AuthorityFile(path, (charter,), key.seed)


def new_key() -> Key:
    return Key(Secret(os.urandom(KEY_BYTES)))


def is_named_by_variable() -> bool:
    return bool(os.environ.get(VARIABLE))


def locate(given: files.StrPath | None, deployment: bytes) -> Path:
    if chosen := given or os.environ.get(VARIABLE):
        return Path(chosen).expanduser().absolute()
    import platformdirs

    return platformdirs.user_data_path("ska") / "authorities" / f"{deployment.hex()}.key"


def load(path: Path, deployment: bytes | None = None) -> AuthorityFile:
    def read(data: Json) -> AuthorityFile:
        charters = tuple(map(b64decode, data["charters"]))
        seed, salt, ids = (b64decode(data[name]) for name in ("key", "salt", "taken_over"))
        loaded = AuthorityFile(path, charters, Secret(seed), salt, frozenset(split(ids)))
        if not loaded.charter.keys or len(salt) not in (0, _SALT_BYTES):
            raise Malformed
        return loaded

    try:
        with path.open("rb") as file:
            text = file.read(_MAX_BYTES).decode("utf-8-sig", "replace").strip()
    except OSError as error:
        raise ConfigError(
            f"this needs the authority's key, and {path} cannot be read: {error.strerror}; "
            f"name its file with --authority or ${VARIABLE}, or run this where it is, with --as"
        ) from None
    remedy = "check that it is the authority's file, or use its backup"
    loaded = _FORMAT.decode(str(path), text.encode(), read, remedy, name="")
    if deployment and loaded.charter.deployment != deployment:
        raise ConfigError(f"{path} is the authority of another key server; check --authority")
    return loaded


def ask_passphrase(prompt: str, variable: str = PASSPHRASE_VARIABLE) -> str:
    if given := os.environ.get(variable):
        return given
    if not (sys.stdin and sys.stdin.isatty()):
        raise InputError(f"this needs a passphrase; run it at a terminal, or set ${variable}")
    import getpass

    return getpass.getpass(prompt)


def _stretch(passphrase: str, salt: bytes) -> Secret:
    from argon2.low_level import Type, hash_secret_raw

    # Keyboards differ in how they compose one letter.
    typed = unicodedata.normalize("NFKC", passphrase).encode(errors="surrogateescape")
    return Secret(hash_secret_raw(typed, salt, **_COST, hash_len=KEY_BYTES, type=Type.ID))


def _text(data: bytes) -> str:
    return b64encode(data).decode()
