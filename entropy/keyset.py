"""Tests across a set of keys: duplicates beyond chance, and bias at each bit position."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from entropy import tails
from entropy._bits import CHUNK, Bytes
from entropy.fingerprints import Words, find_equal, mix
from entropy.sample import Sample
from entropy.verdict import Check, Place

_PAIRS = 10  # Of duplicates, whose places are given.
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


def examine(sample: Sample) -> tuple[KeySet | None, list[Check]]:
    """Test the keys of a sample, if it is divided into any."""
    sizes = sample.key_sizes or len(sample.data)
    counts = {sizes: len(sample.data) // sizes} if isinstance(sizes, int) else Counter(sizes)
    count = sum(counts.values())
    if count < 2:
        why = "needs lines or --key-size"
        return None, [Check("Duplicate keys", detail=why), Check("Bit positions", detail=why)]
    # The high bits of a symbol that does not fill its bytes are no part of the key.
    width = sample.width or 8
    stride, spare = width + -width % 8, -width % 8

    duplicates, pairs = _duplicates(sample)
    expected = sum(
        _expected_duplicates(keys, 8 * size * width // stride) for size, keys in counts.items()
    )
    chance = tails.poisson_bound(duplicates, expected) if duplicates > expected else 1.0
    detail = f"{duplicates:,} found, {expected:,.0f} expected"
    places = tuple(Place(offset) for pair in pairs for offset in pair)
    results = [Check("Duplicate keys", chance, detail=detail, places=places)]

    ones, totals = np.zeros((2, 8 * min(max(counts), _BIAS_BYTES)), np.int64)
    for group, _ in _groups(sample):
        ones[: 8 * group.shape[1]] += _ones(group[:, :_BIAS_BYTES])
        totals[: 8 * group.shape[1]] += len(group)
    used = np.arange(len(ones)) % stride >= spare
    ones, totals = ones[used], totals[used]
    bias = (np.abs(2 * ones - totals) / np.sqrt(totals))[totals >= _KEYS_FOR_BIAS]
    band = max(1, -(-len(bias) // _BANDS))
    if len(bias):
        worst = int(bias.argmax())
        chance = len(bias) * tails.binomial_bound(int(ones[worst]), int(totals[worst]), 0.5)
        byte, bit = divmod(int(np.flatnonzero(used)[worst]), 8)
        detail = f"worst: bit {worst:,}, 0x{0x80 >> bit:02x} of byte {byte:,}, {bias[worst]:.1f}σ"
        results.append(Check("Bit positions", min(1.0, chance), detail=detail))
    else:
        results.append(Check.needs("Bit positions", _KEYS_FOR_BIAS, "keys"))
    bands = tuple(round(float(bias[i : i + band].max()), 3) for i in range(0, len(bias), band))
    return KeySet(count, tuple(sorted(counts)), duplicates, expected, bands, band), results


def _groups(sample: Sample) -> Iterator[tuple[Bytes, NDArray[np.int64]]]:
    """Yield matrices that have a key in each row, with the offset of each key."""
    offset = 0
    for piece, sizes in sample.batches():
        values = np.frombuffer(piece, np.uint8)
        if isinstance(sizes, int):
            yield values.reshape(-1, sizes), np.arange(offset, offset + len(piece), sizes)
        else:
            lengths = np.array(sizes, np.int64)
            starts = np.cumsum(lengths) - lengths
            for size in set(sizes):
                own = starts[lengths == size]
                yield np.lib.stride_tricks.sliding_window_view(values, size)[own], own + offset
        offset += len(piece)


def _duplicates(sample: Sample) -> tuple[int, list[tuple[int, int]]]:
    """Count the keys that equal an earlier one, and return the offsets of the first pairs."""
    count, found = find_equal(lambda: ((_fingerprints(keys), at) for keys, at in _groups(sample)))

    def key(offset: int) -> bytes:
        return sample.data[offset : sample.key_at(offset)[1].stop]

    # Among very many keys, two unequal ones may share a fingerprint.
    pairs = list(islice(found, min(count, _PAIRS)))
    equal = [(a, b) for a, b in pairs if key(a) == key(b)]
    return count - len(pairs) + len(equal), equal


def _fingerprints(keys: Bytes) -> Words:
    size = keys.shape[1]
    words = np.pad(keys, ((0, 0), (0, -size % 8))).view(np.uint64)
    salts = mix(np.arange(words.shape[1], dtype=np.uint64) + np.uint64(size << 32))
    sums: Words = mix(words ^ salts).sum(axis=1, dtype=np.uint64)
    return sums


def _expected_duplicates(count: int, bits: int) -> float:
    chance = 2.0 ** -min(bits, 960)  # The cap keeps the mean above zero for its logarithm.
    if count * chance < 1e-4 or count == 1:
        return count * (count - 1) / 2 * chance
    return count + math.expm1(count * math.log1p(-chance)) / chance


def _ones(keys: Bytes) -> NDArray[np.int64]:
    ones = np.zeros(8 * keys.shape[1], np.int64)
    step = max(1, min(CHUNK // keys.shape[1], 0xFFFF))
    for start in range(0, len(keys), step):
        ones += np.unpackbits(keys[start : start + step], axis=1).sum(axis=0, dtype=np.uint16)
    return ones
