"""SP 800-90B section 3.1.4: does a noise source keep its entropy across restarts?

The data is 1,000 restarts of 1,000 symbols each, one restart after another, as `ea_restart`
takes it.
"""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from entropy import sp800_90b
from entropy._bits import Bytes
from entropy.sample import InputError
from entropy.sp800_90b import Symbols, iid

SIDE = 1000
_ALPHA = 1 - 0.99 ** (1 / (2 * SIDE))  # For each row and column, so 1 in 100 for them all.


@dataclass(frozen=True)
class Direction:
    """What the rows show, or the columns."""

    largest_count: int  # Of one symbol in one row or column.
    worst: int  # That row or column, from 1.
    min_entropy: float
    estimates: dict[str, float]
    iid: iid.Result | None


@dataclass(frozen=True)
class Result:
    claimed: float
    cutoff: int  # The largest count that passes the sanity check.
    rows: Direction
    columns: Direction
    failed: list[str]
    min_entropy: float | None  # Validated bits per symbol. None if any check failed.


def assess(
    data: bytes,
    width: int,
    claimed: float,
    is_iid: bool = False,
    progress: Callable[[float], None] = lambda share: None,
) -> Result:
    """Validate `claimed` bits of min-entropy per symbol, the standard's H_I."""
    if len(data) != SIDE**2:
        raise InputError(
            f"it has {len(data):,} symbols, but the restart test takes exactly {SIDE**2:,}: "
            f"{SIDE:,} from each of {SIDE:,} restarts"
        )
    if not 0 <= claimed <= width:
        raise InputError(f"the claimed min-entropy must be from 0 to {width}, the bits per symbol")
    matrix = np.frombuffer(data, np.uint8).reshape(SIDE, SIDE)
    rows = _direction(matrix, width, is_iid, lambda share: progress(share / 2))
    columns = _direction(matrix.T, width, is_iid, lambda share: progress(0.5 + share / 2))
    limit, least = cutoff(claimed), min(rows.min_entropy, columns.min_entropy)
    faults = {
        "Sanity check": max(rows.largest_count, columns.largest_count) > limit,
        "Validation": least < claimed / 2,
        "IID": any(one.iid and not one.iid.is_iid for one in (rows, columns)),
    }
    failed = [name for name, is_fault in faults.items() if is_fault]
    return Result(claimed, limit, rows, columns, failed, None if failed else min(least, claimed))


def cutoff(claimed: float) -> int:
    """Return the largest count of one symbol that a row may have.

    The worst source with this min-entropy has as many symbols of the greatest probability as
    fit. `ea_restart` simulates it. Here the chance is exact: multinomial counts are independent
    Poisson counts, given that their sum is the length of the row.
    """
    p = 2.0**-claimed
    shares = [p] * int(1 / p)
    shares += [rest] if (rest := 1 - p * len(shares)) > 1e-12 else []
    counts = np.arange(SIDE + 1)
    log_factorials = np.array([math.lgamma(count + 1) for count in range(SIDE + 1)])

    def poisson(mean: float) -> Any:
        return np.exp(counts * math.log(mean) - mean - log_factorials)

    def is_enough(most: int) -> bool:
        sums = np.ones(1)
        for share in shares:
            sums = np.convolve(sums, poisson(SIDE * share)[: most + 1])[: SIDE + 1]
        return len(sums) > SIDE and bool(sums[SIDE] / poisson(SIDE)[SIDE] >= 1 - _ALPHA)

    return bisect_left(range(SIDE), True, key=is_enough)


def _direction(
    matrix: Bytes, width: int, is_iid: bool, progress: Callable[[float], None]
) -> Direction:
    largest, data = [int(np.bincount(line).max()) for line in matrix], matrix.tobytes()
    symbols = Symbols.literal(data)
    # Unlike an initial estimate, these are of the symbols alone, and not of their bits too.
    estimators = [sp800_90b.most_common_value] if is_iid else sp800_90b.ESTIMATORS
    found = {estimator.__name__: estimator(symbols) for estimator in estimators if symbols.k > 1}
    if not is_iid and symbols.k > 1:
        found["t_tuple"], found["lrs"], _ = sp800_90b.t_tuple_and_lrs(symbols)
    estimates = {name: one.entropy for name in sp800_90b.TITLES if (one := found.get(name))}
    tested = iid.assess(data, width, progress) if is_iid and symbols.k > 1 else None
    progress(1)
    least = min(estimates.values(), default=0.0)
    return Direction(max(largest), largest.index(max(largest)) + 1, least, estimates, tested)
