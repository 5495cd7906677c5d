"""Tests across a set of keys: duplicates beyond chance, and bias at each bit position."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from entropy import tails
from entropy._bits import CHUNK, Bytes
from entropy.verdict import Check

_KEYS_FOR_BIAS = 24  # With fewer, not even a bit that never changes stands out.
_BIAS_BYTES = 1 << 16  # Of each key; every position costs memory.
_BANDS = 512


@dataclass(frozen=True)
class KeySet:
    """What a set of keys shows. Bias has no sign, or equal keys could be read from it."""

    count: int
    sizes: tuple[int, ...]  # Bytes.
    duplicates: int
    expected_duplicates: float
    bias: tuple[float, ...]  # Standard deviations from half ones; the worst of each band.
    bits_per_band: int  # 1 unless the keys are long.


def examine(data: bytes, sizes: Sequence[int] | int | None) -> tuple[KeySet | None, list[Check]]:
    """Test the keys joined in `data`, given the size of each, or one size for all."""
    groups = _by_size(np.frombuffer(data, np.uint8), sizes) if sizes else []
    count = sum(len(group) for group in groups)
    if count < 2:
        why = "needs lines or --key-size"
        return None, [Check("Duplicate keys", detail=why), Check("Bit positions", detail=why)]

    duplicates = sum(_duplicates(group) for group in groups)
    expected = sum(_expected_duplicates(*group.shape) for group in groups)
    chance = tails.poisson_bound(duplicates, expected) if duplicates > expected else 1.0
    detail = f"{duplicates:,} found, {expected:,.0f} expected"
    results = [Check("Duplicate keys", chance, detail=detail)]

    ones, totals = np.zeros((2, 8 * min(groups[-1].shape[1], _BIAS_BYTES)), np.int64)
    for group in groups:
        ones[: 8 * group.shape[1]] += _ones(group[:, :_BIAS_BYTES])
        totals[: 8 * group.shape[1]] += len(group)
    bias = (np.abs(2 * ones - totals) / np.sqrt(totals))[totals >= _KEYS_FOR_BIAS]
    band = max(1, -(-len(bias) // _BANDS))
    if len(bias):
        worst = int(bias.argmax())
        chance = len(bias) * tails.binomial_bound(int(ones[worst]), int(totals[worst]), 0.5)
        detail = f"worst: bit {worst:,}, {bias[worst]:.1f}σ"
        results.append(Check("Bit positions", min(1.0, chance), detail=detail))
    else:
        results.append(Check.needs("Bit positions", _KEYS_FOR_BIAS, "keys"))
    bands = tuple(round(float(bias[i : i + band].max()), 3) for i in range(0, len(bias), band))
    lengths = tuple(group.shape[1] for group in groups)
    return KeySet(count, lengths, duplicates, expected, bands, band), results


def _by_size(values: Bytes, sizes: Sequence[int] | int) -> list[Bytes]:
    """Return a matrix for each size of key, smallest first, with a key in each row."""
    if isinstance(sizes, int):
        return [values.reshape(-1, sizes)]
    lengths = np.array(sizes)
    starts = np.cumsum(lengths) - lengths
    windows = np.lib.stride_tricks.sliding_window_view
    return [windows(values, size)[starts[lengths == size]] for size in sorted(set(sizes))]


def _duplicates(keys: Bytes) -> int:
    count, size = keys.shape
    # Words sort far more quickly than strings, and settle it unless long keys share a start.
    heads = np.zeros((count, min(8, 1 << (size - 1).bit_length())), np.uint8)
    heads[:, :size] = keys[:, :8]
    ordered = heads.view(f"u{heads.shape[1]}").ravel()
    ordered.sort()
    if size > 8 and (ordered[1:] == ordered[:-1]).any():
        ordered = np.sort(np.ascontiguousarray(keys).view(f"S{size}").ravel())
    return int(np.count_nonzero(ordered[1:] == ordered[:-1]))


def _expected_duplicates(count: int, size: int) -> float:
    chance = 256.0 ** -min(size, 120)  # The cap keeps the mean above zero for its logarithm.
    if count * chance < 1e-4 or count == 1:
        return count * (count - 1) / 2 * chance
    return count + math.expm1(count * math.log1p(-chance)) / chance


def _ones(keys: Bytes) -> NDArray[np.int64]:
    ones = np.zeros(8 * keys.shape[1], np.int64)
    step = max(1, min(CHUNK // keys.shape[1], 0xFFFF))
    for start in range(0, len(keys), step):
        ones += np.unpackbits(keys[start : start + step], axis=1).sum(axis=0, dtype=np.uint16)
    return ones
