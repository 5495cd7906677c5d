"""Data to be scored, and the error for data that cannot be."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, islice
from typing import TYPE_CHECKING, Self

from entropy.store import PIECE, Data, pieces
from entropy.verdict import Place

if TYPE_CHECKING:
    from entropy.structure import Structure

ENCODINGS = ("bits", "decimal", "hex", "base32", "base64")
FORMATS = ("raw", *ENCODINGS, "csv", "json", "keylog", "pem", "der", "ssh")
MAX_INPUT_BYTES = 16 << 30
MAX_KEY_BYTES = 16 << 20
MAX_SYMBOL_BITS = 4096


class InputError(ValueError):
    """Input that cannot be read, or that could be read in more than one way.

    The message gives the cause and the remedy, and never quotes the input.
    """


@dataclass(frozen=True)
class Sample:
    """Decoded bytes, with where the keys in them start and end."""

    data: Data = field(repr=False)
    format: str = "raw"
    # The size of every key, or of each in turn. None if the data is not divided into keys.
    key_sizes: int | Sequence[int] | None = field(default=None, repr=False)
    # What the tests should see instead, key for key, if the keys have a known structure.
    uniform_part: Sample | None = None
    notes: tuple[str, ...] = ()
    # Bits per symbol, if declared. A symbol is a big-endian number in as few bytes as hold it.
    width: int | None = None
    # For text: pairs of 64-bit numbers, an offset in `data` and the line that it came from.
    origins: Data = field(default=b"", repr=False)
    is_framed: bool = False  # The keys came out of a framing that names their type.
    guessed: bool = False  # The structure was recognised, and not declared.
    advice: tuple[str, ...] = ()  # Notes that matter only if the verdict is `fail`.

    @classmethod
    def of_keys(
        cls, keys: Sequence[bytes], format: str = "raw", structure: Structure | None = None
    ) -> Self:
        sizes = [len(key) for key in keys]
        data, key_sizes = b"".join(keys), sizes[0] if len(set(sizes)) == 1 else sizes
        if structure is None:
            return cls(data, format, key_sizes)
        uniform = cls.of_keys([structure.extract(key) for key in keys])
        return cls(data, format, key_sizes, uniform, (structure.explanation,))

    def batches(self) -> Iterator[tuple[bytes, Sequence[int] | int]]:
        """Yield whole keys, a piece of the data at a time, with their sizes."""
        sizes = self.key_sizes or len(self.data)
        if isinstance(sizes, int):
            yield from ((piece, sizes) for piece in pieces(self.data, -(-PIECE // sizes) * sizes))
            return
        start, count = 0, max(1, 4 * PIECE // max(sizes))
        for first in range(0, len(sizes), count):
            some = sizes[first : first + count]
            yield self.data[start : (start := start + sum(some))], some

    def key_at(self, offset: int) -> tuple[int, range]:
        """Return the index of the key that holds an offset, and all of that key's offsets."""
        sizes = self.key_sizes or len(self.data)
        if isinstance(sizes, int):
            return offset // sizes, self._offsets(offset // sizes)
        index = next(i for i, end in enumerate(accumulate(sizes)) if end > offset)
        return index, self._offsets(index)

    def place(self, offset: int) -> Place:
        """Say where an offset in what the tests saw lies in the input."""
        index, seen = (self.uniform_part or self).key_at(offset)
        if self.uniform_part:
            own = self._offsets(index)
            offset = own[offset - seen.start] if len(own) == len(seen) else own.start
        key = index + 1 if len(seen) < len((self.uniform_part or self).data) else None
        return Place(offset, key, self.line_at(offset))

    def line_at(self, offset: int) -> int | None:
        def origin(entry: int) -> memoryview:
            return memoryview(self.origins[16 * entry : 16 * entry + 16]).cast("q")

        after = bisect_right(range(len(self.origins) // 16), offset, key=lambda i: origin(i)[0])
        return origin(after - 1)[1] if after else None

    def _offsets(self, index: int) -> range:
        sizes = self.key_sizes or len(self.data)
        if isinstance(sizes, int):
            return range(index * sizes, (index + 1) * sizes)
        start = sum(islice(sizes, index))
        return range(start, start + sizes[index])
