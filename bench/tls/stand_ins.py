"""Algorithms that an OpenSSL lacks, imitated beside a real handshake in a classical one.

That classical algorithm is the *carrier*. Each flight is preceded by filler, which brings it to
the size that it would have, and waits for liboqs to do the work that the algorithm would do. A
hybrid's carrier is its own classical half. Otherwise the carrier's bytes are deducted, while its
CPU comes on top.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

from ska import liboqs
from ska.errors import SkaError

Work = Callable[[], object]
# About the length of what a CertificateVerify message signs.
_MESSAGE = bytes(146)


class StandIn(NamedTuple):
    carrier: str
    key_bytes: int
    """What a public key adds to the carrier's."""
    output_bytes: int
    """What a ciphertext or a signature adds to the carrier's."""
    mechanisms: tuple[str, ...]
    """Its names in the releases of liboqs. With none of them at hand, only bytes are imitated."""


_CURVES = {"p256": "P-256", "p384": "P-384", "p521": "P-521"}
# The curve of the same security level, the public key, the ciphertext, and the names in liboqs.
_KEMS = {
    "MLKEM512": ("p256", 800, 768, ("ML-KEM-512",)),
    "MLKEM768": ("p384", 1184, 1088, ("ML-KEM-768",)),
    "MLKEM1024": ("p521", 1568, 1568, ("ML-KEM-1024",)),
    "ntru_hps2048509": ("p256", 699, 699, ("NTRU-HPS-2048-509",)),
    "ntru_hps2048677": ("p384", 930, 930, ("NTRU-HPS-2048-677",)),
    "ntru_hps4096821": ("p521", 1230, 1230, ("NTRU-HPS-4096-821",)),
    "lightsaber": ("p256", 672, 736, ()),
    "saber": ("p384", 992, 1088, ()),
    "firesaber": ("p521", 1312, 1472, ()),
}
_SIGNERS = {
    "mldsa44": ("p256", 1312, 2420, ("ML-DSA-44",)),
    "mldsa65": ("p384", 1952, 3309, ("ML-DSA-65",)),
    "mldsa87": ("p521", 2592, 4627, ("ML-DSA-87",)),
    "falcon512": ("p256", 897, 666, ("Falcon-padded-512",)),
    "falcon1024": ("p521", 1793, 1280, ("Falcon-padded-1024",)),
    # Rainbow-Ia-Classic, of NIST's second round.
    "rainbow1a": ("p256", 148_992, 64, ()),
}
_SLH_DSA = {"128s": 7856, "128f": 17088, "192s": 16224, "192f": 35664, "256s": 29792, "256f": 49856}

# Hybrids are named as oqs-provider names them.
STAND_IN_GROUPS = {
    name: stand_in
    for kem, (curve, key, ciphertext, mechanisms) in _KEMS.items()
    for name, stand_in in (
        (kem, StandIn("X25519", key - 32, ciphertext - 32, mechanisms)),
        (f"{curve}_{kem.lower()}", StandIn(_CURVES[curve], key, ciphertext, mechanisms)),
    )
}
STAND_IN_SIGNATURES = {
    name: stand_in
    for signer, (curve, key, signature, mechanisms) in _SIGNERS.items()
    for name, stand_in in (
        (signer, StandIn("ed25519", key - 32, signature - 64, mechanisms)),
        (f"{curve}_{signer}", StandIn(curve, key, signature, mechanisms)),
    )
} | {
    f"sphincs{n}": StandIn(
        "ed25519",
        int(n[:3]) // 4 - 32,
        signature - 64,
        (f"SLH_DSA_PURE_SHA2_{n.upper()}", f"SPHINCS+-SHA2-{n}-simple"),
    )
    for n, signature in _SLH_DSA.items()
}


def mechanism(stand_in: StandIn) -> str | None:
    """What the installed liboqs calls this algorithm, if it has it."""
    try:
        oqs = liboqs.load()
    except SkaError:
        return None
    enabled = *oqs.get_enabled_kem_mechanisms(), *oqs.get_enabled_sig_mechanisms()
    return next((name for name in stand_in.mechanisms if name in enabled), None)


@cache
def _kem(name: str) -> tuple[Work, Work, Work]:
    """Key generation, encapsulation and decapsulation."""
    fresh, kept = (liboqs.load().KeyEncapsulation(name) for _ in range(2))
    encapsulate = partial(kept.encap_secret, kept.generate_keypair())
    return fresh.generate_keypair, encapsulate, partial(kept.decap_secret, encapsulate()[0])


@cache
def _signer(name: str) -> tuple[Work, Work]:
    """Signing and verification."""
    signer: Any = liboqs.load().Signature(name)
    public, sign = signer.generate_keypair(), partial(signer.sign, _MESSAGE)
    return sign, partial(signer.verify, _MESSAGE, sign(), public)


@dataclass
class Flight:
    """What stand-ins add to one flight: the sender's work, the filler, and the receiver's work."""

    before: list[Work] = field(default_factory=list)
    filler: int = 0
    after: list[Work] = field(default_factory=list)


def add_key_exchange(stand_in: StandIn, hello: Flight, answer: Flight) -> None:
    hello.filler += stand_in.key_bytes
    answer.filler += stand_in.output_bytes
    if name := mechanism(stand_in):
        generate, encapsulate, decapsulate = _kem(name)
        hello.before.append(generate)
        answer.before.append(encapsulate)
        answer.after.append(decapsulate)


def add_chain(stand_in: StandIn, flight: Flight, *, sent: int, verified: int) -> None:
    """Certificates, and the CertificateVerify message that follows them."""
    flight.filler += sent * stand_in.key_bytes + (sent + 1) * stand_in.output_bytes
    if name := mechanism(stand_in):
        sign, verify = _signer(name)
        flight.before.append(sign)
        flight.after += [verify] * (verified + 1)
