"""The ten non-IID min-entropy estimators of NIST SP 800-90B, section 6.3.

Where the standard and NIST's `ea_non_iid` 1.1.7 differ, this follows the program.
An estimator returns None when the sequence is too short for it, or is not of its kind.
"""

from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass

from entropy.sp800_90b.contexts import lz78y, multi_mmc
from entropy.sp800_90b.counting import collision, compression, markov, most_common_value
from entropy.sp800_90b.repeats import find_repeats, t_tuple_and_lrs
from entropy.sp800_90b.sequence import Estimate, Symbols
from entropy.sp800_90b.windows import lag, multi_mcw

__all__ = [
    "ESTIMATORS",
    "RECOMMENDED_BYTES",
    "TITLES",
    "Assessment",
    "Estimate",
    "Symbols",
    "assess",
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
# All but t-tuple and LRS, which share their work.
ESTIMATORS: tuple[Callable[[Symbols], Estimate | None], ...] = (
    multi_mmc,
    lz78y,
    lag,
    multi_mcw,
    compression,
    collision,
    markov,
    most_common_value,
)


@dataclass(frozen=True)
class Assessment:
    """All estimates for some data, by the names in `TITLES`, and the least of them."""

    min_entropy: float  # Bits per symbol.
    limited_by: str | None  # None for constant data, on which no estimator runs.
    limited_on: str | None  # "literal" or "bitstring".
    width: int  # Bits per symbol.
    literal: dict[str, Estimate]
    bitstring: dict[str, Estimate]
    longest_repeat: int  # Symbols.
    repeat_starts: tuple[int, int] | None = None
    bit_repeat: tuple[int, int, int] | None = None  # Length and starts, if of 64 bits or more.
    repeat_bits: int | None = None  # What t-tuple and LRS read, if not the whole bitstring.


def assess(data: bytes, width: int | None = None, *, pool: Executor | None = None) -> Assessment:
    """Estimate the min-entropy of one symbol per byte.

    `width` is the number of bits per symbol; by default, that of the largest byte.
    The estimators run on `pool`, or else on two threads.
    """
    if not data:
        raise ValueError("cannot score empty data")
    if pool is None:
        with ThreadPoolExecutor(2) as threads:
            return assess(data, width, pool=threads)
    needed = next((value.bit_length() for value in range(255, 0, -1) if value in data), 1)
    width = needed if width is None else width
    if not needed <= width <= 8:
        raise ValueError(f"width must be from {needed} to 8 for this data")
    literal = Symbols.literal(data)
    if literal.k == 1:
        return Assessment(0.0, None, None, width, {}, {}, len(data) - 1, (0, 1))
    sequences = {"literal": literal}
    if literal.k > 2:
        sequences = {"bitstring": Symbols.bitstring(data, width), **sequences}

    # A predictor goes first, so that Numba loads while other threads do array work. The
    # estimators that can take much memory run one after another.
    jobs = [(view, estimator) for view in sequences for estimator in ESTIMATORS]
    with_tables = (("literal", multi_mmc), ("literal", lz78y))
    hungry = [job for job in jobs if job[1] is compression or job in with_tables]
    jobs = [job for job in jobs if job not in hungry]
    started = [pool.submit(estimator, sequences[view]) for view, estimator in jobs[:1]]
    in_turn = pool.submit(
        lambda: (
            {view: find_repeats(s) for view, s in sequences.items()},
            [estimator(sequences[view]) for view, estimator in hungry],
        )
    )
    started += [pool.submit(estimator, sequences[view]) for view, estimator in jobs[1:]]
    repeats, estimated = in_turn.result()
    estimated += (future.result() for future in started)
    results = {
        (view, estimator.__name__): estimate
        for (view, estimator), estimate in zip(hungry + jobs, estimated, strict=True)
    }
    for view, repeat in repeats.items():
        results[view, "t_tuple"], results[view, "lrs"] = repeat.t_tuple, repeat.lrs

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
    own, bits = repeats["literal"], repeats.get("bitstring")
    return Assessment(
        least,
        name,
        view,
        width,
        found["literal"],
        found["bitstring"],
        longest_repeat=own.longest,
        repeat_starts=own.starts,
        bit_repeat=(bits.longest, *bits.starts) if bits and bits.starts else None,
        repeat_bits=bits.length if bits and bits.length < len(data) * width else None,
    )
