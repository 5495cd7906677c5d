"""The sequence that an estimator reads, and what it returns."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from entropy._bits import Bytes, count_values, pack

Z = 2.5758293035489008  # The 99.5% point of the normal distribution.


@dataclass(frozen=True, eq=False, repr=False)
class Symbols:
    """A sequence over the alphabet 0..k − 1."""

    values: Bytes  # One symbol to a byte, or eight if k is 2.
    k: int
    length: int

    @classmethod
    def literal(cls, data: bytes) -> Self:
        """One symbol per byte, numbered in order among the values that occur."""
        seen = count_values(np.frombuffer(data, np.uint8), 256) > 0
        ranks = data.translate((np.cumsum(seen) - 1).astype(np.uint8).tobytes())
        values, k = np.frombuffer(bytearray(ranks), np.uint8), int(seen.sum())
        return cls(np.packbits(values) if k == 2 else values, k, len(data))

    @classmethod
    def bitstring(cls, data: bytes, width: int = 8) -> Self:
        """The low `width` bits of each byte, most significant first."""
        return cls(pack(data, width).copy(), 2, len(data) * width)

    def __len__(self) -> int:
        return self.length

    @property
    def bits(self) -> int:
        """About how many bits of input the sequence stands for."""
        return len(self) * (self.k - 1).bit_length()


@dataclass(frozen=True)
class Estimate:
    """Min-entropy in bits per symbol, with the integers behind it under the standard's names."""

    entropy: float
    counts: dict[str, int] = field(default_factory=dict)

    @classmethod
    def of(cls, chance: float, **counts: int) -> Self:
        """Return the estimate for a best guess that is right with this chance."""
        return cls(math.log2(1 / chance), counts)


def upper_bound(share: float, trials: int) -> float:
    """Return the top of the 99% confidence interval for a proportion."""
    return min(1.0, share + Z * math.sqrt(share * (1 - share) / (trials - 1)))


def bisect(too_low: Callable[[float], bool], low: float, high: float = 1.0) -> float:
    """Return the point in [low, high] where `too_low` stops being true."""
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if too_low(middle) else (low, middle)
    return high
