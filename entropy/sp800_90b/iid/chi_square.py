"""Section 5.2: the χ² tests, and the length of the longest repeated substring."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from entropy import tails
from entropy._bits import Bytes, count_values, rows, unpack
from entropy.sp800_90b.repeats import find_repeats
from entropy.sp800_90b.sequence import Symbols

LEVEL = 0.001


@dataclass(frozen=True)
class Test:
    name: str
    statistic: float
    freedom: int | None
    p_value: float | None  # None if the data is too little, or too one-sided, for the test.
    outcome: Literal["pass", "fail", "skipped"]


def run(s: Symbols) -> list[Test]:
    values = unpack(s.values, 0, len(s)) if s.k == 2 else s.values
    counts = count_values(values, s.k)
    # The reference adds 1/L once for each symbol. Its rounding decides the order of the bins.
    shares = np.cumsum(np.full(counts.max(), 1 / len(s)))[counts - 1]
    independence, fit = (_bit_words, _bit_tenths) if s.k == 2 else (_pairs, _tenths)
    longest = find_repeats(s).longest
    one_pair = float(shares @ shares) ** longest
    repeat = -math.expm1(math.comb(len(s) - longest + 1, 2) * math.log1p(-one_pair))
    return [
        _chi_square("χ² independence", *independence(values, shares)),
        _chi_square("χ² goodness of fit", *fit(values, shares)),
        Test("Longest repeated substring", longest, None, repeat, _outcome(repeat)),
    ]


def _outcome(p: float) -> Literal["pass", "fail"]:
    return "fail" if p < LEVEL else "pass"


def _chi_square(name: str, statistic: float, freedom: int) -> Test:
    if freedom < 1:
        return Test(name, statistic, freedom, None, "skipped")
    p = tails.chi_square(statistic, freedom)
    return Test(name, statistic, freedom, p, _outcome(p))


def _pairs(values: Bytes, shares: NDArray[np.float64]) -> tuple[float, int]:
    """Section 5.2.1."""
    pairs, k = rows(values, 2), len(shares)
    expected = np.outer(shares, shares).ravel() * len(pairs)
    bins = _bins(expected)
    observed = count_values(pairs[:, 0].astype(np.uint16) * k + pairs[:, 1], k * k)
    return _pearson(np.bincount(bins, observed), np.bincount(bins, expected)), int(
        bins.max()
    ) + 1 - k


def _tenths(values: Bytes, shares: NDArray[np.float64]) -> tuple[float, int]:
    """Section 5.2.2."""
    tenths = rows(values, len(values) // 10)[:10]
    expected = shares * tenths.shape[1]
    bins = _bins(expected)
    observed = [np.bincount(bins, count_values(tenth, len(shares))) for tenth in tenths]
    return _pearson(np.array(observed), np.bincount(bins, expected)), 9 * int(bins.max())


def _bit_words(bits: Bytes, shares: NDArray[np.float64]) -> tuple[float, int]:
    """Section 5.2.3."""
    p = np.count_nonzero(bits) / len(bits)
    m = next((m for m in range(11, 1, -1) if min(p, 1 - p) ** m * (len(bits) // m) >= 5), None)
    if m is None:
        return 0.0, 0
    words, ones = (
        rows(bits, m) @ (1 << np.arange(m, dtype=np.uint16)),
        np.bitwise_count(np.arange(1 << m)),
    )
    expected = p**ones * (1 - p) ** (m - ones) * len(words)
    return _pearson(count_values(words, 1 << m), expected), 2**m - 2


def _bit_tenths(bits: Bytes, shares: NDArray[np.float64]) -> tuple[float, int]:
    """Section 5.2.4."""
    tenths = rows(bits, len(bits) // 10)[:10]
    observed = np.array([count_values(tenth, 2) for tenth in tenths])
    return _pearson(observed, count_values(bits, 2) / len(bits) * tenths.shape[1]), 9


def _bins(expected: NDArray[np.float64]) -> NDArray[np.int64]:
    """Number bins, filling each from the rarest outcomes until it expects five."""
    bins, current, filled = np.zeros(len(expected), np.int64), 0, 0.0
    for index in np.argsort(expected, kind="stable").tolist():
        if filled >= 5:
            current, filled = current + 1, 0.0
        bins[index] = current
        filled += expected[index]
    return np.minimum(bins, max(0, current - 1)) if filled < 5 else bins


def _pearson(observed: NDArray[Any], expected: NDArray[Any]) -> float:
    return float(((observed - expected) ** 2 / expected).sum())
