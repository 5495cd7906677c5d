"""The ten non-IID min-entropy estimators of NIST SP 800-90B, section 6.3.

Where the standard and NIST's `ea_non_iid` 1.1.7 differ, this follows the program.
An estimator returns None when the sequence is too short for it, or is not of its kind.
"""

from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass

from entropy import tails
from entropy.sp800_90b.contexts import lz78y, multi_mmc
from entropy.sp800_90b.counting import collision, compression, markov, most_common_value
from entropy.sp800_90b.repeats import t_tuple_and_lrs
from entropy.sp800_90b.sequence import Estimate, Symbols
from entropy.sp800_90b.windows import lag, multi_mcw
from entropy.verdict import Check

__all__ = [
    "RECOMMENDED_BYTES",
    "TITLES",
    "Assessment",
    "Estimate",
    "Symbols",
    "assess",
    "checks",
    "collision",
    "compression",
    "lag",
    "lz78y",
    "markov",
    "most_common_value",
    "multi_mcw",
    "multi_mmc",
    "t_tuple_and_lrs",
]

RECOMMENDED_BYTES = 1_000_000
TITLES = {
    "most_common_value": "Most common value",
    "collision": "Collision",
    "markov": "Markov",
    "compression": "Compression",
    "t_tuple": "t-tuple",
    "lrs": "Longest repeated substring",
    "multi_mcw": "MultiMCW",
    "lag": "Lag",
    "multi_mmc": "MultiMMC",
    "lz78y": "LZ78Y",
}
_PREDICTORS = (multi_mmc, lz78y, lag, multi_mcw)
_SEPARATE: tuple[Callable[[Symbols], Estimate | None], ...] = (
    *_PREDICTORS,
    compression,
    collision,
    markov,
    most_common_value,
)


@dataclass(frozen=True)
class Assessment:
    """All estimates for some data, by the names in `TITLES`, and the least of them."""

    min_entropy: float  # Bits per byte.
    limited_by: str | None  # None for constant data, on which no estimator runs.
    limited_on: str | None  # "literal" or "bitstring".
    width: int  # Bits per symbol.
    literal: dict[str, Estimate]
    bitstring: dict[str, Estimate]
    longest_repeat: int  # Bytes.


def assess(data: bytes, width: int | None = None, *, pool: Executor | None = None) -> Assessment:
    """Estimate the min-entropy of one symbol per byte.

    `width` is the number of bits per symbol; by default, that of the largest byte.
    The estimators run on `pool`, or else on two threads.
    """
    if not data:
        raise ValueError("cannot score empty data")
    if pool is None:
        with ThreadPoolExecutor(2) as own:
            return assess(data, width, pool=own)
    needed = next((value.bit_length() for value in range(255, 0, -1) if value in data), 1)
    width = needed if width is None else width
    if not needed <= width <= 8:
        raise ValueError(f"width must be from {needed} to 8 for this data")
    literal = Symbols.literal(data)
    if literal.k == 1:
        return Assessment(0.0, None, None, width, {}, {}, len(data) - 1)
    sequences = {"literal": literal}
    if literal.k > 2:
        sequences = {"bitstring": Symbols.bitstring(data, width), **sequences}

    # A predictor goes first, so that Numba loads while other threads do array work.
    jobs = [(view, estimator) for view in sequences for estimator in _SEPARATE]
    started = [pool.submit(estimator, sequences[view]) for view, estimator in jobs[:1]]
    repeats = {view: pool.submit(t_tuple_and_lrs, s) for view, s in sequences.items()}
    started += [pool.submit(estimator, sequences[view]) for view, estimator in jobs[1:]]
    results = {
        (view, estimator.__name__): future.result()
        for (view, estimator), future in zip(jobs, started, strict=True)
    }
    for view, future in repeats.items():
        results[view, "t_tuple"], results[view, "lrs"], _ = future.result()

    found = {
        view: {name: estimate for name in TITLES if (estimate := results.get((view, name)))}
        for view in ("literal", "bitstring")
    }
    candidates = (
        (estimate.entropy * (width if view == "bitstring" else 1), name, view)
        for view, estimates in found.items()
        for name, estimate in estimates.items()
    )
    least, name, view = min(candidates, key=lambda candidate: candidate[0])
    longest = repeats["literal"].result()[2]
    return Assessment(least, name, view, width, found["literal"], found["bitstring"], longest)


def checks(found: Assessment, size: int) -> list[Check]:
    """Test the counts behind an assessment of `size` bytes.

    The estimates are lower bounds with no known distribution, so they are not tested.
    """
    # Any two places hold the same v ideal bytes with chance 256⁻ᵛ, even if they overlap.
    v = found.longest_repeat
    repeat = min(1.0, size * (size - 1) / 2 * 256.0**-v) if v else 1.0
    results = [Check("Longest repeat", repeat, detail=f"{v:,} byte{'s' * (v != 1)}")]

    # However a guess at an ideal symbol is made, it is right with the same chance.
    views = [(found.literal, 1 / 256)] + [(found.bitstring, 1 / 2)] * (found.width == 8)
    bounds = [
        tails.binomial_bound(counts["C"], counts["N"], chance)
        for estimates, chance in views
        for counts in (estimate.counts for estimate in estimates.values())
        if counts.get("C", 0) > counts.get("N", 0) * chance
    ]
    if any(predictor.__name__ in found.literal for predictor in _PREDICTORS):
        chance = min(1.0, 2 * len(_PREDICTORS) * min(bounds, default=1.0))
        return [*results, Check("Predictors", chance)]
    return [*results, Check("Predictors", detail="needs 3 unequal bytes")]
