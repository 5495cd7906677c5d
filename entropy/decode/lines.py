"""Text in one alphabet: one key to a line, or one string wrapped over many."""

import base64
import binascii
import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, chain, islice

from entropy.decode import alphabets, numbers
from entropy.decode.alphabets import LONG, numbered
from entropy.decode.text import Collector, Text
from entropy.sample import InputError, Sample
from entropy.store import PIECE

Batch = tuple[bytes, Sequence[int]]  # Words between spaces, and the number of each line of them.
Words = tuple[list[bytes], Sequence[int]]  # With the line of each.

_BITS_PER_CHARACTER = {"bits": 1, "hex": 4, "base32": 5, "base64": 6}
_SEPARATORS = b" \t,;:\"'[]"
_TO_SPACES = bytes.maketrans(_SEPARATORS, b" " * len(_SEPARATORS))
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_COMMENT = re.compile(r"(?m)^[ \t]*#.*")
_CELLS_AT_A_TIME = 8192


def from_lines(text: Text, format: str | None, width: int | None) -> Sample:
    """Decode text in the given alphabet, or in the narrowest that fits its start."""
    if header := numbers.DIEHARDER.search(text.head):
        if header[1] not in "diu" or header[2] in ("0", "00"):
            raise InputError(
                "it is a dieharder file of no decimal integers; write it with `dieharder -o -O 1`"
            )
        format, width = "decimal", width or int(header[2])

    def batches() -> Iterator[Batch]:
        for first, block in text.blocks():
            if header and first == 1:
                block = block.replace(header[0], "\n\n", 1)
            if "#" in block:
                block = _COMMENT.sub("", block)
            yield _spaced(block), range(first, first + block.count("\n") + 1)

    return _decode(batches(), format, width, may_wrap=True)


def from_cells(cells: Iterator[tuple[int, str]], format: str | None, width: int | None) -> Sample:
    """Decode keys that were picked out from among other data, each with its line."""

    def batches() -> Iterator[Batch]:
        while some := list(islice(cells, _CELLS_AT_A_TIME)):
            body = "\n".join(cell.replace("\n", "").replace("\r", "") for _, cell in some)
            yield _spaced(body), [line for line, _ in some]

    return _decode(batches(), format, width, may_wrap=False)


def from_base64(word: bytes) -> bytes | None:
    """Decode either alphabet, padded or not. Return None if no encoder would write `word`."""
    bare = word.rstrip(b"=").translate(_URL_SAFE)
    padded = bare + b"=" * (-len(bare) % 4)
    try:
        data = binascii.a2b_base64(padded)
    except binascii.Error:
        return None
    exact = binascii.b2a_base64(data, newline=False) == padded
    return data if exact and len(word) in (len(bare), len(padded)) else None


def _spaced(text: str) -> bytes:
    return text.encode("ascii", "replace").translate(_TO_SPACES)


def _decode(
    batches: Iterator[Batch], name: str | None, width: int | None, may_wrap: bool
) -> Sample:
    batches = (batch for batch in batches if batch[0].strip(b" \n"))
    if not (first := next(batches, None)):
        return Sample(b"")
    if not (name := name or alphabets.detect(*first)):
        numbered_lines = numbered(first[0].replace(b"\\x", b""), first[1])
        number = next(
            (n for n, line in numbered_lines if not alphabets.fits(line, "base64")), first[1][0]
        )
        raise InputError(
            f"line {number} has a character that is not bits, decimal, hex or base64; fix it"
        )
    checked = (_checked(batch, name) for batch in chain([first], batches))
    if name == "decimal":
        return numbers.from_decimal(checked, width)
    words = (found for batch in checked if (found := _words(*batch, name))[0])
    if not (start := next(words, None)):
        return Sample(b"")
    if may_wrap and _is_one_string(start[0], name):
        return _join(chain([start], words), name)
    return _each(chain([start], words), name, may_wrap and _is_whole_bytes(start[0][0], name))


def _checked(batch: Batch, name: str) -> Batch:
    body, lines = alphabets.bare(batch[0], name), batch[1]
    if not alphabets.fits(body, name):
        number = next(n for n, line in numbered(body, lines) if not alphabets.fits(line, name))
        raise InputError(
            f"line {number} has a character that is not {name}; fix it, or pass another --format"
        )
    return body, lines


def _words(body: bytes, lines: Sequence[int], name: str) -> Words:
    """Return a word for each key or line, joining groups such as `ab cd ef`."""
    if b" " not in body and b"\n\n" not in body and not body.startswith(b"\n"):
        words = body.split()
        return words, lines[: len(words)]
    words, origins = [], []
    for number, line in numbered(body, lines):
        groups = line.split()
        if not _is_even(groups) or (name == "hex" and len(groups) > 1 and len(groups[0]) % 2):
            raise InputError(
                f"line {number} has several columns or words, and not just {name}; "
                "keep only the keys, or name their column with --column"
            )
        if len(groups[0]) < (4 * LONG if name == "bits" else LONG) and b"=" not in groups[0]:
            groups = [b"".join(groups)]
        elif len(groups[-1]) < len(groups[0]):
            raise InputError(f"line {number} has several columns; name one with --column")
        words += groups
        origins += [number] * len(groups)
    return words, origins


def _is_even(words: list[bytes]) -> bool:
    """Are these one string cut at a fixed width?"""
    return len(set(map(len, words[:-1]))) <= 1 and len(words[-1]) <= len(words[0])


def _is_one_string(words: list[bytes], name: str) -> bool:
    """Are these a string that must be joined before it is decoded, or is too long for a key?"""
    if len(words) == 1 or len(words[0]) > PIECE // 16:
        return _is_even(words) or len(words) <= 2
    if not _is_even(words) or b"=" in words[0]:
        return False
    is_alike, convert = len(words[-1]) == len(words[0]), _CONVERTERS[name]
    if _is_whole_bytes(words[0], name):
        return not is_alike
    # Keys without their padding decode one by one, and joining would shift them.
    return not all(map(convert, words)) or (not is_alike and bool(convert(b"".join(words))))


def _is_whole_bytes(word: bytes, name: str) -> bool:
    return len(word) * _BITS_PER_CHARACTER[name] % 8 == 0 and b"=" not in word


def _each(batches: Iterable[Words], name: str, may_wrap: bool) -> Sample:
    collector, convert = Collector(), _CONVERTERS[name]
    for words, lines in batches:
        keys = [key for key in map(convert, words) if key]
        if len(keys) < len(words):
            index = next(i for i, word in enumerate(words) if not convert(word))
            raise _not_whole(lines[index], words[index], name)
        collector.add(keys, lines)
    sample = collector.finish(name)
    sizes = sample.key_sizes
    if (
        may_wrap
        and isinstance(sizes, array)
        and sizes.count(max(sizes)) == len(sizes) - 1
        and sizes[-1] < sizes[0]
    ):
        return replace(sample, key_sizes=None)  # One string, wrapped at whole bytes.
    return sample


def _join(batches: Iterable[Words], name: str) -> Sample:
    collector, convert, bits = Collector(), _CONVERTERS[name], _BITS_PER_CHARACTER[name]
    rest, last = b"", (0, b"")
    for words, lines in batches:
        whole, last = rest + b"".join(words), (lines[-1], words[-1])
        starts = [at * bits // 8 for at in accumulate(map(len, words[:-1]), initial=len(rest))]
        cut = len(whole) // 8 * 8  # Eight characters are whole bytes in every alphabet.
        if (data := convert(whole[:cut]) if cut else b"") is None:
            index = next((i for i, word in enumerate(words) if b"=" in word), -1)
            raise _not_whole(lines[index], words[index], name)
        collector.extend(data, starts, lines)
        rest = whole[cut:]
    notes: tuple[str, ...] = ()
    if rest and name == "bits":
        notes = (f"The last {len(rest)} bits do not fill a byte, and are left out.",)
    elif rest:
        if not (data := convert(rest)):
            raise _not_whole(*last, name)
        collector.extend(data, (), ())
    return replace(collector.finish(name), notes=notes)


def _not_whole(line: int, word: bytes, name: str) -> InputError:
    size = f"{len(word):,} character{'s' * (len(word) > 1)}"
    remedy = "restore any leading zeros that were dropped, or " * (name in ("bits", "hex"))
    return InputError(f"line {line} is not a whole key in {name} ({size}); {remedy}remove it")


def _from_bits(word: bytes) -> bytes | None:
    return None if len(word) % 8 else int(word, 2).to_bytes(len(word) // 8)


def _from_hex(word: bytes) -> bytes | None:
    return None if len(word) % 2 else binascii.a2b_hex(word)


def _from_base32(word: bytes) -> bytes | None:
    bare = word.rstrip(b"=").upper()
    padded = bare + b"=" * (-len(bare) % 8)
    try:
        data = base64.b32decode(padded)
    except binascii.Error:
        return None
    return data if len(bare) % 8 == 0 or base64.b32encode(data) == padded else None


_CONVERTERS: dict[str, Callable[[bytes], bytes | None]] = {
    "bits": _from_bits,
    "hex": _from_hex,
    "base32": _from_base32,
    "base64": from_base64,
}
