"""Tests that count ones and runs: sections 2.1 to 2.4."""

import math
from functools import cache
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from entropy import tails
from entropy._bits import Bytes, count_changes, next_bits, rows
from entropy.sp800_22.stream import Finding, Stream, classify, fit

# Fewest bits, block length, lowest class, and the reference's class probabilities.
_LONGEST_RUN = (
    (750_000, 10_000, 10, (0.0882, 0.2092, 0.2483, 0.1933, 0.1208, 0.0675, 0.0727)),
    (6272, 128, 4, (0.1174035788, 0.242955959, 0.249363483, 0.17517706, 0.102701071, 0.112398847)),
    (0, 8, 1, (0.21484375, 0.3671875, 0.23046875, 0.1875)),
)


def frequency(stream: Stream) -> Finding:
    p = math.erfc(abs(2 * stream.ones - stream.n) / math.sqrt(2 * stream.n))
    return Finding([p], tails.binomial_bound(stream.ones, stream.n, 0.5))


def block_frequency(stream: Stream) -> Finding:
    ones = np.bitwise_count(rows(stream.packed, 16).view(np.uint64)) @ (1, 1)
    statistic = float(((ones - 64) ** 2).sum() / 32)
    # A sum of ±1 has no even moment above the normal's, so the χ² bound is rigorous here.
    chance = tails.high_chi_square_bound(statistic, len(ones))
    return Finding(
        [tails.chi_square(statistic, len(ones))], chance, parameters={"M": 128, "N": len(ones)}
    )


def runs(stream: Stream) -> Finding:
    n, share = stream.n, stream.ones / stream.n
    changes = count_changes(stream.packed, n)
    p, spread = 0.0, 2 * share * (1 - share)
    if abs(share - 0.5) <= 2 / math.sqrt(n):
        p = math.erfc(abs(changes + 1 - n * spread) / (math.sqrt(2 * n) * spread))
    return Finding([p], tails.binomial_bound(changes, n - 1, 0.5))


def longest_run(stream: Stream) -> Finding:
    _, length, lowest, reference = next(row for row in _LONGEST_RUN if stream.n >= row[0])
    highest = lowest + len(reference) - 1
    longest = _longest_runs(rows(stream.packed, length // 8), highest)
    at_most = [0.0, *(_no_run_above(run, length) for run in range(lowest, highest)), 1.0]
    exact = [upper - lower for lower, upper in pairwise(at_most)]
    return fit(classify(longest, lowest, len(reference)), reference, exact, M=length)


def _longest_runs(blocks: Bytes, most: int) -> NDArray[np.int64]:
    # A position stays set for as long as the run of ones that starts there lasts.
    alive, longest = blocks, np.zeros(len(blocks), np.int64)
    for _ in range(most):
        longest += alive.max(axis=1) > 0
        alive = alive & next_bits(alive)
    return longest


@cache
def _no_run_above(run: int, length: int) -> float:
    """Return the chance that `length` fair bits hold no longer run of ones than `run`."""
    step = np.eye(run + 1, k=1) / 2
    step[:, 0] = 0.5
    return float(np.linalg.matrix_power(step, length)[0].sum())
