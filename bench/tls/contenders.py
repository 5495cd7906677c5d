"""What can be compared: key exchange groups, signatures, and their combinations."""

from dataclasses import dataclass

# Each group's name in the IANA TLS registry, except that P-256 is "secp256r1" there.
GROUPS = (
    "X25519",
    "P-256",
    "P-384",
    "P-521",
    "MLKEM512",
    "MLKEM768",
    "MLKEM1024",
    "X25519MLKEM768",
    "SecP256r1MLKEM768",
    "SecP384r1MLKEM1024",
)
GROUP_ALIASES = {
    "secp256r1": "P-256",
    "prime256v1": "P-256",
    "secp384r1": "P-384",
    "secp521r1": "P-521",
}

# The TLS signature scheme that each of our names stands for.
SCHEMES = {
    "rsa2048": "rsa_pss_rsae_sha256",
    "p256": "ecdsa_secp256r1_sha256",
    "ed25519": "ed25519",
    "mldsa44": "mldsa44",
    "mldsa65": "mldsa65",
    "mldsa87": "mldsa87",
}


@dataclass(frozen=True)
class Sizes:
    public_key: int
    signature: int


# OpenSSL's TLS has neither family, so an Ed25519 chain is padded to their sizes.
STAND_IN = "ed25519"
STAND_IN_SIZES = Sizes(32, 64)
SIZE_ONLY = {
    "falcon512": Sizes(897, 666),
    "falcon1024": Sizes(1793, 1280),
    "sphincs128s": Sizes(32, 7856),
    "sphincs128f": Sizes(32, 17088),
    "sphincs192s": Sizes(48, 16224),
    "sphincs256s": Sizes(64, 29792),
}

PSK = "ska-psk"
SIGNATURES = (*SCHEMES, *SIZE_ONLY, PSK)


def _folded(name: str) -> str:
    return name.strip().lower().replace("-", "").replace("_", "").replace("+", "")


def _choose(kind: str, name: str, usable: tuple[str, ...], aliases: dict[str, str]) -> str:
    spellings = {_folded(known): known for known in usable}
    spellings |= {_folded(alias): known for alias, known in aliases.items()}
    if _folded(name) not in spellings:
        raise ValueError(f"unknown or unsupported {kind} {name!r}; use {', '.join(usable)}")
    return spellings[_folded(name)]


def group_named(name: str) -> str:
    """The group that `name` spells, whatever its case and hyphens."""
    return _choose("group", name, GROUPS, GROUP_ALIASES)


def signature_named(name: str) -> str:
    """The signature that `name` spells, whatever its case and hyphens."""
    return _choose("signature", name, SIGNATURES, {"psk": PSK, "ska": PSK})


@dataclass(frozen=True)
class Contender:
    """One way to set up a connection: all that the two ends must agree on."""

    group: str
    sig: str
    mutual: bool = False
    pad_kb: int = 0
    intermediate: bool = True

    @property
    def uses_psk(self) -> bool:
        return self.sig == PSK

    @property
    def size_only(self) -> bool:
        return self.sig in SIZE_ONLY

    @property
    def signer(self) -> str:
        """The algorithm that really signs."""
        return STAND_IN if self.size_only else self.sig

    @property
    def label(self) -> str:
        return f"{self.group} / {self.sig}" + (" (size-only)" if self.size_only else "")
