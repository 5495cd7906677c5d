"""The sequence under test, with the views of it that several tests share."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from entropy import tails
from entropy._bits import (
    CHUNK,
    Bytes,
    count_ones,
    count_values,
    rows,
    spans,
    unpack,
    words_at_each_byte,
)

NEAR = 9  # The farthest state from zero that an excursion test looks at.
_STEPS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1).view(np.int8) * 2 - 1
# By byte value: where the walk is after each bit, relative to where the byte leaves it.
_BEFORE_END = (_STEPS.cumsum(axis=1) - _STEPS.sum(axis=1, keepdims=True)).astype(np.int8)


class Finding(NamedTuple):
    """A test's reference p-values, and its bound for the verdict."""

    p_values: Sequence[float]
    chance: float | None
    detail: str = ""
    parameters: dict[str, int] | None = None  # Under the standard's names, but for n.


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
        self.n = 8 * len(data)
        self.ones = count_ones(self.packed)

    def bits(self, start: int, stop: int) -> Bytes:
        return unpack(self.packed, start, stop)

    def blocks(self, length: int) -> Iterator[Bytes]:
        """Yield the whole blocks of `length` bits, a matrix of them at a time."""
        for start, stop in spans(0, self.n // length, 8 * CHUNK // length):
            yield rows(self.bits(start * length, stop * length), length)

    @cached_property
    def _word_counts(self) -> NDArray[np.int64]:
        counts, wrapped = np.zeros(1 << 16, np.int64), self.data + self.data[:3]
        for start, stop in spans(0, len(self.data)):
            wide = words_at_each_byte(wrapped[start : stop + 3], 4)
            # A word of 17 bits holds two of 16, which halves the counting.
            words = wide >> np.arange(9, 17, 2)[:, None] & 0x1FFFF
            pairs = np.bincount(words.ravel(), minlength=1 << 17)
            counts += pairs[::2] + pairs[1::2] + pairs[: 1 << 16] + pairs[1 << 16 :]
        return counts

    def word_counts(self, length: int) -> NDArray[np.int64]:
        """Count each word of up to 16 bits over all positions, wrapping round."""
        counts = self._word_counts
        while len(counts) > 1 << length:
            counts = counts[::2] + counts[1::2]
        return counts

    @cached_property
    def walk(self) -> Walk:
        low = high = end = 0
        near = []
        for start, stop in spans(0, len(self.data)):
            values = self.packed[start:stop]
            steps = np.bitwise_count(values).view(np.int8) * 2 - 8
            after = np.cumsum(steps, dtype=np.int32) + end
            end = int(after[-1])
            # Only bytes that end close to zero or to an extreme are followed bit by bit.
            close = (after < after.min() + 8) | (after > after.max() - 8) | (abs(after) < NEAR + 8)
            sums = (_BEFORE_END[values[close]] + after[close, None]).ravel()
            low, high = min(low, int(sums.min())), max(high, int(sums.max()))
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


def fit(
    counts: Sequence[int], reference: Sequence[float], exact: Sequence[float], **parameters: int
) -> Finding:
    """Fit classes to the reference's probabilities, and bound each count under the exact ones."""
    total = sum(counts)
    bounds = (tails.binomial_bound(c, total, s) for c, s in zip(counts, exact, strict=True))
    return Finding(
        [fit_p_value(counts, reference)], tails.any_of(bounds), parameters=parameters | {"N": total}
    )
