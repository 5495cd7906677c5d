"""The test for a biased stretch, which a test of the whole would dilute and could not place."""

import numpy as np

from entropy import tails
from entropy._bits import rows
from entropy.store import PIECE, Data, pieces
from entropy.verdict import Check, Place

_NAME = "Local bias"
_SHORTEST = 128
_LOW_BITS = np.uint64(0x0101010101010101)


def check(data: Data) -> Check:
    """Count the ones in each bit of a byte, and in all, over blocks of 128 bytes to 512 KiB."""
    if len(data) < _SHORTEST:
        return Check.needs(_NAME, _SHORTEST)
    looks, worst = 0, (0.0, 0, _SHORTEST, 8)
    for index, piece in enumerate(pieces(data)):
        words = rows(np.frombuffer(piece, np.uint8), _SHORTEST).view(np.uint64).T.copy()
        # Each byte of a sum counts at most 16, and multiplying adds the bytes up.
        sums = np.array([(words >> np.uint64(bit) & _LOW_BITS).sum(axis=0) for bit in range(8)])
        excess = 2 * (sums * _LOW_BITS >> np.uint64(56)).astype(np.int64) - _SHORTEST
        size = _SHORTEST
        while excess.size:
            z = np.abs(np.vstack((excess, excess.sum(axis=0) / 8**0.5))) / size**0.5
            bit, block = divmod(int(z.argmax()), z.shape[1])
            worst = max(worst, (float(z[bit, block]), index * PIECE + block * size, size, bit))
            looks += z.size
            excess, size = excess[:, : z.shape[1] // 4 * 4].reshape(8, -1, 4).sum(axis=2), 4 * size
    deviations, offset, size, bit = worst
    which = "all bits" if bit == 8 else f"bit 0x{1 << bit:02x}"
    return Check(
        _NAME,
        min(1.0, looks * tails.normal_bound(deviations)),
        detail=f"worst: {which} of {size:,} bytes, {deviations:.1f}σ",
        places=(Place(offset),),
    )
