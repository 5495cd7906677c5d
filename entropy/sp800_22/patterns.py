"""Tests of how often words occur: sections 2.7 to 2.9, 2.11 and 2.12."""

import math
from functools import cache

import numpy as np
from numpy.typing import NDArray

from entropy import tails
from entropy._bits import count_values, log_distances, next_bits, rows, words_at_each_byte
from entropy.sp800_22.stream import Finding, Stream, classify, fit

# The 148 nine-bit words that cannot overlap themselves.
_TEMPLATES = [w for w in range(512) if all(w >> (9 - k) != w % (1 << k) for k in range(1, 9))]

# Block length: mean and variance of Maurer's statistic.
_UNIVERSAL = {
    6: (5.2177052, 2.954),
    7: (6.1962507, 3.125),
    8: (7.1836656, 3.238),
    9: (8.1764248, 3.311),
    10: (9.1723243, 3.356),
    11: (10.170032, 3.384),
    12: (11.168765, 3.401),
    13: (12.168070, 3.410),
    14: (13.167693, 3.416),
    15: (14.167488, 3.419),
    16: (15.167379, 3.421),
}


def non_overlapping_templates(stream: Stream) -> Finding:
    length = stream.n // 8
    starts = range(0, 8 * length, length)
    matches = np.array([_nine_bit_words(stream, i, i + length)[_TEMPLATES] for i in starts])
    mean, variance = (length - 8) / 512, length * (1 / 512 - 17 / 512**2)
    statistics = ((matches - mean) ** 2).sum(axis=0) / variance
    # The matches of a word that cannot overlap itself are distributed as a sum of
    # independent events, so the Poisson bound holds for a block and for the total.
    extremes = (int(matches.min()), int(matches.max()))
    in_block = matches.size * min(tails.poisson_bound(count, mean) for count in extremes)
    in_all = tails.any_of(tails.poisson_bound(int(c), 8 * mean) for c in matches.sum(axis=0))
    p_values = [tails.chi_square(float(statistic), 8) for statistic in statistics]
    return Finding(
        p_values, tails.any_of([in_block, in_all]), parameters={"m": 9, "M": length, "N": 8}
    )


def _nine_bit_words(stream: Stream, start: int, stop: int) -> NDArray[np.int64]:
    """Count the words that lie within a range of bits. Two bytes hold eight of them."""
    whole = start + (stop - start) // 8 * 8
    aligned = np.packbits(stream.bits(start, whole)).tobytes()
    pairs, counts = count_values(words_at_each_byte(aligned, 2), 1 << 16), np.zeros(512, np.int64)
    for _ in range(8):
        counts += pairs.reshape(512, -1).sum(axis=1)
        pairs = pairs[: len(pairs) // 2] + pairs[len(pairs) // 2 :]
    for position in range(whole - 8, stop - 8):
        counts[stream.bits(position, position + 9) @ (256 >> np.arange(9))] += 1
    return counts


def overlapping_template(stream: Stream) -> Finding:
    alive = rows(stream.packed, 1032 // 8)
    for _ in range(8):
        alive = alive & next_bits(alive)
    matches = np.bitwise_count(alive).sum(axis=1, dtype=np.int64)
    reference = [1 / math.e]
    for u in range(1, 5):
        terms = (math.comb(u - 1, k - 1) / math.factorial(k) for k in range(1, u + 1))
        reference.append(sum(terms) / math.e / 2**u)
    reference.append(1 - sum(reference))
    return fit(classify(matches, 0, 6), reference, overlapping_shares(), m=9, M=1032)


@cache
def overlapping_shares() -> list[float]:
    """Return the exact chances of 0, 1, 2, 3, 4 and more matches of nine ones in 1032 bits."""
    step = np.zeros((6, 9, 6, 9))  # From and to (matches so far, ones just seen).
    for matches in range(6):
        step[matches, :, matches, 0] = 0.5
        step[matches, range(8), matches, range(1, 9)] = 0.5
        step[matches, 8, min(matches + 1, 5), 8] = 0.5
    final = np.linalg.matrix_power(step.reshape(54, 54), 1032)[0]
    return [float(share) for share in final.reshape(6, 9).sum(axis=1)]


def universal(stream: Stream) -> Finding:
    width = max(size for size in _UNIVERSAL if stream.n >= 1010 * size * 2**size)
    training = 10 * 2**width
    tested = stream.n // width - training
    total, _ = log_distances(stream.packed, training + tested, width, training)
    mean, variance = _UNIVERSAL[width]
    c = 0.7 - 0.8 / width + (4 + 32 / width) * tested ** (-3 / width) / 15
    z = abs(total / tested - mean) / (c * math.sqrt(variance / tested))
    # Maurer's c is a fitted curve, a few per cent too small for short blocks.
    chance, parameters = tails.normal_bound(z / 1.1), {"L": width, "Q": training, "K": tested}
    return Finding([math.erfc(z / math.sqrt(2))], chance, parameters=parameters)


def serial(stream: Stream) -> Finding:
    n = stream.n
    psi = [float(((stream.word_counts(j) - n / 2**j) ** 2).sum()) * 2**j / n for j in (16, 15, 14)]
    statistics = ((psi[0] - psi[1], 2**15), (psi[0] - 2 * psi[1] + psi[2], 2**14))
    return Finding(
        [tails.chi_square(*pair) for pair in statistics],
        tails.any_of(tails.high_chi_square_bound(*pair) for pair in statistics),
        parameters={"m": 16},
    )


def approximate_entropy(stream: Stream) -> Finding:
    def phi(length: int) -> float:
        counts = stream.word_counts(length)
        shares = counts[counts > 0] / stream.n
        return float((shares * np.log(shares)).sum())

    statistic = 2 * stream.n * (math.log(2) - phi(10) + phi(11))
    # Williams' correction: on short sequences the statistic runs above its χ² limit.
    corrected = statistic / (1 + 2**10 / (2 * stream.n))
    chance = tails.high_chi_square_bound(corrected, 2**10)
    return Finding([tails.chi_square(statistic, 2**10)], chance, parameters={"m": 10})
