"""Tail probabilities.

The `*_bound` functions are Chernoff bounds. Unlike a normal or χ² approximation, they
never understate a probability, however far out the tail, so a verdict can rest on them.
"""

import math
from collections.abc import Iterable


def chi_square(statistic: float, freedom: int) -> float:
    """Return P(χ² ≥ statistic).

    Whole degrees of freedom make this a finite sum. Importing SciPy for it would take
    longer than the rest of a report on one key.
    """
    x, top = statistic / 2, freedom / 2 - 1
    if x <= 0:
        return 1.0
    # Terms more than ten standard deviations from the largest add nothing.
    peak, reach = int(min(top, x)), int(10 * math.sqrt(freedom / 2)) + 40
    half = freedom % 2 / 2
    powers = (j + half for j in range(max(0, peak - reach), min(freedom // 2, peak + reach)))
    total = math.fsum(math.exp(j * math.log(x) - x - math.lgamma(j + 1)) for j in powers)
    return min(1.0, total + (math.erfc(math.sqrt(x)) if half else 0.0))


def any_of(bounds: Iterable[float]) -> float:
    """Allow for having picked the least of several p-values (Bonferroni)."""
    values = list(bounds)
    return min(1.0, min(values) * len(values))


def normal_bound(z: float) -> float:
    """Bound both tails of a normal or sub-Gaussian variable, z deviations out."""
    return min(1.0, 2 * math.exp(-z * z / 2))


def chi_square_bound(statistic: float, freedom: int) -> float:
    """Bound the tail of χ² on the side where the statistic lies."""
    ratio = statistic / freedom
    return math.exp(freedom / 2 * (math.log(ratio) + 1 - ratio)) if ratio > 0 else 0.0


def high_chi_square_bound(statistic: float, freedom: int) -> float:
    """Bound P(χ² ≥ statistic)."""
    return chi_square_bound(max(statistic, freedom), freedom)


def binomial_bound(count: int, trials: int, chance: float) -> float:
    """Bound both tails of a binomial count."""
    exponent = _deviance(count, trials * chance) + _deviance(trials - count, trials * (1 - chance))
    return min(1.0, 2 * math.exp(-exponent))


def poisson_bound(count: int, mean: float) -> float:
    """Bound both tails of any sum of independent yes-or-no events with this mean."""
    return min(1.0, 2 * math.exp(-_deviance(count, mean)))


def stopped_binomial_bound(count: int, trials: int, chance: float) -> float:
    """Bound both tails of a count whose number of trials depended on the outcomes.

    The likelihood ratio of a Jeffreys mixture is a martingale, so Ville's inequality holds
    at any stopping time.
    """
    rest = trials - count
    mixture = math.lgamma(count + 0.5) + math.lgamma(rest + 0.5) - math.lgamma(trials + 1)
    null = count * math.log(chance) + rest * math.log1p(-chance)
    return math.exp(min(0.0, null - mixture + math.log(math.pi)))


def _deviance(count: int, mean: float) -> float:
    return mean - count + (count * (math.log(count) - math.log(mean)) if count else 0.0)
