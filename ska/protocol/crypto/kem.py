"""Key encapsulation: ML-KEM and X25519 built in, the rest through liboqs."""

from collections.abc import Callable
from functools import cache
from typing import Protocol

from cryptography.hazmat.primitives.asymmetric import mlkem, x25519

from ska.errors import Malformed
from ska.protocol.crypto.secret import Random, Secret
from ska.protocol.encoding import sized

X25519 = "X25519"
_UNFIT = {
    "eFrodoKEM-": "is made for keys that are used only a few times; use FrodoKEM",
    "BIKE-": "is not proven safe against chosen ciphertexts; use ML-KEM or Classic McEliece",
}

Decapsulate = Callable[[bytes], Secret]


class Kem(Protocol):
    """A key or ciphertext that cannot be used raises `Malformed`."""

    name: str
    public_bytes: int
    ciphertext_bytes: int

    def generate(self, random: Random) -> tuple[Secret, bytes]:
        """Return a private key and its public key."""

    def encapsulate(self, public: bytes) -> tuple[Secret, bytes]:
        """Return a fresh secret and its ciphertext."""

    def load(self, private: Secret) -> Decapsulate:
        """Prepare a private key once, for use from any thread."""


class _MlKem:
    def __init__(
        self,
        name: str,
        private: type[mlkem.MLKEM768PrivateKey | mlkem.MLKEM1024PrivateKey],
        public: type[mlkem.MLKEM768PublicKey | mlkem.MLKEM1024PublicKey],
        sizes: tuple[int, int],
    ) -> None:
        self.name, self._private, self._public = name, private, public
        self.public_bytes, self.ciphertext_bytes = sizes

    def generate(self, random: Random) -> tuple[Secret, bytes]:
        seed = random(64)
        return Secret(seed), self._private.from_seed_bytes(seed).public_key().public_bytes_raw()

    def encapsulate(self, public: bytes) -> tuple[Secret, bytes]:
        try:
            secret, ciphertext = self._public.from_public_bytes(public).encapsulate()
        except ValueError:
            raise Malformed from None
        return Secret(secret), ciphertext

    def load(self, private: Secret) -> Decapsulate:
        return _strict(self._private.from_seed_bytes(sized(private.reveal(), 64)).decapsulate)


class _X25519:
    """Plain Diffie-Hellman. Every caller hashes both public values in with the secret."""

    name = X25519
    public_bytes = ciphertext_bytes = 32

    def generate(self, random: Random) -> tuple[Secret, bytes]:
        private = random(32)
        key = x25519.X25519PrivateKey.from_private_bytes(private)
        return Secret(private), key.public_key().public_bytes_raw()

    def encapsulate(self, public: bytes) -> tuple[Secret, bytes]:
        key = x25519.X25519PrivateKey.generate()
        return self._exchange(key)(public), key.public_key().public_bytes_raw()

    def load(self, private: Secret) -> Decapsulate:
        key = x25519.X25519PrivateKey.from_private_bytes(sized(private.reveal(), 32))
        return self._exchange(key)

    @staticmethod
    def _exchange(key: x25519.X25519PrivateKey) -> Decapsulate:
        return _strict(lambda other: key.exchange(x25519.X25519PublicKey.from_public_bytes(other)))


def _strict(decapsulate: Callable[[bytes], bytes]) -> Decapsulate:
    def checked(ciphertext: bytes) -> Secret:
        try:
            return Secret(decapsulate(ciphertext))
        except ValueError:
            raise Malformed from None

    return checked


_BUILT_IN: tuple[Kem, ...] = (
    _MlKem("ML-KEM-768", mlkem.MLKEM768PrivateKey, mlkem.MLKEM768PublicKey, (1184, 1088)),
    _MlKem("ML-KEM-1024", mlkem.MLKEM1024PrivateKey, mlkem.MLKEM1024PublicKey, (1568, 1568)),
    _X25519(),
)
BUILT_IN = {kem.name: kem for kem in _BUILT_IN}


def why_unfit(name: str) -> str | None:
    """Say why a KEM is unsafe with a long-lived key. Only devices that have it may keep it."""
    return next(
        (f"{name} {why}" for family, why in _UNFIT.items() if name.startswith(family)), None
    )


def check_size(name: str, data: bytes, expected: int) -> bytes:
    """`sized`, for another party's key or ciphertext, with the likely cause of a misfit."""
    if name in BUILT_IN or len(data) == expected:
        return sized(data, expected)
    from ska.protocol.crypto import oqs

    raise oqs.disagreement(name, len(data), expected)


@cache
def find(name: str) -> Kem:
    """Return a KEM by name, or raise `ConfigError` with the way to get it."""
    if name in BUILT_IN:
        return BUILT_IN[name]
    from ska.protocol.crypto import oqs

    return oqs.find(name)
