"""Section 4.2: cut the data into many sequences, and look at how their p-values fall."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from entropy import sp800_22, tails
from entropy.sp800_22.stream import fit_p_value
from entropy.store import Data
from entropy.verdict import Check, Place

NAME = "Many sequences"
SEQUENCE_BYTES = 125_000
FEWEST = 10
_FEWEST_FOR_UNIFORMITY = 55
_LEVEL = 0.01
_UNIFORMITY_LEVEL = 0.0001
# The p-values are approximations, so enough ideal sequences miss NIST's criteria. The verdict
# allows them these true shares: below the level, and in any tenth of the range.
_MOST_REJECTED = 0.025
_TENTH = (0.07, 0.13)

# By test, a row for each of its p-values: the sequences in each tenth, then those rejected.
Counts = dict[str, NDArray[np.int32]]


@dataclass(frozen=True)
class Tally:
    counts: Counts
    worst: tuple[float, str, int]  # The least chance, its test, and its sequence's offset.


@dataclass(frozen=True)
class Spread:
    """How one test's p-values fell. Each tuple has an entry for each p-value of a sequence."""

    name: str
    sequences: int  # Those to which the test applied.
    passed: tuple[int, ...]
    fewest_to_pass: int
    uniformity: tuple[float, ...]
    flagged: int  # The entries that miss either of NIST's criteria.


def starts(size: int) -> list[int]:
    """Return where the sequences start. If bytes are left over, a last one ends with them."""
    if size < FEWEST * SEQUENCE_BYTES:
        return []
    return [min(start, size - SEQUENCE_BYTES) for start in range(0, size, SEQUENCE_BYTES)]


def tally(data: Data, offsets: Sequence[int]) -> Tally:
    """Run all the tests on the sequences at these offsets."""
    counts: Counts = {}
    worst = (1.0, "", 0)
    for start in offsets:
        for check in sp800_22.run(data[start : start + SEQUENCE_BYTES]):
            if check.chance is None:
                continue
            worst = min(worst, (check.chance, check.name, start))
            if start % SEQUENCE_BYTES == 0:  # One that overlaps another is not independent.
                p = np.array(check.p_values)
                table = counts.setdefault(check.name, np.zeros((len(p), 11), np.int32))
                table[np.arange(len(p)), np.minimum(10 * p, 9).astype(int)] += 1
                table[:, 10] += p < _LEVEL
    return Tally(counts, worst)


def analyse(tallies: Iterable[Tally], size: int) -> tuple[list[Spread], Check]:
    """Return NIST's analysis of the sequences in `size` bytes, and one test for the verdict."""
    count = len(starts(size))
    if not count:
        return [], Check.needs(NAME, FEWEST * SEQUENCE_BYTES)
    totals: Counts = {}
    worst = (1.0, "", 0)
    for part in tallies:
        worst = min(worst, part.worst)
        for name, table in part.counts.items():
            totals[name] = totals.get(name, 0) + table
    alone = worst[0] * count * len(sp800_22.TESTS)
    together, name = min((_chance(table), name) for name, table in totals.items())
    together *= len(totals)
    detail = ""
    places: tuple[Place, ...] = ()
    if alone < min(1.0, together) or alone == 0:
        detail, places = f"worst: {worst[1]}, in one sequence", (Place(worst[2]),)
    elif together < 1:
        detail = f"worst: {name}, over all sequences"
    parameters = {"n": 8 * SEQUENCE_BYTES, "s": size // SEQUENCE_BYTES}
    check = Check(NAME, tails.any_of([alone, together]), (), detail, parameters, places)
    return [_spread(name, totals[name]) for name in sp800_22.TESTS if name in totals], check


def _spread(name: str, table: NDArray[np.int32]) -> Spread:
    count = int(table[0, :10].sum())
    passed = count - table[:, 10]
    # Rounded down, as the reference program does.
    fewest = int(count * (1 - _LEVEL - 3 * math.sqrt(_LEVEL * (1 - _LEVEL) / count)))
    flagged = passed < fewest
    uniformity: tuple[float, ...] = ()
    if count >= _FEWEST_FOR_UNIFORMITY:
        uniformity = tuple(fit_p_value(row, [0.1] * 10) for row in table[:, :10].tolist())
        flagged |= np.array(uniformity) < _UNIFORMITY_LEVEL
    return Spread(name, count, tuple(passed.tolist()), fewest, uniformity, int(flagged.sum()))


def _chance(table: NDArray[np.int32]) -> float:
    count, (low, high) = int(table[0, :10].sum()), _TENTH
    rejected, rarest, commonest = table[:, 10].max(), table[:, :10].min(), table[:, :10].max()
    bounds = (
        tails.binomial_bound(int(seen), count, share) if beyond else 1.0
        for seen, share, beyond in (
            (rejected, _MOST_REJECTED, rejected > count * _MOST_REJECTED),
            (rarest, low, rarest < count * low),
            (commonest, high, commonest > count * high),
        )
    )
    return min(1.0, table.size * min(bounds))
