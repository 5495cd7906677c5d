"""Read text of any length a block at a time, and collect the keys that come out of it."""

import codecs
import io
import json
from array import array
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain

import numpy as np

from entropy.sample import InputError, Sample
from entropy.store import PIECE, Data, Spool, pieces

MAX_UNEQUAL_KEYS = 20_000_000  # Their sizes are kept in memory.


class Text:
    """Bytes in UTF-8 or UTF-16, with any line ending."""

    def __init__(self, content: Data) -> None:
        self._content = content
        self._encoding = json.detect_encoding(content[:4])
        # Enough of it to tell what kind of file it is.
        self.head = next(self._decoded(1 << 16), "")

    def blocks(self) -> Iterator[tuple[int, str]]:
        """Yield runs of whole lines, each with the number of its first. A vast line is cut."""
        number, rest = 1, ""
        for text in self._decoded(PIECE):
            rest += text
            if len(rest) < PIECE:
                continue
            cut = rest.rfind("\n") + 1 or max(map(rest.rfind, " \t,;:")) + 1 or len(rest) // 8 * 8
            yield number, rest[:cut]
            number, rest = number + rest.count("\n", 0, cut), rest[cut:]
        if rest:
            yield number, rest

    def lines(self) -> Iterator[tuple[int, str]]:
        """Yield each line that is neither blank nor a comment, with its number."""
        for first, block in self.blocks():
            for number, line in enumerate(block.split("\n"), first):
                if line.strip() and not line.lstrip().startswith("#"):
                    yield number, line

    def _decoded(self, size: int) -> Iterator[str]:
        characters = codecs.getincrementaldecoder(self._encoding)(errors="replace")
        decoder = io.IncrementalNewlineDecoder(characters, translate=True)
        for piece in chain(pieces(self._content, size), [b""]):
            # Files that were joined keep their byte order marks.
            yield decoder.decode(piece, final=not piece).replace("\ufeff", "").replace("\xa0", " ")


class Collector:
    """Builds a sample from keys, remembering the size and the line of each."""

    def __init__(self) -> None:
        self._data, self._origins = Spool(), Spool()
        self._count = 0
        self._sizes: int | array[int] | None = None  # One number while all are equal.

    def add(self, keys: Sequence[bytes], lines: Sequence[int] = ()) -> None:
        sizes = list(map(len, keys))
        if not sizes:
            return
        self._sizes = self._sizes or sizes[0]
        if isinstance(self._sizes, array) or sizes.count(self._sizes) < len(sizes):
            if self._count > MAX_UNEQUAL_KEYS:
                raise InputError(
                    f"it has over {MAX_UNEQUAL_KEYS:,} keys, not all of one size; "
                    "score each size separately"
                )
            if isinstance(self._sizes, int):
                self._sizes = array("I", [self._sizes]) * self._count
            self._sizes.extend(sizes)
        self._count += len(sizes)
        self.extend(b"".join(keys), list(accumulate(sizes[:-1], initial=0)), lines)

    def extend(self, data: bytes, starts: Sequence[int], lines: Sequence[int]) -> None:
        """Add bytes that are not divided into keys, with where in them each line starts."""
        if lines:
            origins = np.column_stack((np.add(starts, len(self._data)), lines))
            self._origins.write(origins.astype(np.int64).tobytes())
        self._data.write(data)

    def finish(self, format: str) -> Sample:
        return Sample(self._data.finish(), format, self._sizes, origins=self._origins.finish())
