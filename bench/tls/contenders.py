"""What can be compared: key exchange groups, ways to authenticate, and their combinations."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from bench.tls.stand_ins import STAND_IN_GROUPS, STAND_IN_SIGNATURES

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
_GROUP_SPELLINGS = {
    "secp256r1": "P-256",
    "prime256v1": "P-256",
    "secp384r1": "P-384",
    "secp521r1": "P-521",
}


class Signature(NamedTuple):
    scheme: str
    """Its name in TLS."""
    algorithm: str
    """OpenSSL's name for it in a certificate."""


SIGNATURES = {
    "rsa2048": Signature("rsa_pss_rsae_sha256", "sha256WithRSAEncryption"),
    "p256": Signature("ecdsa_secp256r1_sha256", "ecdsa-with-SHA256"),
    "p384": Signature("ecdsa_secp384r1_sha384", "ecdsa-with-SHA384"),
    "p521": Signature("ecdsa_secp521r1_sha512", "ecdsa-with-SHA512"),
    "ed25519": Signature("ed25519", "ED25519"),
    **{f"mldsa{n}": Signature(f"mldsa{n}", f"ML-DSA-{n}") for n in (44, 65, 87)},
    # SPHINCS+ as FIPS 205 standardises it.
    **{
        f"sphincs{n}": Signature(f"slhdsa_sha2_{n}", f"SLH-DSA-SHA2-{n}")
        for n in ("128s", "128f", "192s", "192f", "256s", "256f")
    },
}

SKA_PSK, STATIC_PSK = "ska-psk", "static-psk"
CACHED, RESUMED = "-cached", "-resumed"

KNOWN_GROUPS = tuple(dict.fromkeys([*GROUPS, *STAND_IN_GROUPS]))
KNOWN_SIGNATURES = tuple(dict.fromkeys([*SIGNATURES, *STAND_IN_SIGNATURES, SKA_PSK, STATIC_PSK]))
_SIGNATURE_SPELLINGS = {"psk": SKA_PSK, "ska": SKA_PSK} | {
    spelling: name
    for name, (_, algorithm) in SIGNATURES.items()
    if name.startswith("sphincs")
    for spelling in (algorithm, algorithm.replace("SHA2", ""))
}


def folded(name: str) -> str:
    return re.sub(r"[-_+]", "", name.strip().lower())


def _spelt(name: str, known: Iterable[str], spellings: dict[str, str]) -> str:
    """A name that we do not know may be a provider's, so it stays as it was typed."""
    for spelling, meant in ({each: each for each in known} | spellings).items():
        if folded(spelling) == folded(name):
            return meant
    # OpenSSL reads other characters as the syntax of a list.
    if not re.fullmatch(r"[A-Za-z0-9][\w-]{0,63}", name, re.ASCII):
        raise ValueError(f"{name!r} is not the name of an algorithm; use {', '.join(known)}")
    return name


def group_named(name: str) -> str:
    """The group that `name` spells, whatever its case and hyphens."""
    return _spelt(name, KNOWN_GROUPS, _GROUP_SPELLINGS)


def signature_named(name: str) -> str:
    """The way to authenticate that `name` spells, whatever its case and hyphens."""
    parts = re.fullmatch(r"(.*?)(?:[-_+]?(cached|resumed))?", name, re.IGNORECASE | re.DOTALL)
    stem, ending = parts.groups() if parts else (name, None)
    signature = _spelt(stem, KNOWN_SIGNATURES, _SIGNATURE_SPELLINGS)
    if ending and signature in (SKA_PSK, STATIC_PSK):
        raise ValueError(f"{signature} has no certificates to leave out; use it as it is")
    return f"{signature}-{ending.lower()}" if ending else signature


def signature_of(name: str) -> Signature:
    """A provider gives its scheme, key and certificate algorithm one name."""
    return SIGNATURES.get(name, Signature(name, name))


@dataclass(frozen=True)
class Contender:
    """One way to set up a connection: all that the two ends must agree on."""

    group: str
    sig: str
    mutual: bool = False
    pad_kb: int = 0
    intermediate: bool = True
    group_stands_in: bool = False
    sig_stands_in: bool = False

    @property
    def label(self) -> str:
        return f"{self.group} / {self.sig}"

    @property
    def external_psk(self) -> bool:
        return self.sig in (SKA_PSK, STATIC_PSK)

    @property
    def resumed(self) -> bool:
        return self.sig.endswith(RESUMED)

    @property
    def cached(self) -> bool:
        return self.sig.endswith(CACHED)

    @property
    def signature(self) -> str:
        """The algorithm asked for."""
        return self.sig.removesuffix(RESUMED).removesuffix(CACHED)

    @property
    def tls_signature(self) -> str:
        """The algorithm that OpenSSL signs with."""
        return STAND_IN_SIGNATURES[self.signature].carrier if self.sig_stands_in else self.signature

    @property
    def tls_group(self) -> str:
        """The group that OpenSSL negotiates."""
        return STAND_IN_GROUPS[self.group].carrier if self.group_stands_in else self.group

    def shows_chain(self, *, server: bool) -> bool:
        """Whether that end sends certificates in a measured handshake."""
        return not (self.external_psk or self.resumed) and (server or self.mutual)
