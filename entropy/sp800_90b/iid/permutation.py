"""Section 5.1: rank each statistic of the data among those of 10,000 shuffles of it."""

import hashlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from entropy._bits import Bytes, spans
from entropy._jit import Kernel
from entropy.sp800_90b.iid.statistics import GROUPS, Order, Source

SHUFFLES = 10_000
_TAIL = 5  # A statistic fails if no more shuffles than this reach it from one side.
# Compression takes a hundred times as long as the rest. Once the data is rejected anyway,
# it gets only this many shuffles.
_BRIEF = 20
_SLOW = ("Compression",)


@dataclass
class Ranking:
    """A statistic, and the shuffles that gave more, as much and less."""

    name: str
    statistic: float
    higher: int = 0
    equal: int = 0
    lower: int = 0
    outcome: Literal["pass", "fail", "undecided"] = "undecided"

    def add(self, shuffled: float) -> None:
        if self.outcome != "undecided":
            return
        self.higher += shuffled > self.statistic
        self.equal += shuffled == self.statistic
        self.lower += shuffled < self.statistic
        if self.equal + min(self.higher, self.lower) > _TAIL:
            self.outcome = "pass"  # No later shuffle can change that.
        elif self.higher + self.equal + self.lower == SHUFFLES:
            self.outcome = "fail"


def run(raw: Bytes, rejected: bool, progress: Callable[[float], None]) -> list[Ranking]:
    """Rank all 19 statistics. `rejected` says that another test has already failed."""
    source, raw = Source(raw), raw.copy()
    # The same data always gets the same shuffles, so a result can be reproduced.
    seed = int.from_bytes(hashlib.sha256(raw.data).digest())
    original = Order(raw, source)
    rankings = {
        names: [Ranking(*pair) for pair in zip(names, compute(original), strict=True)]
        for names, compute in GROUPS.items()
    }

    def shuffled(groups: Sequence[tuple[str, ...]], number: int) -> list[Sequence[float]]:
        order = Order(_shuffle(raw, np.random.SFC64([seed, number])), source)
        return [GROUPS[names](order) for names in groups]

    def having(outcome: str) -> list[tuple[str, ...]]:
        return [names for names, own in rankings.items() if any(r.outcome == outcome for r in own)]

    with ThreadPoolExecutor(2) as pool:
        for is_slow in (False, True):
            rounds = _BRIEF if is_slow and (rejected or having("fail")) else SHUFFLES
            for start, stop in spans(0, rounds, 2 if is_slow else 8):
                groups = [names for names in having("undecided") if (names == _SLOW) == is_slow]
                if not groups:
                    break
                for results in pool.map(partial(shuffled, groups), range(start, stop)):
                    for names, values in zip(groups, results, strict=True):
                        for ranking, value in zip(rankings[names], values, strict=True):
                            ranking.add(value)
                progress(stop / rounds)
    return [ranking for own in rankings.values() for ranking in own]


def _shuffle(raw: Bytes, generator: np.random.BitGenerator) -> Bytes:
    shuffled = raw.copy()
    for start, stop in spans(0, len(raw), 1 << 16):
        draws = generator.random_raw(stop - start).view(np.int64)
        _swap.for_bits(8 * len(raw))(shuffled, start, draws)
    return shuffled


@Kernel
def _swap(values: Bytes, start: int, draws: NDArray[np.int64]) -> None:
    """Fisher and Yates's steps from `start` on. Unlike NumPy's, they let other threads run."""
    for step in range(len(draws)):
        i = start + step
        j = (draws[step] & 0x7FFFFFFFFF) * (i + 1) >> 39
        values[i], values[j] = values[j], values[i]
