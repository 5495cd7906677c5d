"""SP 800-90B section 5: are a noise source's symbols independent and identically distributed?

Where the standard and NIST's `ea_iid` 1.1.7 differ, this follows the program. The tests use
the standard's level, so about 2 in 100 IID samples are rejected.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from entropy.sample import InputError
from entropy.sp800_90b.counting import most_common_value
from entropy.sp800_90b.iid import chi_square, permutation
from entropy.sp800_90b.sequence import Symbols

FEWEST_SYMBOLS = 1000


@dataclass(frozen=True)
class Result:
    is_iid: bool
    min_entropy: float  # Bits per symbol, by section 6.1. It holds only if the data is IID.
    tests: list[chi_square.Test]
    permutations: list[permutation.Ranking]


def assess(
    data: bytes, width: int, progress: Callable[[float], None] = lambda share: None
) -> Result:
    """Test one symbol of `width` bits to a byte."""
    if len(data) < FEWEST_SYMBOLS:
        raise InputError(
            f"the IID tests need {FEWEST_SYMBOLS:,} symbols, and are meant for 1,000,000"
        )
    literal = Symbols.literal(data)
    if literal.k == 1:
        raise InputError("all its symbols are equal, so it has no entropy to test")
    views = [(literal, 1)] + [(Symbols.bitstring(data, width), width)] * (literal.k > 2)
    estimates = (found.entropy * scale for s, scale in views if (found := most_common_value(s)))
    tests = chi_square.run(literal)
    rejected = any(test.outcome == "fail" for test in tests)
    rankings = permutation.run(np.frombuffer(data, np.uint8), rejected, progress)
    rejected |= any(ranking.outcome == "fail" for ranking in rankings)
    return Result(not rejected, min(estimates), tests, rankings)
