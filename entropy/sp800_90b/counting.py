"""Estimators that count symbols and gaps: sections 6.3.1 to 6.3.4."""

import math

import numpy as np

from entropy._bits import Bytes, count_changes, count_ones, count_values, log_distances, spans
from entropy._jit import Kernel
from entropy.sp800_90b.sequence import Estimate, Symbols, Z, bisect, upper_bound


def most_common_value(s: Symbols) -> Estimate | None:
    """Section 6.3.1."""
    if len(s) < 2:
        return None
    if s.k == 2:
        mode = max(ones := count_ones(s.values), len(s) - ones)
    else:
        mode = int(count_values(s.values, s.k).max())
    return Estimate.of(upper_bound(mode / len(s), len(s)), mode_count=mode)


def collision(s: Symbols) -> Estimate | None:
    """Section 6.3.2, for bits."""
    if s.k != 2:
        return None
    v, total = _collisions.for_bits(s.bits)(np.append(s.values, np.uint8(0)), len(s))
    if v < 2:
        return None
    threes = total - 2 * v
    deviation = math.sqrt(threes * (v - threes) / v / (v - 1))
    x = min(2.5, max(2.0, total / v - Z * deviation / math.sqrt(v)))
    return Estimate.of(0.5 + math.sqrt(1.25 - x / 2), v=v, sum_t=total)


@Kernel
def _collisions(packed: Bytes, length: int) -> tuple[int, int]:
    count = position = 0
    while position + 2 <= length:
        pair = packed[position >> 3] * 256 + packed[(position >> 3) + 1]
        step = 2 + ((pair ^ pair >> 1) >> 14 - (position & 7) & 1)
        if position + step > length:
            break
        position += step
        count += 1
    return count, position


def markov(s: Symbols) -> Estimate | None:
    """Section 6.3.3, for bits."""
    if s.k != 2 or len(s) < 2:
        return None
    count, changes = count_ones(s.values), count_changes(s.values, len(s))
    first, last = int(s.values[0]) >> 7, int(s.values[-1]) >> -len(s) % 8 & 1
    # Changes alternate in direction, so the two ends settle all four counts.
    rises, falls = (changes + last - first) // 2, (changes + first - last) // 2
    high = count - last - falls
    pairs = np.array([[len(s) - 1 - changes - high, rises], [falls, high]])
    t = pairs / np.maximum(1, pairs.sum(axis=1, keepdims=True))
    ones = count / len(s)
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
    total, squares = log_distances(s.values, n, 6, d)
    mean = total / v
    deviation = 0.5907 * math.sqrt(squares / (v - 1) - mean**2)
    x = mean - Z * deviation / math.sqrt(v)

    # G is a polynomial in 1 − z. With the coefficients lg u in a square, evaluating it takes
    # two short vectors of powers, where the plain sum takes n powers. Most data needs only
    # the first rows, so they are filled on demand.
    side, filled = math.isqrt(n) + 1, 0
    logs, steps = np.zeros(side * side), np.arange(side)
    early = np.arange(1, d + 1)

    def g(z: float) -> float:
        nonlocal filled
        if not 0 < z < 1:
            return 0.0
        decay = math.log1p(-z)
        across, down = (np.exp(e[e > -60]) for e in (decay * steps, decay * side * steps))
        for start, stop in spans(max(filled, d), min(n, len(down) * side)):
            logs[start:stop], filled = np.log2(np.arange(start, stop) + 1), stop
        square = logs.reshape(side, side)[: len(down), : len(across)]
        by_row, by_column = square @ across, square @ (across * steps[: len(across)])
        # Term u has the weight z + z²(n − u), or z²(n − d) among the first d.
        remaining = down @ (by_row * (n - 1 - side * steps[: len(down)]) - by_column)
        remaining += v * (np.log2(early) @ np.exp(decay * (early - 1)))
        return float(z * (down @ by_row) + z * z * remaining) / v

    def too_low(p: float) -> bool:
        return g(p) + 63 * g((1 - p) / 63) > x

    return Estimate.of(bisect(too_low, 1 / 64) ** (1 / 6) if too_low(1 / 64) else 0.5)
