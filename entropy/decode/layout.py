"""Which bits of decoded data should be random: how wide its symbols are, and its keys' type.

Narrow symbols and fixed bits look just like stuck bits. So what is only recognised here, and
not declared by the user, never leads to a pass.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, islice, pairwise

import numpy as np

from entropy import report
from entropy.decode.text import Collector
from entropy.sample import InputError, Sample
from entropy.store import Spool, pieces
from entropy.structure import KEY_TYPES, UNIFORM, Structure

_SAMPLED_KEYS = 64
_EVIDENCE = 20  # Bits.
_TRIAL_BYTES = 1 << 16


def widest_symbol(sample: Sample) -> int:
    """Return the bits that the largest byte needs."""
    width = 1
    for piece in pieces(sample.data):
        if (width := max(width, int(np.frombuffer(piece, np.uint8).max()).bit_length())) == 8:
            break
    return width


def with_width(sample: Sample, width: int) -> Sample:
    """Take each byte as a symbol of `width` bits, or cut text of 0s and 1s into such symbols."""
    if width > 8:
        raise InputError(
            "a byte holds at most 8 bits; --bits-per-symbol may be more only for numbers in decimal"
        )
    if sample.format == "bits" and width == 1:
        spool = Spool()
        for piece in pieces(sample.data):
            spool.write(np.unpackbits(np.frombuffer(piece, np.uint8)).tobytes())
        return Sample(spool.finish(), "bits", notes=sample.notes, width=1)
    if (needed := widest_symbol(sample)) > width:
        raise InputError(f"it has bytes of {needed} bits, which is more than --bits-per-symbol")
    return replace(sample, width=width)


def check_width(sample: Sample) -> Sample:
    """Refuse to judge as bytes what would be sound as narrower symbols."""
    width, head = widest_symbol(sample), sample.data[:_TRIAL_BYTES]
    if width > 1 and len(head) >= 16 and len(set(head)) == 2:
        advice = "Only two byte values occur. If each stands for a bit, write them as 0 and 1."
        sample = replace(sample, advice=(*sample.advice, advice))
    if width == 8 or len(head) < 16 or len(set(head)) == 1:
        return sample
    cause = (
        f"only the low {f'{width} bits are' if width > 1 else 'bit is'} ever set, as when each "
        f"byte holds one {width}-bit symbol; if so, pass --bits-per-symbol {width}"
    )
    # One unused bit is as likely a fault as a layout, and so is any number of them in keys.
    is_likely = width < 7 and not sample.key_sizes and len(head) >= 16 * width
    if is_likely and report.score(Sample(head, width=width)).verdict != "fail":
        raise InputError(f"{cause}, or --bits-per-symbol 8 if the other bits are stuck")
    return replace(
        sample, advice=(*sample.advice, f"In this data {cause}. If not, the rest is stuck.")
    )


def with_type(sample: Sample, name: str) -> Sample:
    """Declare the type of the keys. If they are not yet divided, the type gives their size."""
    form = KEY_TYPES[name]
    if form is UNIFORM:
        return sample
    if not sample.key_sizes:
        sizes = [size for size in form.sizes if len(sample.data) % size == 0]
        if len(sizes) > 1:
            raise InputError(f"{name} keys come in several sizes; give theirs with --key-size")
        sample = replace(sample, key_sizes=sizes[0] if sizes else len(sample.data))
    if not (found := _sizes(sample)) <= set(form.sizes):
        raise InputError(
            f"it has {min(found - set(form.sizes)):,} bytes where a key of type {name} has "
            f"{' or '.join(f'{size:,}' for size in form.sizes)}; check --key-type"
        )
    return _without(sample, form)


def recognise_type(sample: Sample) -> Sample:
    """Suggest the type that the keys seem to have, and hold back a `fail` that it explains."""
    for name, form in KEY_TYPES.items():
        for sizes in [sample.key_sizes] if sample.key_sizes else form.sizes:
            cut = replace(sample, key_sizes=sizes)
            if not _sizes(cut) <= set(form.sizes) or (
                isinstance(sizes, int) and len(sample.data) % sizes
            ):
                continue
            some = set(islice(_keys(cut), _SAMPLED_KEYS))
            if not all(map(form.fits, some)):
                continue
            option = f"--key-type {name}" + f" --key-size {sizes}" * (
                not sample.key_sizes and len(form.sizes) > 1
            )
            if len(some) * form.evidence >= _EVIDENCE:
                note = (
                    f"These look like {name} keys. For a verdict of pass, declare that with "
                    f"{option}; if all their bits should be random, pass --key-type symmetric."
                )
                return replace(_without(replace(cut, notes=(*cut.notes, note)), form), guessed=True)
            if sample.key_sizes and not form.evidence and len(some) > 1:
                advice = f"If these are {name} keys, which are not uniform, pass {option}."
                sample = replace(sample, advice=(*sample.advice, advice))
    return sample


def _sizes(sample: Sample) -> set[int]:
    sizes = sample.key_sizes or len(sample.data)
    return {sizes} if isinstance(sizes, int) else set(sizes)


def _keys(sample: Sample) -> Iterator[bytes]:
    for piece, sizes in sample.batches():
        ends = (
            range(0, len(piece) + 1, sizes)
            if isinstance(sizes, int)
            else accumulate(sizes, initial=0)
        )
        yield from (piece[start:stop] for start, stop in pairwise(ends))


def _without(sample: Sample, form: Structure) -> Sample:
    uniform, parts = Collector(), map(form.extract, _keys(sample))
    while batch := list(islice(parts, 1024)):
        uniform.add(batch)
    notes = (*sample.notes, form.explanation)
    return replace(sample, uniform_part=uniform.finish(sample.format), notes=notes)
