"""Summaries and comparisons of samples. Every interval is at 95%.

Latencies are skewed, and under loss have several modes, so the median leads and neither its
interval nor the comparisons assume a distribution. What too few samples cannot give is NaN.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import stats

CONFIDENCE = 0.95
RESAMPLES = 2000
MIN_BOOTSTRAP_SAMPLES = 5


class Estimate(NamedTuple):
    value: float
    low: float = math.nan
    high: float = math.nan


def quantile(samples: Sequence[float], q: float) -> Estimate:
    """A quantile, with its exact interval from order statistics."""
    if not samples:
        return Estimate(math.nan)
    low, high = stats.quantile_test(samples, p=q).confidence_interval(CONFIDENCE)
    return Estimate(float(np.quantile(samples, q)), float(low), float(high))


def median(samples: Sequence[float]) -> Estimate:
    return quantile(samples, 0.5)


def p95(samples: Sequence[float]) -> Estimate:
    return quantile(samples, 0.95)


def mean(samples: Sequence[float]) -> Estimate:
    """The mean, with Student's t interval."""
    if len(samples) < 2:
        return Estimate(samples[0] if samples else math.nan)
    centre = float(np.mean(samples))
    error = np.std(samples, ddof=1) / math.sqrt(len(samples))
    margin = float(error * stats.t.ppf((1 + CONFIDENCE) / 2, len(samples) - 1))
    return Estimate(centre, centre - margin, centre + margin)


def overhead(samples: Sequence[float], baseline: Sequence[float]) -> tuple[Estimate, Estimate]:
    """How far the median lies above the baseline's: in the samples' unit, and in per cent.

    The intervals come from a seeded bootstrap, so a result file always gives the same ones.
    """
    if not samples or not baseline:
        return Estimate(math.nan), Estimate(math.nan)

    def gap(a: NDArray[np.float64], b: NDArray[np.float64], axis: int = -1) -> NDArray[np.float64]:
        ours, theirs = np.median(a, axis=axis), np.median(b, axis=axis)
        return np.array([ours - theirs, 100 * (ours / np.where(theirs, theirs, np.nan) - 1)])

    data = np.array(samples, float), np.array(baseline, float)
    values = gap(*data)
    low = high = np.full(2, np.nan)
    if min(map(len, data)) >= MIN_BOOTSTRAP_SAMPLES:
        low, high = stats.bootstrap(
            data,
            gap,
            n_resamples=RESAMPLES,
            batch=max(1, 1_000_000 // max(map(len, data))),
            confidence_level=CONFIDENCE,
            method="percentile",
            rng=np.random.default_rng(0),
        ).confidence_interval
    absolute, percent = (Estimate(*map(float, row)) for row in zip(values, low, high, strict=True))
    return absolute, percent


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjust p-values so that the chance of any false finding among them stays at their level."""
    order = np.argsort(p_values)
    adjusted = np.empty(len(order))
    scaled = np.array(p_values)[order] * np.arange(len(order), 0, -1)
    adjusted[order] = np.minimum(1, np.maximum.accumulate(scaled))
    return [float(p) for p in adjusted]
