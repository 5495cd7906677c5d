"""Run real key agreements on a throwaway server, and score every kind of their material.

The material comes from an observer in this process, on devices that this module enrols in
a temporary folder. Nothing here can be pointed at an existing server or home.
"""

import hashlib
import hmac
import statistics
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

from entropy import ent, report, sp800_90b, structure, verdict
from entropy.sample import InputError, Sample
from entropy.view import UNMODELLED
from ska.device.api import Device
from ska.errors import ProtocolError
from ska.protocol import scheme
from ska.protocol.crypto import kem, signatures
from ska.protocol.observer import Observer
from ska.server.throwaway import throwaway

Json = dict[str, Any]
Material = dict[tuple[str, str], list[bytes]]  # By kind and algorithm.

SCHEMES = ("hybrid", "quantum", "classic")
RUNS = 30
POOL_KEYS = sp800_90b.RECOMMENDED_BYTES // 32
KINDS = (
    "private key",
    "public key",
    "share",
    "wrapped share",
    "combined secret",
    "derived key",
    "root key",
    "session key",
)

# The private keys of these are seeds, straight from the system's generator.
_KNOWN = {"", *kem.BUILT_IN, *signatures.SIGNATURES}
_STRUCTURES = {
    ("public key", "X25519"): structure.X25519_PUBLIC_KEY,
    ("public key", "ML-KEM-768"): structure.ML_KEM_PUBLIC_KEY,
    ("public key", "ML-KEM-1024"): structure.ML_KEM_PUBLIC_KEY,
    ("public key", "ML-DSA-65"): structure.ML_DSA_PUBLIC_KEY,
    ("public key", "ML-DSA-87"): structure.ML_DSA_PUBLIC_KEY,
    ("wrapped share", "X25519"): structure.X25519_PUBLIC_KEY,
    ("wrapped share", "ML-KEM-768"): structure.ml_kem_ciphertext(3),
    ("wrapped share", "ML-KEM-1024"): structure.ml_kem_ciphertext(4),
}


def score_agreements(
    schemes: Sequence[str] = SCHEMES,
    runs: int = RUNS,
    progress: report.Progress = lambda label, share: None,
) -> Json:
    """Run `runs` agreements per scheme, and return JSON-able scores that hold no key."""
    schemes = list(dict.fromkeys(name.strip().lower() for name in schemes))
    if not schemes or not scheme.SCHEMES.keys() >= set(schemes):
        raise InputError(f"no such scheme; choose from {', '.join(scheme.SCHEMES)}")
    if runs < 1:
        raise InputError("there must be at least one run per scheme")
    return score_material(*collect(schemes, runs, progress), runs, progress)


class _Collector(Observer):
    def __init__(self) -> None:
        self.found: Material = defaultdict(list)

    def material(self, kind: str, algorithm: str, value: bytes) -> None:
        # A share is the same kind of thing whichever KEM wraps it.
        self.found[kind, "" if kind == "share" else algorithm].append(value)


def collect(
    schemes: Sequence[str], runs: int, progress: report.Progress = lambda label, share: None
) -> tuple[dict[str, Material], list[bytes]]:
    """Return each scheme's material, and a pool of session keys drawn from every agreement."""
    total = len(schemes) * runs
    materials: dict[str, Material] = {}
    pool: list[bytes] = []
    progress("Starting a throwaway server", 0)
    with throwaway(allow_classic=True) as (server, scratch):
        for position, name in enumerate(schemes):
            collector = _Collector()
            invites = {f"{name}-{run}": scratch / f"{name}-{run}.invite" for run in range(runs)}
            server.invite_many(invites, scheme=name)
            for run, (device_name, invite) in enumerate(invites.items()):
                progress(f"Agreeing keys: {name}", (position * runs + run) / total)
                with Device.enroll(invite, scratch / device_name, observer=collector) as device:
                    keys = device.sessions(None, -(-POOL_KEYS // total))
                first = keys[0].reveal()
                if not hmac.compare_digest(first, server.collect(device_name, keys[0].id).reveal()):
                    raise ProtocolError("device and server disagree on a key; report this bug")
                collector.material("session key", "", first)
                pool += (key.reveal() for key in keys)
            materials[name] = dict(collector.found)
    return materials, pool


def score_material(
    materials: dict[str, Material],
    pool: Sequence[bytes],
    runs: int,
    progress: report.Progress = lambda label, share: None,
) -> Json:
    """Score what `collect` returned. All rows and the pool share one false-failure budget."""
    cells = [
        (name, kind, algorithm)
        for name, material in materials.items()
        for kind, algorithm in sorted(material, key=lambda key: (KINDS.index(key[0]), key[1]))
    ]
    budget = verdict.FALSE_FAILURE_BUDGET / 2
    advance = partial(progress, "Scoring the pool of session keys")
    pooled = report.score(Sample.of_keys(pool), budget=budget, progress=advance)
    rows = []
    for index, (name, kind, algorithm) in enumerate(cells):
        progress("Scoring each kind of material", index / len(cells))
        keys = materials[name][kind, algorithm]
        rows.append({"scheme": name, **_score_keys(kind, algorithm, keys, budget / len(cells))})
    failed = any(row["verdict"] == "fail" for row in rows)
    return {
        "version": report.FORMAT_VERSION,
        "verdict": "fail" if failed else pooled.verdict,
        "caveat": verdict.CAVEAT,
        "schemes": list(materials),
        "runs": runs,
        "materials": rows,
        "pool": {"name": "Pooled session keys", **pooled.to_json()},
    }


def _score_keys(kind: str, algorithm: str, keys: Sequence[bytes], budget: float) -> Json:
    form = _STRUCTURES.get((kind, algorithm))
    scored = report.score(Sample.of_keys(keys, structure=form), budget=budget).to_json()
    each = [ent.shannon(key) for key in keys]
    note = form.note if form else None
    if algorithm not in _KNOWN:
        # Without a model of the structure, only a repeated key is evidence of a fault.
        note = UNMODELLED
        scored["failed"] = [name for name in scored["failed"] if name == "Duplicate keys"]
        scored["verdict"] = "fail" if scored["failed"] else "inconclusive"
    return {
        "name": f"{algorithm} {kind}".strip(),
        "kind": kind,
        "algorithm": algorithm or None,
        "bytes": len(keys[0]),
        "count": len(keys),
        "shannon": statistics.fmean(each),
        "shannon_deviation": statistics.pstdev(each),
        "ideal_shannon": ent.ideal_shannon(len(keys[0])),
        "min_entropy": scored["min_entropy"],
        "ideal_min_entropy": _ideal_min_entropy(min(scored["bytes"], report.NIST_BYTES)),
        "structure": note,
        "verdict": scored["verdict"],
        "failed": scored["failed"],
    }


@cache
def _ideal_min_entropy(size: int) -> float:
    """No formula gives this, so score seeded random bytes: several strings if they are short."""
    trials = range(min(9, 50_000 // size) | 1)
    strings = (hashlib.shake_256(f"ideal {trial}".encode()).digest(size) for trial in trials)
    return statistics.median(sp800_90b.assess(data).min_entropy for data in strings)
