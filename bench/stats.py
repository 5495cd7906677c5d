"""Summaries and comparisons of samples. Every interval is at 95%.

Latencies are skewed, and under loss have several modes, so the median leads. Runs in one process
are more alike than runs in two, so wherever `Samples` come from enough replicates, an interval
counts the replicates as its independent observations. What too few samples cannot give is NaN.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy
from numpy.typing import NDArray

from bench.cell import Samples

CONFIDENCE = 0.95
RESAMPLES = 2000
MIN_REPLICATES = 3
MIN_SAMPLES = 6
"""With fewer, not even the least and the greatest enclose the median with that confidence."""
MIN_SAMPLES_FOR_MEAN = 10

Array = NDArray[np.float64]


class Estimate(NamedTuple):
    value: float
    low: float = math.nan
    high: float = math.nan


def quantile(samples: Sequence[float], q: float) -> Estimate:
    """A quantile. One in a tail is given only if the samples can bound it on both sides."""
    if not samples:
        return Estimate(math.nan)
    value = float(np.quantile(samples, q))
    low, high = scipy.stats.quantile_test(samples, p=q).confidence_interval(CONFIDENCE)
    if math.isnan(low) or math.isnan(high):
        return Estimate(value if q == 0.5 else math.nan)
    if groups := _replicates(samples):
        # Woodruff's method: an interval for the share below the quantile, mapped back to values.
        below = [(group < value) + (group == value) / 2 for group in groups.values()]
        margin = _t(len(groups) - 1) * _error_of_mean(below)
        low = min(low, np.quantile(samples, max(q - margin, 0), method="lower"))
        high = max(high, np.quantile(samples, min(q + margin, 1), method="higher"))
    return Estimate(value, float(low), float(high))


def median(samples: Sequence[float]) -> Estimate:
    return quantile(samples, 0.5)


def p95(samples: Sequence[float]) -> Estimate:
    return quantile(samples, 0.95)


def mean(samples: Sequence[float]) -> Estimate:
    """The mean. For a positive measure, Student's t interval is taken on its logarithm."""
    if len(samples) < MIN_SAMPLES_FOR_MEAN:
        return Estimate(float(np.mean(samples)) if samples else math.nan)
    centre = float(np.mean(samples))
    groups = list(_replicates(samples).values()) or list(np.reshape(samples, (-1, 1)))
    margin = _t(len(groups) - 1) * _error_of_mean(groups)
    if min(samples) < 0 or centre == 0:
        return Estimate(centre, centre - margin, centre + margin)
    factor = math.exp(margin / centre)
    return Estimate(centre, centre / factor, centre * factor)


def overhead(samples: Sequence[float], baseline: Sequence[float]) -> tuple[Estimate, Estimate]:
    """How far the median lies above a baseline of the same run: in its unit, and in per cent."""
    if not samples or not baseline:
        return Estimate(math.nan), Estimate(math.nan)
    absolute, percent = map(float, _gaps(np.array(samples, float), np.array(baseline, float)))
    if min(len(samples), len(baseline)) < MIN_SAMPLES:
        return Estimate(absolute), Estimate(percent)
    ours, theirs = _replicates(samples), _replicates(baseline)
    if len(shared := sorted(ours.keys() & theirs.keys())) < MIN_REPLICATES:
        low, high = _bootstrap(samples, baseline)
        return Estimate(absolute, low[0], high[0]), Estimate(percent, low[1], high[1])
    # The two took turns in each process, so pairing them cancels what the process adds to both.
    a, b = (np.array([np.median(groups[n]) for n in shared]) for groups in (ours, theirs))
    relative = Estimate(percent)
    if min(*a, *b) > 0:
        relative = _around(percent, *map(_percent, _t_interval(np.log(a / b))))
    return _around(absolute, *_t_interval(a - b)), relative


def change(before: Sequence[float], after: Sequence[float], drift: float) -> tuple[Estimate, float]:
    """How far the median moved between two runs, in per cent, and the p-value of no change.

    It is Welch's test on the logarithms of the replicates' medians. `drift` is the relative
    standard deviation of what all replicates of a run have in common, which they cannot show.
    """
    if not before or not after:
        return Estimate(math.nan), math.nan
    percent = float(_gaps(np.array(after, float), np.array(before, float))[1])
    if min(len(before), len(after)) < MIN_SAMPLES:
        return Estimate(percent), math.nan
    positive = min(*before, *after) > 0
    sides = np.array([_level(each, drift, logarithm=positive) for each in (before, after)])
    centres, estimated, given, freedoms = sides.T
    variances = estimated + given
    gap, error = centres[1] - centres[0], math.sqrt(variances.sum())
    if error == 0:
        return Estimate(percent, percent, percent), float(gap == 0)
    # The drift is given, not estimated, so it costs no degrees of freedom.
    doubt = (estimated**2 / freedoms).sum()
    freedom = variances.sum() ** 2 / doubt if doubt else math.inf
    p_value = float(2 * scipy.stats.t.sf(abs(gap) / error, freedom))
    if not positive:
        return Estimate(percent), p_value
    margin = _t(freedom) * error
    return _around(percent, _percent(gap - margin), _percent(gap + margin)), p_value


def proportion(hits: int, trials: int) -> Estimate:
    """A share in per cent, with Clopper and Pearson's exact interval."""
    if trials < MIN_SAMPLES:
        return Estimate(math.nan)
    low, high = scipy.stats.binomtest(hits, trials).proportion_ci(CONFIDENCE)
    return Estimate(100 * hits / trials, 100 * low, 100 * high)


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjust p-values so that the chance of any false finding among them stays at their level."""
    order = np.argsort(p_values)
    adjusted = np.empty(len(order))
    scaled = np.array(p_values)[order] * np.arange(len(order), 0, -1)
    adjusted[order] = np.minimum(1, np.maximum.accumulate(scaled))
    return [float(p) for p in adjusted]


def _replicates(samples: Sequence[float]) -> dict[int, Array]:
    """The samples of each replicate, or nothing if there are too few replicates."""
    groups = samples.by_replicate() if isinstance(samples, Samples) else {}
    if len(groups) < MIN_REPLICATES:
        return {}
    return {number: np.array(group, float) for number, group in groups.items()}


def _level(samples: Sequence[float], drift: float, logarithm: bool) -> list[float]:
    """A run's typical value, its estimated and its given variance, and the degrees of freedom."""
    scale = np.log if logarithm else np.asarray
    if groups := _replicates(samples):
        medians = scale([np.median(group) for group in groups.values()])
        value, variance, count = medians.mean(), medians.var(ddof=1) / len(groups), len(groups)
    else:
        value, low, high = scale(median(samples))
        variance, count = ((high - low) / (2 * _t(math.inf))) ** 2, len(samples)
    return [value, variance, (drift * (1 if logarithm else value)) ** 2, count - 1]


def _t(freedom: float) -> float:
    return float(scipy.stats.t.ppf((1 + CONFIDENCE) / 2, freedom))


def _t_interval(values: Array) -> tuple[float, float]:
    margin = _t(len(values) - 1) * values.std(ddof=1) / math.sqrt(len(values))
    return values.mean() - margin, values.mean() + margin


def _error_of_mean(groups: Sequence[Array]) -> float:
    """The standard error of the mean of all values, when only whole groups are independent."""
    sums, sizes = np.array([(group.sum(), len(group)) for group in groups]).T
    residuals = sums - sizes * sums.sum() / sizes.sum()
    return float(math.sqrt((residuals**2).sum() * len(sums) / (len(sums) - 1)) / sizes.sum())


def _percent(log_ratio: float) -> float:
    return 100 * math.expm1(min(log_ratio, 700))


def _around(value: float, low: float, high: float) -> Estimate:
    """The figure shown is of all samples together, and need not be the replicates' mean."""
    return Estimate(value, float(min(low, value)), float(max(high, value)))


def _gaps(a: Array, b: Array) -> Array:
    ours, theirs = np.median(a), np.median(b)
    return np.array([ours - theirs, 100 * (ours / np.where(theirs, theirs, np.nan) - 1)])


def _bootstrap(samples: Sequence[float], baseline: Sequence[float]) -> list[list[float]]:
    """Seeded, so that a result file always gives the same intervals."""
    rng, a, b = np.random.default_rng(0), np.array(samples, float), np.array(baseline, float)
    gaps = [_gaps(rng.choice(a, len(a)), rng.choice(b, len(b))) for _ in range(RESAMPLES)]
    tail = (1 - CONFIDENCE) / 2
    return [list(map(float, row)) for row in np.quantile(gaps, [tail, 1 - tail], axis=0)]
