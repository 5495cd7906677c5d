"""The five figures of John Walker's `ent`, and the Shannon entropy of ideal data."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from entropy import tails
from entropy.store import Data, pieces
from entropy.verdict import BYTES_TO_PASS, Check

_CHUNK = 6 << 16  # Whole Monte Carlo points, and small enough to stay in cache.


@dataclass(frozen=True)
class Figures:
    """What `ent` prints. A figure that is undefined for the data is None."""

    entropy: float
    chi_square: float
    mean: float
    monte_carlo_pi: float | None
    serial_correlation: float | None


def histogram(data: Data) -> NDArray[np.int64]:
    """Count each byte value."""
    counts = np.zeros(256, np.int64)
    for piece in pieces(data, _CHUNK):
        counts += np.bincount(np.frombuffer(piece, np.uint8), minlength=256)
    return counts


def shannon(data: bytes) -> float:
    """Return the Shannon entropy of the byte histogram, in bits per byte."""
    return _entropy(histogram(data))


@cache
def ideal_shannon(size: int) -> float:
    """Return the mean of `shannon` over uniformly random strings of `size` bytes."""
    mean, reach = size / 256, 10 * math.sqrt(size / 256) + 20
    counts = np.arange(max(0, int(mean - reach)), min(size, int(mean + reach)) + 1)
    # Binomial weights from the ratios of neighbours, which stay accurate at any size.
    steps = np.log((size - counts[:-1]) / (255 * counts[1:]))
    weights = np.exp(np.concatenate(([0.0], np.cumsum(steps))))
    terms = counts / size * np.log2(size / np.maximum(counts, 1))
    return float(256 * np.average(terms, weights=weights))


def figures(data: Data) -> Figures:
    """Return `ent`'s figures for at least one byte."""
    if not data:
        raise ValueError("cannot score empty data")
    size, counts, levels = len(data), histogram(data), np.arange(256)
    total, squares = int(counts @ levels), int(counts @ levels**2)
    products, inside = data[-1:][0] * data[:1][0], 0
    for start in range(0, size, _CHUNK):
        chunk = np.frombuffer(data[start : start + _CHUNK + 1], np.uint8).astype(np.int64)
        products += int(chunk[:-1] @ chunk[1:])
        points = chunk[: len(chunk) // 6 * 6].reshape(-1, 2, 3) @ (1 << 16, 1 << 8, 1)
        inside += int(np.count_nonzero(points[:, 0] ** 2 + points[:, 1] ** 2 <= (2**24 - 1) ** 2))
    spread = size * squares - total**2
    return Figures(
        entropy=_entropy(counts),
        chi_square=float(((counts - size / 256) ** 2).sum() / (size / 256)),
        mean=total / size,
        monte_carlo_pi=4 * inside / (size // 6) if size >= 6 else None,
        serial_correlation=(size * products - total**2) / spread if spread else None,
    )


def checks(found: Figures, size: int) -> list[Check]:
    """Test the figures of `size` bytes. Entropy has no test, as it says what χ² says."""
    deviation = math.sqrt((256**2 - 1) / 12 / size)
    results = [Check("Byte mean", tails.normal_bound((found.mean - 127.5) / deviation))]
    if found.monte_carlo_pi is None:
        results.append(Check.needs("Monte Carlo π", 6))
    else:
        inside = round(found.monte_carlo_pi / 4 * (size // 6))
        results.append(Check("Monte Carlo π", tails.binomial_bound(inside, size // 6, math.pi / 4)))
    if size < BYTES_TO_PASS:
        names = ("Byte χ²", "Serial correlation")
        return results + [Check.needs(name, BYTES_TO_PASS) for name in names]
    # A histogram that is too flat is as suspect as one that is too rough.
    chance = min(1.0, 2 * tails.chi_square_bound(found.chi_square, 255))
    results.append(Check("Byte χ²", chance, (tails.chi_square(found.chi_square, 255),)))
    if found.serial_correlation is None:
        return [*results, Check("Serial correlation", detail="undefined for constant data")]
    z = found.serial_correlation * math.sqrt(size)
    return [*results, Check("Serial correlation", tails.normal_bound(z))]


def _entropy(counts: NDArray[np.int64]) -> float:
    shares = counts[counts > 0] / counts.sum()
    return float((shares * np.log2(1 / shares)).sum())
