"""One preset for each published study of post-quantum TLS, in a full and a quick form."""

from collections.abc import Callable
from dataclasses import dataclass

from bench.net import Conditions
from bench.tls.contenders import Contender
from bench.tls.plan import Sweep

KIB, MB = 1024, 1_000_000


@dataclass(frozen=True)
class Study:
    citation: str
    published: str
    """What the study reports, to read our figures against."""
    differences: str
    sweeps: Callable[[bool], list[Sweep]]
    """Takes whether to be quick."""


def _tzinos(quick: bool) -> list[Sweep]:
    rtts = [5.368, 30.916] if quick else [5.368, 30.916, 78.448, 195.46]
    losses = [0.0, 5.0] if quick else [0.0, 1.0, 3.0, 5.0, 10.0, 15.0]
    networks = [Conditions(rtt, loss) for rtt in rtts for loss in losses]
    groups = ["P-256", "MLKEM768", "X25519MLKEM768"]
    signatures = ["p256", "mldsa65", "falcon512"]
    if not quick:
        groups += ["MLKEM512", "MLKEM1024", "SecP256r1MLKEM768", "SecP384r1MLKEM1024"]
        signatures += ["rsa2048", "mldsa44", "mldsa87", "falcon1024"]
    runs = 8 if quick else 50
    return [
        Sweep("key exchange", [Contender(group, "p256") for group in groups], networks, runs),
        Sweep("signature", [Contender("P-256", sig) for sig in signatures], networks, runs),
    ]


def _tadepalli(quick: bool) -> list[Sweep]:
    contenders = [Contender("X25519", "ed25519")]
    contenders += [Contender("MLKEM512", sig) for sig in ("mldsa44", "falcon512", "sphincs128s")]
    networks = [Conditions(), Conditions(100.0, 1.5), Conditions(200.0, 2.5)]
    if quick:
        runs, file, sizes = 2, 100_000, [100_000, 2 * MB]
        rtts, losses = [0.0, 50.0, 100.0], [0.0, 2.5, 5.0]
    else:
        runs, file, sizes = 20, 2 * MB, [MB // 10, MB // 2, MB, 2 * MB, 5 * MB, 10 * MB]
        rtts, losses = [0.0, 50.0, 100.0, 200.0, 400.0], [0.0, 1.0, 2.0, 3.0, 4.0, 5.0]
    return [
        Sweep("networks", contenders, networks, 3 if quick else 30, [file]),
        Sweep("size", contenders, [Conditions(20.0)], runs, sizes),
        Sweep("latency", contenders, [Conditions(rtt) for rtt in rtts], runs, [file]),
        Sweep("loss", contenders, [Conditions(20.0, loss) for loss in losses], runs, [file]),
    ]


def _kampanakis(quick: bool) -> list[Sweep]:
    contenders = [Contender("P-256", "rsa2048")]
    contenders += [Contender("SecP256r1MLKEM768", sig) for sig in ("mldsa44", "mldsa65")]
    stable = [Conditions(35.0, 0.0, 1000.0), Conditions(35.0, 0.0, 1.0)]
    sizes = [kib * KIB for kib in ((0, 50, 200) if quick else (0, 50, 100, 150, 200))]
    sweeps = [Sweep("stable", contenders, stable, 3 if quick else 20, sizes, [20])]
    if not quick:
        unstable = [Conditions(35.0, loss, rate) for rate in (1000.0, 1.0) for loss in (1.0, 3.0)]
        unstable += [Conditions(35.0, 0.0, rate, 10.0) for rate in (1000.0, 1.0)]
        sweeps.append(Sweep("loss and jitter", contenders, unstable, 30, sizes, [20]))
    return sweeps


def _westerbaan(quick: bool) -> list[Sweep]:
    pads = [0, 5, 9, 12, 15, 25, 35, 40, 45, 59] if quick else range(60)
    contenders = [Contender("X25519", "p256", pad_kb=pad) for pad in pads]
    networks = [Conditions(31.0, 0.0, 50.0)]
    return [Sweep("padding", contenders, networks, 5 if quick else 20, windows=[10, 30])]


STUDIES = {
    "tzinos": Study(
        "Tzinos, MSc thesis, Open University of Cyprus, 2020",
        "the median and 95th percentile of the handshake, by round trip and loss. For the raw "
        "speed of each primitive, run `bench primitives`",
        "OpenSSL's TLS has no hybrid signatures and no hybrid group at level 1",
        _tzinos,
    ),
    "tadepalli": Study(
        'Tadepalli, "The Impact of Quantum-Safe Cryptography (QSC) on Website Response"',
        "means that favour post-quantum TLS under loss, without confidence intervals",
        "ML-KEM and ML-DSA replace Kyber and Dilithium, and the sweeps of size and loss use a "
        "round trip of 20 ms",
        _tadepalli,
    ),
    "kampanakis": Study(
        "Kampanakis and Childs-Klein, IACR ePrint 2024/176",
        "a time to last byte under 5% longer on fast, stable links; on slow ones, 32% for the "
        "handshake and under 15% from 50 KiB",
        "The links, the chains and the initial window of 20 are our choice",
        _kampanakis,
    ),
    "westerbaan": Study(
        'Westerbaan, "Sizing Up Post-Quantum Signatures"',
        "a slope, then one more round trip at the window's edge, and 9 kB as the budget",
        "One emulated link stands for its many real clients",
        _westerbaan,
    ),
}
