"""The sequence under test, with the views of it that several tests share."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from entropy import tails
from entropy._bits import CHUNK, count_values, words_at_each_byte

NEAR = 9  # The farthest state from zero that an excursion test looks at.


class Finding(NamedTuple):
    """A test's reference p-values, and its bound for the verdict."""

    p_values: Sequence[float]
    chance: float | None
    detail: str = ""


class Walk(NamedTuple):
    """The partial sums of ±1 steps: their range, their end, and those within `NEAR` of 0."""

    low: int
    high: int
    end: int
    near: NDArray[np.int8]


class Stream:
    """`n` bits, most significant first within a byte."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.packed = np.frombuffer(data, np.uint8)
        self.bits = np.unpackbits(self.packed)
        self.n = len(self.bits)
        self.ones = int(np.count_nonzero(self.bits))

    @cached_property
    def words(self) -> NDArray[np.uint16]:
        """The 16 bits from each position on, wrapping round."""
        wide = words_at_each_byte(self.data + self.data[:3], 4)
        words = np.empty((len(wide), 8), np.uint16)
        for shift in range(8):
            words[:, shift] = wide >> (16 - shift)
        return words.ravel()

    @cached_property
    def _word_counts(self) -> NDArray[np.int64]:
        return count_values(self.words, 1 << 16)

    def word_counts(self, length: int) -> NDArray[np.int64]:
        """Count each word of up to 16 bits over all positions, wrapping round."""
        counts: NDArray[np.int64] = self._word_counts.reshape(1 << length, -1).sum(axis=1)
        return counts

    @cached_property
    def walk(self) -> Walk:
        low = high = end = 0
        near = []
        for start in range(0, self.n, CHUNK):
            steps = self.bits[start : start + CHUNK].view(np.int8) * 2 - 1
            sums = np.cumsum(steps, dtype=np.int32) + end
            low, high, end = min(low, int(sums.min())), max(high, int(sums.max())), int(sums[-1])
            near.append(sums[np.abs(sums) <= NEAR].astype(np.int8))
        return Walk(low, high, end, np.concatenate(near))


def classify(values: NDArray[Any], lowest: int, classes: int) -> list[int]:
    """Count values in consecutive classes, the two at the ends being open."""
    index = np.clip(values, lowest, lowest + classes - 1) - lowest
    return [int(count) for count in count_values(index, classes)]


def fit_p_value(counts: Sequence[int], shares: Sequence[float]) -> float:
    """Return the p-value of Pearson's χ² test."""
    total = sum(counts)
    terms = ((c - total * s) ** 2 / (total * s) for c, s in zip(counts, shares, strict=True))
    return tails.chi_square(sum(terms), len(counts) - 1)


def fit(counts: Sequence[int], reference: Sequence[float], exact: Sequence[float]) -> Finding:
    """Fit classes to the reference's probabilities, and bound each count under the exact ones."""
    total = sum(counts)
    bounds = (tails.binomial_bound(c, total, s) for c, s in zip(counts, exact, strict=True))
    return Finding([fit_p_value(counts, reference)], tails.any_of(bounds))
