"""Array work on strings of bits, shared by SP 800-22 and SP 800-90B."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
CHUNK = 1 << 17  # Elements per step where a whole-array temporary would be large.


def rows(values: NDArray[Any], length: int) -> NDArray[Any]:
    """Cut into rows of `length`, dropping what is left over."""
    return values[: len(values) // length * length].reshape(-1, length)


def count_values(values: NDArray[Any], size: int) -> NDArray[np.int64]:
    """Return `np.bincount`, without its copy of the input at eight bytes an element."""
    counts = np.zeros(size, np.int64)
    for start in range(0, len(values), CHUNK):
        counts += np.bincount(values[start : start + CHUNK], minlength=size)
    return counts


def words_at_each_byte(packed: bytes, size: int) -> NDArray[Any]:
    """Return the big-endian word of `size` bytes at each offset that has room for one."""
    view: NDArray[Any] = np.ndarray(len(packed) - size + 1, f">u{size}", packed, strides=(1,))
    return view.astype(f"u{size}")


def log_distances(bits: Bytes, width: int, training: int) -> NDArray[np.float64]:
    """Return Maurer's terms: lg of each block's distance from the last equal block.

    Blocks are numbered from 1, and a block with no forerunner is measured from 0.
    """
    columns = rows(bits, width).T
    blocks = np.zeros(columns.shape[1], np.uint16)
    for column in columns:
        blocks <<= 1
        blocks |= column
    last = np.zeros(1 << width, np.int64)
    distances = np.empty(len(blocks))
    for start in range(0, len(blocks), CHUNK):
        chunk = blocks[start : start + CHUNK]
        order = np.argsort(chunk, kind="stable")
        values, numbers = chunk[order], order + start + 1
        firsts = np.flatnonzero(np.concatenate(([True], values[1:] != values[:-1])))
        previous = np.roll(numbers, 1)
        previous[firsts] = last[values[firsts]]
        last[values[firsts - 1]] = numbers[firsts - 1]
        distances[numbers - 1] = numbers - previous
    return np.log2(distances, out=distances)[training:]
