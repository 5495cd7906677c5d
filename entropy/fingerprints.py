"""Find equal values among more 64-bit fingerprints than memory holds.

One pass sorts them in runs and counts the repeats. Only if there are any does a second pass
look for their positions, so positions are never stored.
"""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from entropy.store import Spool

Words = NDArray[np.uint64]
Batches = Iterable[tuple[Words, NDArray[np.int64]]]  # Fingerprints, and their positions.

RUN = 1 << 21
_EXAMPLES = 1024
_BUCKETS = np.arange(4096, dtype=np.uint64) << np.uint64(52)


def mix(words: Words) -> Words:
    """Spread words evenly, keeping unequal ones unequal. Nothing secret depends on this."""
    for _ in range(2):
        words = words * np.uint64(0x9E3779B97F4A7C15)
        words ^= words >> np.uint64(32)
    return words


def find_equal(batches: Callable[[], Batches]) -> tuple[int, Iterator[tuple[int, int]]]:
    """Count the fingerprints that equal an earlier one, and yield pairs of their positions.

    If very many values repeat, the pairs are those of a thousand of them.
    """
    count, examples = 0, np.zeros(0, np.uint64)

    def distinct(parts: list[Words]) -> Words:
        nonlocal count, examples
        values = np.concatenate(parts)
        parts.clear()
        values.sort()
        again = np.flatnonzero(values[1:] == values[:-1])
        if not len(again):
            return values
        count += len(again)
        repeated = values[again]
        repeated = repeated[np.append(True, repeated[1:] != repeated[:-1])]
        examples = np.union1d(examples, repeated[:_EXAMPLES])[:_EXAMPLES]
        return np.delete(values, again)

    spool, edges = Spool(), []
    for parts in _runs(batches()):
        run = distinct(parts)
        edges.append((len(spool), np.append(run.searchsorted(_BUCKETS), len(run)).astype(np.int32)))
        spool.write(run.tobytes())
    if len(edges) > 1:
        # Equal values share a bucket, so a run's worth of buckets is compared at a time.
        stored, step = spool.finish(), max(1, len(_BUCKETS) // len(edges))
        for low in range(0, len(_BUCKETS), step):
            high = min(low + step, len(_BUCKETS))
            shares = (stored[at + 8 * int(e[low]) : at + 8 * int(e[high])] for at, e in edges)
            distinct([np.frombuffer(share, np.uint64) for share in shares])
    return count, _pairs(batches(), examples) if count else iter(())


def _runs(batches: Batches) -> Iterator[list[Words]]:
    parts: list[Words] = []
    size = 0
    for values, _ in batches:
        parts.append(values)
        if (size := size + len(values)) >= RUN:
            yield parts
            parts, size = [], 0
    if parts:
        yield parts


def _pairs(batches: Batches, wanted: Words) -> Iterator[tuple[int, int]]:
    first: dict[int, int] = {}
    for values, positions in batches:
        found = wanted.take(wanted.searchsorted(values), mode="clip") == values
        for value, position in zip(values[found].tolist(), positions[found].tolist(), strict=True):
            if first.setdefault(value, position) != position:
                yield first[value], position
