"""The 19 statistics of sections 5.1.1 to 5.1.11, in groups that share their work."""

import bz2
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from entropy._bits import Bytes, count_values, spans
from entropy._jit import Kernel

_LAGS = (1, 2, 8, 16, 32)
_DIGITS = np.array([b"%d " % value for value in range(256)], "S4")


class Source:
    """What no shuffle changes."""

    def __init__(self, raw: Bytes) -> None:
        counts = count_values(raw, 256)
        seen = np.flatnonzero(counts)
        self.is_binary = len(seen) == 2
        self.total = int(counts @ np.arange(256))
        # The least symbol that is not below the median; of two symbols, the greater.
        middle = int(np.cumsum(counts).searchsorted(len(raw) // 2, side="right"))
        self.median = int(seen[1]) if self.is_binary else middle


class Order:
    """One order of a source's symbols."""

    def __init__(self, raw: Bytes, source: Source) -> None:
        self.raw, self.source = raw, source

    @cached_property
    def octets(self) -> Bytes:
        """Conversion II for bits: each eight as a number."""
        return np.packbits(self.raw >= self.source.median) if self.source.is_binary else self.raw

    @cached_property
    def weights(self) -> Bytes:
        """Conversion I for bits: the ones in each eight."""
        return np.bitwise_count(self.octets) if self.source.is_binary else self.raw


def _excursion(order: Order) -> list[float]:
    n = len(order.raw)
    return [_farthest.for_bits(8 * n)(order.raw, order.source.total) / n]


@Kernel
def _farthest(values: Bytes, total: int) -> int:
    """Return the excursion times the length, which keeps it a whole number."""
    walk = farthest = 0
    for i in range(len(values)):
        walk += values[i] * len(values) - total
        farthest = abs(walk) if abs(walk) > farthest else farthest
    return farthest


def _directional_runs(order: Order) -> list[float]:
    rises = order.weights[:-1] <= order.weights[1:]
    count = int(np.count_nonzero(rises))
    return [*_runs(rises), max(count, len(rises) - count)]


def _median_runs(order: Order) -> list[float]:
    return _runs(order.raw >= order.source.median)


def _runs(flags: NDArray[np.bool_]) -> list[float]:
    same = flags[1:] == flags[:-1]
    longest = _longest_streak.for_bits(8 * len(flags))(same.view(np.uint8))
    return [len(flags) - int(np.count_nonzero(same)), longest + 1]


@Kernel
def _longest_streak(flags: Bytes) -> int:
    streak = longest = 0
    for i in range(len(flags)):
        streak = (streak + 1) & -(flags[i] & 1)
        longest = streak if streak > longest else longest
    return longest


def _collisions(order: Order) -> list[float]:
    values = order.octets
    count, total, longest = _segments.for_bits(8 * len(values))(values, np.zeros(256, np.int64))
    return [total / max(1, count), longest]


@Kernel
def _segments(values: Bytes, seen_at: NDArray[np.int64]) -> tuple[int, int, int]:
    """Cut after each symbol that has occurred since the last cut."""
    count = start = longest = 0
    for i in range(len(values)):
        if seen_at[values[i]] > start:
            longest = i + 1 - start if i + 1 - start > longest else longest
            count, start = count + 1, i + 1
        seen_at[values[i]] = i + 1
    return count, start, longest


def _periodicity(order: Order) -> list[float]:
    return [int(np.count_nonzero(order.weights[:-lag] == order.weights[lag:])) for lag in _LAGS]


def _covariance(order: Order) -> list[float]:
    values = order.weights
    return [_products.for_bits(8 * len(values))(values[:-lag], values[lag:]) for lag in _LAGS]


@Kernel
def _products(first: Bytes, second: Bytes) -> int:
    total = 0
    for i in range(len(first)):
        total += (first[i] & 255) * (second[i] & 255)
    return total


def _compression(order: Order) -> list[float]:
    """The size of the symbols in decimal, between spaces, under bzip2."""
    compressor, size, n = bz2.BZ2Compressor(5), 0, len(order.raw)
    for start, stop in spans(0, n):
        text = _DIGITS[order.raw[start:stop]].tobytes().translate(None, b"\0")
        size += len(compressor.compress(text[:-1] if stop == n else text))
    return [size + len(compressor.flush())]


GROUPS: dict[tuple[str, ...], Callable[[Order], Sequence[float]]] = {
    ("Excursion",): _excursion,
    (
        "Number of directional runs",
        "Length of directional runs",
        "Increases and decreases",
    ): _directional_runs,
    ("Number of runs about the median", "Length of runs about the median"): _median_runs,
    ("Average collision", "Maximum collision"): _collisions,
    tuple(f"Periodicity, lag {lag}" for lag in _LAGS): _periodicity,
    tuple(f"Covariance, lag {lag}" for lag in _LAGS): _covariance,
    ("Compression",): _compression,
}
