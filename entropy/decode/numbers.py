"""Whole numbers in decimal, bare or in a file that dieharder wrote."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from entropy.decode.alphabets import numbered
from entropy.decode.text import Collector
from entropy.sample import MAX_SYMBOL_BITS, InputError, Sample

DIEHARDER = re.compile(r"(?m)^type: *(\w) *\ncount: *\d+ *\nnumbit: *(\d{1,2}) *$")
# A width such as 24 or 31 is never assumed: it could be a usual one with its top bits stuck.
_USUAL_WIDTHS = (8, 16, 32, 64, 128, 256)
_NUMBER = re.compile(rb"-?\d{1,%d}" % math.ceil(MAX_SYMBOL_BITS * math.log10(2)))


def from_decimal(batches: Iterable[tuple[bytes, Sequence[int]]], width: int | None) -> Sample:
    """Read numbers of `width` bits, or of the usual width that the first of them fill."""
    keys, signed, largest = Collector(), None, 0
    for body, lines in batches:
        found = [(number, word) for number, line in numbered(body, lines) for word in line.split()]
        if bad := next((n for n, word in found if not _NUMBER.fullmatch(word)), None):
            raise InputError(
                f"line {bad} is not a whole number of at most {MAX_SYMBOL_BITS:,} bits; "
                "fix it, or pass --format hex"
            )
        values = [int(word) for _, word in found]
        if not values:
            continue
        signed = min(values) < 0 if signed is None else signed
        width = width or _infer_width(values, body, signed)
        low, size = -signed << width - 1, -(-width // 8)
        if min(values) < low or max(values) >= low + (1 << width):
            index = next(i for i, value in enumerate(values) if not 0 <= value - low < 1 << width)
            raise InputError(
                f"line {found[index][0]} has a number that does not fit {width} bits; "
                "fix it, or give the width with --bits-per-symbol"
            )
        mask, largest = (1 << width) - 1, max(largest, *values)
        keys.add([(value & mask).to_bytes(size) for value in values], [n for n, _ in found])
    sample = keys.finish("decimal")
    note = f"The numbers are read as {'signed ' * bool(signed)}{width}-bit integers."
    sizes = sample.key_sizes if (width or 0) > 8 else None
    used = largest.bit_length()
    advice = (
        f"No number is over {used} bits wide; if none should be, pass --bits-per-symbol {used}."
    )
    is_narrow = not signed and 0 < used < (width or 0)
    return replace(
        sample, key_sizes=sizes, width=width, notes=(note,), advice=(advice,) * is_narrow
    )


def _infer_width(values: Sequence[int], body: bytes, signed: bool) -> int:
    reach = (max(max(values), ~min(values)) + 1) << signed
    needed = max(1, (reach - 1).bit_length())
    width = next((usual for usual in _USUAL_WIDTHS if usual >= needed), None)
    # Would as many uniform numbers stay this far below the top of their range?
    if width and len(set(values)) * (width - math.log2(reach)) < 30:
        return width
    if b"8" not in body and b"9" not in body and b"7" in body:
        raise InputError(
            "it looks like octal numbers; write them in decimal or hex, "
            "or pass --format hex if they are hex that lacks the digits above 7"
        )
    raise InputError(
        f"it looks like decimal numbers of up to {needed} bits, which fill no usual width; if "
        "they should fill N bits, pass --bits-per-symbol N, or --format hex if they are hex"
    )
