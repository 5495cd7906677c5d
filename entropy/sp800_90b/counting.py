"""Estimators that count symbols and gaps: sections 6.3.1 to 6.3.4."""

import math

import numpy as np

from entropy._bits import Bytes, count_values, log_distances
from entropy.sp800_90b._jit import Kernel
from entropy.sp800_90b.sequence import Estimate, Symbols, Z, bisect, upper_bound


def most_common_value(s: Symbols) -> Estimate | None:
    """Section 6.3.1."""
    if len(s) < 2:
        return None
    mode = int(count_values(s.values, s.k).max())
    return Estimate.of(upper_bound(mode / len(s), len(s)), mode_count=mode)


def collision(s: Symbols) -> Estimate | None:
    """Section 6.3.2, for bits."""
    if s.k != 2:
        return None
    v, total = _collisions.for_bits(s.bits)(s.values)
    if v < 2:
        return None
    threes = total - 2 * v
    deviation = math.sqrt(threes * (v - threes) / v / (v - 1))
    x = min(2.5, max(2.0, total / v - Z * deviation / math.sqrt(v)))
    return Estimate.of(0.5 + math.sqrt(1.25 - x / 2), v=v, sum_t=total)


@Kernel
def _collisions(bits: Bytes) -> tuple[int, int]:
    count = position = 0
    while position + 2 <= len(bits):
        step = 2 + (bits[position] != bits[position + 1])
        if position + step > len(bits):
            break
        position += step
        count += 1
    return count, position


def markov(s: Symbols) -> Estimate | None:
    """Section 6.3.3, for bits."""
    if s.k != 2 or len(s) < 2:
        return None
    pairs = count_values(2 * s.values[:-1] + s.values[1:], 4).reshape(2, 2)
    t = pairs / np.maximum(1, pairs.sum(axis=1, keepdims=True))
    ones = np.count_nonzero(s.values) / len(s)
    likeliest = max(
        start * max(t[a, a] ** 127, t[a, b] ** 64 * t[b, a] ** 63, t[a, b] * t[b, b] ** 126)
        for a, b, start in ((0, 1, 1 - ones), (1, 0, ones))
    )
    return Estimate.of(max(0.5, float(likeliest) ** (1 / 128)))


def compression(s: Symbols) -> Estimate | None:
    """Section 6.3.4, for bits."""
    n, d = len(s) // 6, 1000
    v = n - d
    if s.k != 2 or v < 2:
        return None
    terms = log_distances(s.values, 6, d)
    mean = float(terms.mean())
    deviation = 0.5907 * math.sqrt(float(terms @ terms) / (v - 1) - mean**2)
    x = mean - Z * deviation / math.sqrt(v)
    del terms

    # G is a polynomial in 1 − z. With its coefficients in a square, evaluating it takes
    # two short vectors of powers, where the plain sum takes n powers.
    side = math.isqrt(n) + 1
    u = np.arange(1, side * side + 1, dtype=np.float64)
    linear = np.log2(u)
    square = np.subtract(n, np.clip(u, d, n, out=u), out=u)
    square *= linear
    linear[:d] = linear[n:] = 0

    def g(z: float) -> float:
        if not 0 < z < 1:
            return 0.0
        exponents = math.log1p(-z) * np.arange(side)
        across, down = (np.exp(e[e > -60]) for e in (exponents, exponents * side))
        first, second = (
            down @ (c.reshape(side, side)[: len(down), : len(across)] @ across)
            for c in (linear, square)
        )
        return float(z * first + z * z * second) / v

    def too_low(p: float) -> bool:
        return g(p) + 63 * g((1 - p) / 63) > x

    return Estimate.of(bisect(too_low, 1 / 64) ** (1 / 6) if too_low(1 / 64) else 0.5)
