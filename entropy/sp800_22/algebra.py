"""Tests of linear structure: sections 2.5, 2.6 and 2.10."""

import math

import numpy as np
from numpy.typing import NDArray

from entropy import tails
from entropy._bits import Bytes, rows
from entropy._jit import Kernel
from entropy.sp800_22.stream import Finding, Stream, classify, fit

_RANK_SHARES = (0.1336357146, 0.5775761902, 0.2887880952)
_COMPLEXITY_REFERENCE = (0.01047, 0.03125, 0.125, 0.5, 0.25, 0.0625, 0.020833)
_COMPLEXITY_EXACT = (1 / 96, 1 / 32, 1 / 8, 1 / 2, 1 / 4, 1 / 16, 1 / 48)
_LANES = 256
_ANY_LENGTH_BITS = 1 << 20
_SPECTRAL_BITS = 1 << 23


def rank(stream: Stream) -> Finding:
    # Gaussian elimination on all the 32×32 matrices at once; a row is one word.
    matrices = rows(stream.packed, 128).view(np.uint32).T.copy()
    for index, pivot in enumerate(matrices):
        below = matrices[index + 1 :]
        below ^= pivot * (below & (pivot & -pivot) != 0)
    ranks = np.count_nonzero(matrices, axis=0)
    return fit(classify(ranks, 30, 3), _RANK_SHARES, _RANK_SHARES, M=32, Q=32)


def spectral(stream: Stream) -> Finding:
    n = stream.n if stream.n <= _ANY_LENGTH_BITS else _smooth(min(stream.n, _SPECTRAL_BITS))
    low = _count_low_peaks(stream.bits(0, n), 2.995732274 * n)
    d = (low - 0.475 * n) / math.sqrt(0.95 * 0.05 * n / 4)
    # The reference's variance is 5% too small. Independent bins would have 1.9 times the
    # true variance, because Parseval's identity ties them together, so that errs safely.
    chance = tails.binomial_bound(low, n // 2, 0.95)
    return Finding([math.erfc(abs(d) / math.sqrt(2))], chance, parameters={"n": n})


def _smooth(limit: int) -> int:
    """Return the longest whole number of bytes, in bits, that has no prime factor above 5.

    A transform of any other length can take several times the time and memory.
    """
    odd: list[int] = [3**i * 5**j for i in range(15) for j in range(10)]
    return max(part << (limit // part).bit_length() - 1 for part in odd if 8 * part <= limit)


def _count_low_peaks(bits: Bytes, power: float) -> int:
    """Count the bins 0..n/2 − 1 of the ±1 sequence's transform that are below `power`.

    The transform is taken down the columns of a grid and then along its rows (Cooley and
    Tukey), a few at a time. That takes a third of the memory of one long transform.
    """
    n = len(bits)
    width = next(size for size in range(math.isqrt(n), 0, -1) if n % size == 0)
    height, grid, batch = n // width, rows(bits, width), 32
    half = np.empty((height // 2 + 1, width), np.complex128)
    for start in range(0, width, batch):
        half[:, start : start + batch] = np.fft.rfft(
            grid[:, start : start + batch] * 2.0 - 1, axis=0
        )
    angles = -2j * np.pi / n * np.arange(width)
    twiddles = np.exp(np.arange(min(batch, len(half)))[:, None] * angles)
    low = 0
    for start in range(0, len(half), batch):
        part = half[start : start + batch]
        bins = np.fft.fft(part * twiddles[: len(part)] * np.exp(start * angles))
        below = bins.real**2 + bins.imag**2 < power
        # Row r holds the bins r + height·j, and stands for its mirror image too.
        row = np.arange(start, start + len(part))
        low += int(below.sum(axis=1) @ np.where(2 * row % height == 0, 1, 2))
    # Over all n bins, only bin 0 (wanted) and bin n/2 (not wanted) were not counted twice.
    even, odd = (2 * int(np.count_nonzero(bits[phase::2])) - n // 2 for phase in (0, 1))
    return (low + ((even + odd) ** 2 < power) - ((even - odd) ** 2 < power)) // 2


def linear_complexity(stream: Stream) -> Finding:
    parts = [berlekamp_massey(blocks) for blocks in stream.blocks(500)]
    counts = classify(np.concatenate(parts), 250 - 3, 7)
    return fit(counts, _COMPLEXITY_REFERENCE, _COMPLEXITY_EXACT, M=500)


def berlekamp_massey(blocks: Bytes) -> NDArray[np.int16]:
    """Return the linear complexity of each row."""
    count, length = blocks.shape
    padded = np.pad(blocks, ((0, -count % (8 * _LANES)), (0, 0))).reshape(-1, 8, _LANES, length)
    # Each bit of a byte works on its own row, and the compiler takes many bytes at once.
    sliced = np.zeros_like(padded[:, 0])
    for bit in range(8):
        sliced += sliced + padded[:, 7 - bit]
    complexity = np.zeros((len(sliced), 8, _LANES), np.int16)
    wrong, grows = np.zeros((2, _LANES), np.uint8)
    for sequence, found in zip(sliced, complexity, strict=True):
        connection, earlier = np.zeros((2, length + 2, _LANES), np.uint8)
        connection[0] = earlier[length] = 255
        _berlekamp_massey.for_bits(padded.size)(
            sequence.T.copy(), connection, earlier, wrong, grows, found
        )
    return complexity.ravel()[:count]


@Kernel
def _berlekamp_massey(
    sequence: Bytes,
    connection: Bytes,
    earlier: Bytes,
    wrong: Bytes,
    grows: Bytes,
    complexity: NDArray[np.int16],
) -> None:
    length, degree = len(sequence), 0  # No connection polynomial has a higher degree.
    for n in range(length):
        for lane in range(_LANES):
            wrong[lane] = grows[lane] = 0
        for i in range(degree + 1):
            for lane in range(_LANES):
                wrong[lane] ^= connection[i, lane] & sequence[n - i, lane]
        for bit in range(8):
            for lane in range(_LANES):
                old = complexity[bit, lane]
                longer = (wrong[lane] >> bit) & (2 * old <= n)
                new = n + 1 - old if longer else old
                complexity[bit, lane] = new
                grows[lane] |= longer << bit
                degree = new if new > degree else degree
        # The earlier polynomial is multiplied by x at each step, by sliding a window over it.
        for i in range(degree + 1):
            for lane in range(_LANES):
                shifted = earlier[length - n - 1 + i, lane]
                current = connection[i, lane] ^ (shifted & wrong[lane])
                connection[i, lane] = current
                earlier[length - n - 1 + i, lane] = shifted ^ (current & grows[lane])
