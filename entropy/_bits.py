"""Array work on strings of bits, shared by SP 800-22 and SP 800-90B.

Bits stay packed, most significant first, and are unpacked only a chunk at a time.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
CHUNK = 1 << 17  # Elements per step where a whole-array temporary would be large.


def rows(values: NDArray[Any], length: int) -> NDArray[Any]:
    """Cut into rows of `length`, dropping what is left over."""
    return values[: len(values) // length * length].reshape(-1, length)


def spans(start: int, stop: int, step: int = CHUNK) -> Iterator[tuple[int, int]]:
    """Cut a range into steps, of which the last may be short."""
    return ((first, min(first + step, stop)) for first in range(start, stop, step))


def count_values(values: NDArray[Any], size: int) -> NDArray[np.int64]:
    """Return `np.bincount`, without its copy of the input at eight bytes an element."""
    counts = np.zeros(size, np.int64)
    for start, stop in spans(0, len(values)):
        counts += np.bincount(values[start:stop], minlength=size)
    return counts


def count_ones(packed: Bytes) -> int:
    return int(np.bitwise_count(packed).sum(dtype=np.int64))


def count_changes(packed: Bytes, length: int) -> int:
    """Count the bits that differ from the one before. Bits past `length` must be 0."""
    differ: NDArray[Any] = packed ^ (packed >> 1)
    differ[1:] ^= packed[:-1] << 7
    differ[0] &= 0x7F
    differ[-1] &= 0xFF << -length % 8 & 0xFF
    return count_ones(differ)


def next_bits(blocks: Bytes) -> Bytes:
    """Move each row one bit towards its start, filling its end with a zero."""
    moved: Bytes = blocks + blocks
    moved[:, :-1] |= blocks[:, 1:] >> 7
    return moved


def unpack(packed: Bytes, start: int, stop: int) -> Bytes:
    """Return a range of bits, one to a byte."""
    return np.unpackbits(packed[start // 8 : -(-stop // 8)])[start % 8 :][: stop - start]


def pack(data: bytes, width: int) -> Bytes:
    """Join the low `width` bits of each big-endian symbol, filling the last byte with zeros."""
    values, size = np.frombuffer(data, np.uint8), -(-width // 8)
    if width % 8 == 0:
        return values
    parts = (
        np.unpackbits(values[start:stop]).reshape(-1, 8 * size)[:, -width:]
        for start, stop in spans(0, len(values), CHUNK * size)
    )
    return np.concatenate([np.packbits(part) for part in parts] or [values])


def words_at_each_byte(packed: bytes, size: int) -> NDArray[Any]:
    """Return the big-endian word of `size` bytes at each offset that has room for one."""
    view: NDArray[Any] = np.ndarray(len(packed) - size + 1, f">u{size}", packed, strides=(1,))
    return view.astype(f"u{size}")


def log_distances(packed: Bytes, count: int, width: int, training: int) -> tuple[float, float]:
    """Return the sum of Maurer's terms over `count` blocks, and the sum of their squares.

    A term is lg of a block's distance from the last equal block. Blocks are numbered from 1,
    and a block with no forerunner is measured from 0.
    """
    last = np.zeros(1 << width, np.int64)
    total = squares = 0.0
    for start, stop in spans(0, count):
        blocks: NDArray[Any] = np.zeros(stop - start, np.uint8 if width <= 8 else np.uint16)
        for column in rows(unpack(packed, start * width, stop * width), width).T:
            blocks += blocks + column
        order = np.argsort(blocks, kind="stable")
        values, numbers = blocks[order], order + start + 1
        firsts = np.flatnonzero(np.concatenate(([True], values[1:] != values[:-1])))
        previous = np.roll(numbers, 1)
        previous[firsts] = last[values[firsts]]
        last[values[firsts - 1]] = numbers[firsts - 1]
        distances = numbers - previous
        terms = np.log2(distances if start >= training else distances[numbers > training])
        total, squares = total + float(terms.sum()), squares + float(terms @ terms)
    return total, squares
