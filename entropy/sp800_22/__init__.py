"""The 15 tests of NIST SP 800-22 rev1a, with the default parameters of STS 2.1.2.

The data is one sequence, most significant bit first. Each test gives the reference
program's p-values, inexact constants included, and a bound that holds in the far tail.
"""

from collections.abc import Callable

from entropy.sp800_22 import algebra, counts, patterns, walk
from entropy.sp800_22.stream import Finding, Stream
from entropy.verdict import Check

# Name: the test, and the fewest bits it is meant for.
TESTS: dict[str, tuple[Callable[[Stream], Finding], int]] = {
    "Frequency": (counts.frequency, 100),
    "Block frequency": (counts.block_frequency, 128),
    "Runs": (counts.runs, 100),
    "Longest run": (counts.longest_run, 128),
    "Rank": (algebra.rank, 38_912),
    "Spectral": (algebra.spectral, 1000),
    # Five expected matches in each of the eight blocks.
    "Non-overlapping templates": (patterns.non_overlapping_templates, 20_544),
    "Overlapping template": (patterns.overlapping_template, 10**6),
    "Universal": (patterns.universal, 387_840),
    "Linear complexity": (algebra.linear_complexity, 10**6),
    "Serial": (patterns.serial, 2**19),
    "Approximate entropy": (patterns.approximate_entropy, 2**16),
    "Cumulative sums": (walk.cumulative_sums, 100),
    "Random excursions": (walk.random_excursions, 10**6),
    "Random excursions variant": (walk.random_excursions_variant, 10**6),
}


def run_test(name: str, stream: Stream) -> Check:
    """Run one of `TESTS`, or say how much data it needs."""
    test, least = TESTS[name]
    if stream.n < least:
        return Check.needs(name, -(-least // 8))
    p_values, chance, detail, parameters = test(stream)
    return Check(name, chance, tuple(p_values), detail, {"n": stream.n, **(parameters or {})})


def run(data: bytes) -> list[Check]:
    """Run all 15 tests, in the order of the standard."""
    stream = Stream(data)
    return [run_test(name, stream) for name in TESTS]
