"""Results of tests, and the one verdict drawn from all of them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

Verdict = Literal["pass", "fail", "inconclusive"]

# The promise is 1 in 1,000. Half is held back for the few bounds that rest on a limit law.
FALSE_FAILURE_BUDGET = 0.0005
BYTES_TO_PASS = 2560  # Ten of each value, which is what the χ² test needs.
CAVEAT = "Passing cannot prove a key unpredictable: a cipher under a known key passes too."


@dataclass(frozen=True)
class Place:
    """A point in the data."""

    offset: int  # Decoded bytes before it.
    key: int | None = None  # From 1.
    line: int | None = None  # From 1.


@dataclass(frozen=True)
class Check:
    """The outcome of one test.

    `p_values` are what the reference program prints. `chance` bounds the probability that
    ideal data looks this bad anywhere in the test, and is what the verdict uses.
    """

    name: str
    chance: float | None = None
    p_values: tuple[float, ...] = ()
    detail: str = ""
    parameters: dict[str, int] = field(default_factory=dict)
    places: tuple[Place, ...] = ()  # Where the data looks worst.

    @classmethod
    def needs(cls, name: str, amount: int, unit: str = "bytes") -> Check:
        """Return a test skipped for lack of data."""
        return cls(name, detail=f"needs {amount:,} {unit}")

    def outcome(self, limit: float) -> Literal["pass", "fail", "skipped"]:
        if self.chance is None:
            return "skipped"
        return "fail" if self.chance < limit else "pass"


def threshold(checks: Sequence[Check], budget: float = FALSE_FAILURE_BUDGET) -> float:
    """Share the budget equally among the tests, which holds however they are correlated.

    Skipped tests keep their share, because the data itself can cause a skip.
    """
    return budget / len(checks)


def judge(checks: Sequence[Check], size: int, budget: float = FALSE_FAILURE_BUDGET) -> Verdict:
    """Return the verdict on `size` bytes. Little data can show a fault, but not its absence."""
    limit = threshold(checks, budget)
    if any(check.outcome(limit) == "fail" for check in checks):
        return "fail"
    return "pass" if size >= BYTES_TO_PASS else "inconclusive"


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    """Return the least favourable of several verdicts."""
    return min(verdicts, key=("fail", "inconclusive", "pass").index)
