"""The test for a stretch of data that occurs twice, however far apart.

SP 800-90B's suffix array finds the longest repeat in the data that it reads. In more data
than that, winnowing (Schleimer, Wilkerson and Aiken, 2003) finds any of 128 bits or more:
among the 64-bit words of a stretch, both copies pick the one with the least fingerprint.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from entropy import tails
from entropy._bits import spans, unpack
from entropy.fingerprints import Batches, Words, find_equal, mix
from entropy.sp800_90b import Assessment
from entropy.store import PIECE, Data
from entropy.verdict import Check, Place

_PAIRS = 2000  # Of equal words, that are followed to the ends of their repeat.


class Repeat(NamedTuple):
    length: int
    first: int
    second: int


def search(data: Data, width: int) -> list[Repeat]:
    """Return distinct repeats of at least 64 bits, among symbols of `width` bits."""
    found: list[Repeat] = []
    _, pairs = find_equal(partial(_anchors, data, width))
    for a, b in islice(pairs, _PAIRS):
        if not any(b - a == r.second - r.first and 0 <= a - r.first < r.length for r in found):
            found.append(_extend(data, a, b))
            if sum(repeat.length for repeat in found) > len(data) // 2:
                break  # Periodic data would be read again for every pair.
    return found


def with_shifted(head: Assessment, packed: bytes) -> Assessment:
    """Look bit by bit for a long repeat that lies past the bits of the suffix array."""
    if not head.repeat_bits or head.longest_repeat * head.width >= 128:
        return head
    found = [*search(_Bits(packed), 1), *([head.bit_repeat] if head.bit_repeat else [])]
    return replace(head, bit_repeat=max(found, default=None))


class _Bits:
    """Packed bits, read as one to a byte."""

    def __init__(self, packed: bytes) -> None:
        self._packed = np.frombuffer(packed, np.uint8)

    def __len__(self) -> int:
        return 8 * len(self._packed)

    def __getitem__(self, part: slice) -> bytes:
        return unpack(self._packed, *part.indices(len(self))[:2]).tobytes()


def check(head: Assessment, distant: Sequence[Repeat], size: int, width: int) -> Check:
    """Test the repeats in `size` symbols: those that SP 800-90B saw, and those of `search`."""
    length, starts = head.longest_repeat, list(head.repeat_starts or ())
    if distant and max(distant).length >= length:
        length, *starts = max(distant)
    # Any two places hold the same v ideal bits with chance 2⁻ᵛ, even if they overlap.
    pairs = size * (size - 1) / 2
    chance = pairs * 2.0 ** -(width * length) if length else 1.0
    detail = f"{length:,} {'byte' if width == 8 else 'symbol'}{'s' * (length != 1)}"
    if head.bit_repeat and head.width == width:
        bits, *offsets = head.bit_repeat
        shifted = pairs * width**2 * 2.0**-bits
        if shifted < chance and (offsets[1] - offsets[0]) % width:
            chance, starts = shifted, [offset // width for offset in offsets]
            detail = f"{bits:,} bits, shifted by {(offsets[1] - offsets[0]) % width}"
    expected = pairs * 2.0**-64
    many = tails.poisson_bound(len(distant), expected) if len(distant) > expected else 1.0
    if len(distant) > 1:
        detail += f", the longest of {len(distant):,} found"
    places = tuple(map(Place, starts)) if length else ()
    return Check("Longest repeat", min(1.0, 3 * min(chance, many)), detail=detail, places=places)


def _anchors(data: Data, width: int) -> Batches:
    """Yield each word that is the least of some `reach` + 1 words in a row."""
    reach = -(-64 // width)  # Symbols in a word.
    span = 1 << (reach - 1).bit_length()
    for start, stop in spans(0, len(data) - 2 * reach + 1, 1 << 15):
        # A word at the edge of a chunk may win on both sides, so chunks share their windows.
        low, high = max(0, start - reach), stop + 2 * reach - 1
        symbols = bytes(span - reach) + data[low : high + reach]
        words = np.frombuffer(symbols, np.uint8).astype(np.uint64)
        for step in (1 << i for i in range(span.bit_length() - 1)):
            words = words[:-step] << np.uint64(step * width) | words[step:]
        words = mix(words)
        least = _sliding(np.minimum, words, reach + 1)
        wins = words == _sliding(np.maximum, np.pad(least, reach), reach + 1)
        last = stop == len(data) - 2 * reach + 1
        chosen = np.flatnonzero(wins[start - low : None if last else stop - low]) + (start - low)
        yield mix(words[chosen]), chosen + low


def _sliding(pick: Callable[[Words, Words], Words], values: Words, window: int) -> Words:
    covered = 1
    while covered < window:
        step = min(covered, window - covered)
        values, covered = pick(values[:-step], values[step:]), covered + step
    return values


def _extend(data: Data, a: int, b: int) -> Repeat:
    """Follow two places in both directions for as long as they agree."""
    ahead = _agreement(lambda at, i, j: data[at + i : at + j], a, b, len(data) - b)
    behind = _agreement(lambda at, i, j: data[at - j : at - i][::-1], a, b, a)
    return Repeat(behind + ahead, a - behind, b - behind)


def _agreement(read: Callable[[int, int, int], bytes], a: int, b: int, most: int) -> int:
    done = 0
    while done < most:
        stop = min(most, done + min(done + 256, PIECE))
        one, other = (np.frombuffer(read(at, done, stop), np.uint8) for at in (a, b))
        if (differ := one != other).any():
            return done + int(differ.argmax())
        done = stop
    return most
