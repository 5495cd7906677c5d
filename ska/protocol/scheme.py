"""Schemes, Argon2id costs, and the terms on which one device enrols."""

from functools import lru_cache
from typing import NamedTuple

from ska.errors import ConfigError, Malformed
from ska.protocol import labels
from ska.protocol.crypto import kem
from ska.protocol.crypto.signatures import ED25519, SIGNATURES
from ska.protocol.crypto.symmetric import DIGEST_BYTES, digest
from ska.protocol.encoding import join, number, read_number, read_texts, sized, split, texts
from ska.protocol.names import read_name

ID_BYTES = 16
MIN_SHARES = 2
MAX_SHARES = 16
MAX_DEVICE_KEMS = 8
MAX_PASSES = 64
MAX_LANES = 64
MAX_MEMORY_KIB = 2 * 1024 * 1024

_CLASSICAL = {kem.X25519, ED25519}


def has_post_quantum(algorithms: tuple[str, ...]) -> bool:
    return not _CLASSICAL.issuperset(algorithms)


class Scheme(NamedTuple):
    name: str
    shares: tuple[str, ...]
    kems: tuple[str, ...]
    signatures: tuple[str, ...]

    @property
    def wrap_kems(self) -> tuple[str, ...]:
        """The KEMs for which the server needs a wrap key, in order of first use."""
        return tuple(dict.fromkeys(self.shares))

    @property
    def strength(self) -> tuple[bool, ...]:
        """Whether each column has a post-quantum algorithm. Only equals link."""
        return tuple(map(has_post_quantum, (self.shares, self.kems, self.signatures)))

    @property
    def quantum_safe(self) -> bool:
        return all(self.strength)

    def check(self) -> Scheme:
        """Check the shape. Whether each KEM is installed is a question for `kem.find`."""
        if not MIN_SHARES <= len(self.shares) <= MAX_SHARES:
            problem = f"has {len(self.shares)} shares; give it {MIN_SHARES} to {MAX_SHARES}"
        elif not 0 < len(set(self.kems)) == len(self.kems) <= MAX_DEVICE_KEMS:
            problem = f"needs 1 to {MAX_DEVICE_KEMS} device KEMs; list each once"
        elif not 0 < len(SIGNATURES.keys() & self.signatures) == len(self.signatures):
            problem = f"needs one or more signatures, each once, from {', '.join(SIGNATURES)}"
        else:
            return self
        raise ConfigError(f"scheme {self.name} {problem}")

    def check_fit(self) -> None:
        """Check that a new device may have it. Wrap keys and prekeys are both long-lived."""
        for problem in filter(None, map(kem.why_unfit, self.shares + self.kems)):
            raise ConfigError(f"the scheme {self.name} takes no new device, as {problem} instead")

    def encode(self) -> bytes:
        return join(self.name.encode(), *map(texts, self[1:]))

    @classmethod
    @lru_cache(64)  # A server reads the same few schemes on every request.
    def decode(cls, data: bytes) -> Scheme:
        name, *columns = split(data, 4)
        try:
            return cls(read_name(name), *map(read_texts, columns)).check()
        except ConfigError:
            raise Malformed from None


_PQ, _EC = "ML-KEM-768", kem.X25519
_FRODO = "FrodoKEM-976-AES"
SCHEMES = {
    scheme.name: scheme
    for scheme in (
        Scheme("classic", (_EC,) * 4, (_EC,), (ED25519,)),
        Scheme("quantum", (_PQ,) * 4, (_PQ,), ("ML-DSA-65",)),
        Scheme("hybrid", (_PQ, _EC, _PQ, _EC), (_PQ, _EC), ("ML-DSA-65", ED25519)),
        Scheme(
            "diverse",
            ("ML-KEM-1024", _FRODO, "Classic-McEliece-460896f", _EC),
            ("ML-KEM-1024", _FRODO, _EC),
            ("ML-DSA-87", ED25519),
        ),
    )
}


class Cost(NamedTuple):
    """Argon2id's t, m and p."""

    passes: int
    memory_kib: int
    lanes: int

    @property
    def is_heavy(self) -> bool:
        """Whether a derivation takes enough time and memory to plan around."""
        return self.memory_kib > 4096

    def check(self) -> Cost:
        if not (
            1 <= self.passes <= MAX_PASSES
            and 1 <= self.lanes <= MAX_LANES
            and 8 * self.lanes <= self.memory_kib <= MAX_MEMORY_KIB
        ):
            raise ConfigError(
                f"the Argon2id cost is out of range; use 1 to {MAX_PASSES} passes, 1 to "
                f"{MAX_LANES} lanes, and a memory_kib from 8 per lane to {MAX_MEMORY_KIB}"
            )
        return self

    def encode(self) -> bytes:
        return join(*map(number, self))

    @classmethod
    def decode(cls, data: bytes) -> Cost:
        try:
            return cls(*map(read_number, split(data, 3))).check()
        except ConfigError:
            raise Malformed from None


class Terms(NamedTuple):
    """What device and server each know beforehand. No message can change scheme or cost."""

    deployment: bytes
    device_id: bytes
    name: str
    scheme: Scheme
    cost: Cost
    wrap_key_ids: tuple[bytes, ...]
    """One for each of `scheme.wrap_kems`."""

    def encode(self) -> bytes:
        return join(
            self.deployment,
            self.device_id,
            self.name.encode(),
            self.scheme.encode(),
            self.cost.encode(),
            join(*self.wrap_key_ids),
        )

    def digest(self) -> bytes:
        return digest(labels.TERMS, self.encode())

    @classmethod
    @lru_cache(64)  # Each step of a call reads them.
    def decode(cls, data: bytes) -> Terms:
        deployment, device_id, name, encoded_scheme, cost, key_ids = split(data, 6)
        scheme = Scheme.decode(encoded_scheme)
        return cls(
            sized(deployment, ID_BYTES),
            sized(device_id, ID_BYTES),
            read_name(name),
            scheme,
            Cost.decode(cost),
            tuple(sized(key_id, DIGEST_BYTES) for key_id in split(key_ids, len(scheme.wrap_kems))),
        )
