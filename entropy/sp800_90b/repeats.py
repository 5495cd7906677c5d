"""Estimators that count repeated substrings: sections 6.3.5 and 6.3.6.

Both read one pass over the sorted suffixes, so periodic data, where repeats are nearly as
long as the data, costs no more than any other.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from entropy._bits import Bytes, count_values, spans, unpack, words_at_each_byte
from entropy._jit import Kernel
from entropy.sp800_90b.sequence import Estimate, Symbols, upper_bound

# A suffix array and its tallies take up to 24 bytes a symbol, so a longer bitstring that needs
# one is cut to this. Section 3.1.3 allows any cut after 1,000,000 bits.
SUFFIX_BITS = 10 << 20
_OFTEN = 35
_WORD = 64
_SORTED_AT_ONCE = 1 << 23


class Repeats(NamedTuple):
    t_tuple: Estimate | None
    lrs: Estimate | None
    longest: int  # Symbols.
    starts: tuple[int, int] | None  # Of the longest; None for bits with only short repeats.
    length: int  # The symbols that were read.


def t_tuple_and_lrs(s: Symbols) -> tuple[Estimate | None, Estimate | None, int]:
    """Return the t-tuple and LRS estimates, and the length of the longest repeat."""
    return find_repeats(s)[:3]


def find_repeats(s: Symbols) -> Repeats:
    length, starts = len(s), None
    shared: NDArray[Any] | None = _short_common_prefixes(s) if s.k == 2 else None
    if shared is None:
        length = min(length, SUFFIX_BITS) if s.k == 2 else length
        shared, starts = _common_prefixes(unpack(s.values, 0, length) if s.k == 2 else s.values)
    v = int(shared.max())
    # By substring length: the count of the commonest, and the pairs of equal substrings.
    commonest, pairs = np.zeros(v + 1, np.int32), np.zeros(v + 1, np.int64)
    _tally.for_bits(s.bits)(shared, np.zeros(v + 1, np.int32), commonest, pairs)
    del shared
    t = int(np.count_nonzero(commonest[1:] >= _OFTEN))

    def estimate(
        first: int, last: int, share: Callable[[slice, Any], Any], **counts: int
    ) -> Estimate | None:
        if last < first:
            return None
        best = -np.inf
        for part in (slice(*span) for span in spans(first, last + 1)):
            w = np.arange(part.start, part.stop, dtype=np.float64)
            best = max(best, (np.log(share(part, length - w + 1)) / w).max())
        return Estimate.of(upper_bound(min(1.0, float(np.exp(best))), length), **counts)

    return Repeats(
        estimate(1, t, lambda w, places: commonest[w] / places, t=t),
        estimate(t + 1, v, lambda w, places: 2 * pairs[w] / (places * (places - 1)), u=t + 1, v=v),
        v,
        starts if v else None,
        length,
    )


def _common_prefixes(values: Bytes) -> tuple[NDArray[np.int32], tuple[int, int]]:
    """Return the prefix that each sorted suffix shares with the next; the last shares 0.

    Also return where the two suffixes that share the most start.
    """
    from pydivsufsort import divsufsort, kasai

    order = divsufsort(values)
    shared: NDArray[np.int32] = kasai(values, order).view(np.int32)
    pair = order[int(shared.argmax()) :][:2]
    return shared, (int(pair.min()), int(pair.max()))


def _short_common_prefixes(s: Symbols) -> Bytes | None:
    """Return the same prefixes for bits, or None if a repeat fills a machine word.

    Random bits have no such repeat, and sorting words is several times as quick as
    building a suffix array.
    """
    n, padded = len(s), s.values.tobytes() + bytes(8)
    sampled = np.sort(words_at_each_byte(padded[: 1 << 17], 8)[:-9])
    if (sampled[1:] == sampled[:-1]).any():  # This rules out most repetitive data cheaply.
        return None
    # A suffix shorter than a word is filled with zeros, and goes first among equal words.
    end = int.from_bytes(s.values[-9:].tobytes()) >> -n % 8
    short = sorted(((end << _WORD - i) % 2**_WORD, i) for i in range(1, min(n + 1, _WORD)))
    shared, done, previous = np.zeros(n + 1, np.uint8), 0, np.zeros(1, np.uint64)
    limits: dict[int, int] = {}  # The length of each short suffix, by its place in the order.
    for low, high, count in _ranges(padded, n):
        if count > 2 * _SORTED_AT_ONCE:
            return None
        keys = np.empty(count + 2, np.uint64)
        size = _gather.for_bits(n)(np.frombuffer(padded, np.uint8), n, low, high, keys[1:])
        keys[:1] = previous
        keys[1 : size + 1].sort()
        for key, length in short:
            if low <= key >> 48 < high:
                place = done + int(keys[1 : size + 1].searchsorted(np.uint64(key)))
                limits[max(place, max(limits, default=-1) + 1)] = length
        for start, stop in spans(0, size, 1 << 15):
            differ = keys[start + 1 : stop + 1] ^ keys[start:stop]
            differ &= ~(differ >> np.uint64(1))  # So that it cannot round up to a power of two.
            exponents = differ.astype(np.float32).view(np.int32) >> 23
            shared[done + start : done + stop] = np.minimum(126 + _WORD - exponents, _WORD)
        done, previous = done + size, keys[size : size + 1].copy()
        del keys
    for place, length in limits.items():
        np.minimum(shared[place : place + 2], length, out=shared[place : place + 2])
    return shared[1:] if shared[1:].max() < _WORD else None


def _ranges(padded: bytes, n: int) -> Iterator[tuple[int, int, int]]:
    """Cut the values of the first 16 bits into ranges, each with a bound on its suffixes."""
    if n <= _SORTED_AT_ONCE:
        yield 0, 1 << 16, n
        return
    counts = np.zeros(1 << 16, np.int64)
    for start, stop in spans(0, -(-n // 8)):
        wide = words_at_each_byte(padded[start : stop + 3], 4)
        counts += count_values((wide >> np.arange(9, 17)[:, None] & 0xFFFF).ravel(), 1 << 16)
    parts = np.cumsum(counts) // _SORTED_AT_ONCE
    edges = [0, *(np.flatnonzero(np.diff(parts)) + 1).tolist(), 1 << 16]
    for low, high in pairwise(edges):
        yield low, high, int(counts[low:high].sum())


@Kernel
def _gather(padded: Bytes, n: int, low: int, high: int, keys: NDArray[np.uint64]) -> int:
    """Collect the 64 bits from each position whose first 16 are in a range, and count them."""
    upper = lower = size = 0  # Two halves, because a whole word would be signed when compiled.
    for i in range(8):
        upper, lower = (upper << 8) + (lower >> 24), (lower << 8 & 0xFFFFFFFF) + padded[i]
    for i in range((n + 7) >> 3):
        upper = (upper << 8 & 0xFFFFFFFFFF) + (lower >> 24 & 255)
        lower = (lower << 8 & 0xFFFFFFFFFF) + padded[i + 8]
        for shift in range(8, 0, -1):
            first = upper >> shift & 0xFFFFFFFF
            keys[size] = first << 32 | lower >> shift & 0xFFFFFFFF
            size += (low <= first >> 16) & (first >> 16 < high) & (8 * i + 8 - shift < n)
    return size


@Kernel
def _tally(
    shared: NDArray[Any],
    starts: NDArray[np.int32],
    commonest: NDArray[np.int32],
    pairs: NDArray[np.int64],
) -> None:
    """Visit each group of suffixes with a common prefix, keeping the open ones on a stack.

    The innermost open group has depth `inner`. To save memory, the depths of those around it
    overwrite the part of `shared` that has been read.
    """
    top = inner = 0
    for i in range(len(shared)):
        depth, start = shared[i] & 0x7FFFFFFF, i
        while inner > depth:
            top -= 1
            closed, start, inner = inner, starts[top], shared[top] & 0x7FFFFFFF
            size = i + 1 - start
            parent = inner if inner > depth else depth
            # The group's pairs count at every length from its parent's, exclusive, to its own.
            pairs[closed] += size * (size - 1) >> 1
            pairs[parent] -= size * (size - 1) >> 1
            if size > commonest[closed]:
                commonest[closed] = size
        if inner < depth:
            shared[top], starts[top], inner = inner, start, depth
            top += 1
    for w in range(len(pairs) - 2, 0, -1):
        pairs[w] += pairs[w + 1]
        if commonest[w + 1] > commonest[w]:
            commonest[w] = commonest[w + 1]
