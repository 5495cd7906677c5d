"""Estimators that count repeated substrings: sections 6.3.5 and 6.3.6.

Both read one pass over the sorted suffixes, so periodic data, where repeats are nearly as
long as the data, costs no more than any other.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from entropy._bits import CHUNK, Bytes, words_at_each_byte
from entropy.sp800_90b._jit import Kernel
from entropy.sp800_90b.sequence import Estimate, Symbols, upper_bound

_OFTEN = 35
_WINDOW = 57  # The bits of a 64-bit word that are left after a shift of up to 7.


def t_tuple_and_lrs(s: Symbols) -> tuple[Estimate | None, Estimate | None, int]:
    """Return the t-tuple and LRS estimates, and the length of the longest repeat."""
    length = len(s)
    shared = _short_common_prefixes(s.values) if s.k == 2 else None
    if shared is None:
        shared = _common_prefixes(s.values)
    v = int(shared.max())
    # By substring length: the count of the commonest, and the pairs of equal substrings.
    commonest, pairs = np.zeros(v + 1, np.int32), np.zeros(v + 1, np.int64)
    depths, starts = np.zeros((2, v + 1), np.int32)
    _tally.for_bits(s.bits)(shared, depths, starts, commonest, pairs)
    del shared, depths, starts
    t = int(np.count_nonzero(commonest[1:] >= _OFTEN))

    def estimate(
        first: int, last: int, share: Callable[[slice, Any], Any], **counts: int
    ) -> Estimate | None:
        if last < first:
            return None
        best = -np.inf
        for start in range(first, last + 1, CHUNK):
            part = slice(start, min(start + CHUNK, last + 1))
            w = np.arange(part.start, part.stop, dtype=np.float64)
            best = max(best, (np.log(share(part, length - w + 1)) / w).max())
        return Estimate.of(upper_bound(min(1.0, float(np.exp(best))), length), **counts)

    return (
        estimate(1, t, lambda w, places: commonest[w] / places, t=t),
        estimate(t + 1, v, lambda w, places: 2 * pairs[w] / (places * (places - 1)), u=t + 1, v=v),
        v,
    )


def _common_prefixes(values: Bytes) -> NDArray[np.int32]:
    """Return the prefix that each sorted suffix shares with the next; the last shares 0."""
    from pydivsufsort import divsufsort, kasai

    shared: NDArray[np.int32] = kasai(values, divsufsort(values)).view(np.int32)
    return shared


def _short_common_prefixes(bits: Bytes) -> NDArray[np.int32] | None:
    """Return `_common_prefixes`, or None if a repeat fills a machine word.

    Random bits have no such repeat, and sorting words is several times as quick as
    building a suffix array.
    """
    n = len(bits)
    wide = words_at_each_byte(np.packbits(bits).tobytes() + bytes(7), 8)
    sampled = np.sort(wide[:-8])  # An eighth of the work rules out most data with long repeats.
    if (sampled[1:] == sampled[:-1]).any():
        return None
    del sampled
    keys = (wide[:, None] << np.arange(8, dtype=np.uint64)).ravel()[:n]
    # The low seven bits hold the suffix's length, which puts a short one before its extensions.
    keys &= ~np.uint64(127)
    keys[:-_WINDOW] |= np.uint64(_WINDOW)
    keys[-_WINDOW:] |= np.arange(min(n, _WINDOW), 0, -1, dtype=np.uint64)
    keys.sort()
    shared = np.zeros(n, np.int32)
    for start in range(0, n - 1, CHUNK):
        part = keys[start : start + CHUNK + 1]
        differ = (part[1:] ^ part[:-1]) >> np.uint64(7)
        differ &= ~(differ >> np.uint64(1))  # So that it cannot round up to a power of two.
        equal = _WINDOW - np.frexp(differ.view(np.int64).astype(np.float64))[1]
        lengths = part.astype(np.uint8) & 127
        found = np.minimum(equal, np.minimum(lengths[1:], lengths[:-1]))
        if found.max() == _WINDOW:
            return None
        shared[start : start + len(found)] = found
    return shared


@Kernel
def _tally(
    shared: NDArray[np.int32],
    depths: NDArray[np.int32],
    starts: NDArray[np.int32],
    commonest: NDArray[np.int32],
    pairs: NDArray[np.int64],
) -> None:
    """Visit each group of suffixes with a common prefix, keeping the open ones on a stack."""
    top = 0
    for i in range(len(shared)):
        depth, start = shared[i], i
        while depths[top] > depth:
            closed, start = depths[top], starts[top]
            top -= 1
            size = i + 1 - start
            parent = depths[top] if depths[top] > depth else depth
            # The group's pairs count at every length from its parent's, exclusive, to its own.
            pairs[closed] += size * (size - 1) >> 1
            pairs[parent] -= size * (size - 1) >> 1
            if size > commonest[closed]:
                commonest[closed] = size
        if depths[top] < depth:
            top += 1
            depths[top] = depth
            starts[top] = start
    for w in range(len(pairs) - 2, 0, -1):
        pairs[w] += pairs[w + 1]
        if commonest[w + 1] > commonest[w]:
            commonest[w] = commonest[w + 1]
