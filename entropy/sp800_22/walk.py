"""Tests of the random walk that the bits trace: sections 2.13 to 2.15."""

import math

import numpy as np

from entropy import tails
from entropy._bits import count_values
from entropy.sp800_22.stream import NEAR, Finding, Stream, classify, fit_p_value


def cumulative_sums(stream: Stream) -> Finding:
    low, high, end, _ = stream.walk
    reaches = (max(high, -low), max(high - end, end - low))
    # By Doob's inequality, the bound on a walk's end also holds for its maximum.
    chance = tails.any_of(tails.normal_bound(z / math.sqrt(stream.n)) for z in reaches)
    return Finding([_reach_p_value(z, stream.n) for z in reaches], chance)


def _reach_p_value(z: int, n: int) -> float:
    def band(centre: int) -> float:
        scale = z / math.sqrt(2 * n)
        return (math.erf((centre + 1) * scale) - math.erf((centre - 1) * scale)) / 2

    c = min(n // z, int(10 * math.sqrt(n) / z) + 8)  # Bands past ten deviations are empty.
    last = int((c - 1) / 4)
    inner = sum(band(4 * k) for k in range(int((1 - c) / 4), last + 1))
    outer = sum(band(4 * k + 2) for k in range(int((-c - 3) / 4), last + 1))
    return min(1.0, max(0.0, 1 - inner + outer))


def _cycles(stream: Stream) -> tuple[int, Finding | None]:
    """Count the walk's cycles, an unfinished last one too, and say if they are too few."""
    cycles = int(np.count_nonzero(stream.walk.near == 0)) + (stream.walk.end != 0)
    least = math.ceil(max(500, 0.005 * math.sqrt(stream.n)))
    skip = Finding([], None, f"needs {least} cycles, has {cycles}")
    return cycles, skip if cycles < least else None


def random_excursions(stream: Stream) -> Finding:
    cycles, skip = _cycles(stream)
    if skip:
        return skip
    near, p_values, bounds = stream.walk.near, [], []
    for state in (*range(-4, 0), *range(1, 5)):
        zeros = near[(near == state) | (near == 0)] == 0
        ends = np.flatnonzero(np.concatenate(([True], zeros, [True])))[: cycles + 1]
        counts = classify(np.subtract(ends[1:], ends[:-1], dtype=np.int32), 1, 6)
        a = 1 / (2 * abs(state))
        shares = [1 - a, *(a * a * (1 - a) ** k for k in range(4)), a * (1 - a) ** 4]
        p_values.append(fit_p_value(counts, shares))
        for count, share in zip(counts, shares, strict=True):
            # The unfinished cycle might have ended in any class, so it gets the benefit.
            nearby = range(max(0, count - 1), min(cycles, count + 1) + 1)
            bounds.append(max(tails.stopped_binomial_bound(c, cycles, share) for c in nearby))
    return Finding(p_values, tails.any_of(bounds), parameters={"J": cycles})


def random_excursions_variant(stream: Stream) -> Finding:
    cycles, skip = _cycles(stream)
    if skip:
        return skip
    counts = count_values(stream.walk.near + NEAR, 2 * NEAR + 1)
    visits = [(abs(i - NEAR), int(count)) for i, count in enumerate(counts) if i != NEAR]
    return Finding(
        [math.erfc(abs(v - cycles) / math.sqrt(2 * cycles * (4 * x - 2))) for x, v in visits],
        tails.any_of(_visits_bound(v, cycles, 1 / (2 * x)) for x, v in visits),
        parameters={"J": cycles},
    )


def _visits_bound(visits: int, cycles: int, a: float) -> float:
    """Bound both tails of the visits to a state that a cycle reaches with chance `a`.

    Visits per cycle are geometric, far from normal. For each tilt t, exp(t·visits) over
    its expectation is a martingale in the cycles, so Ville's inequality applies.
    """
    bounds = []
    for tilt in (sign * a / 2**j for sign in (1, -1) for j in range(1, 7)):
        per_cycle = 1 - a + a * a / (math.exp(-tilt) - 1 + a)
        exponent = cycles * math.log(per_cycle) - tilt * visits
        if tilt < 0:  # The unfinished cycle adds at most one visit with chance `a` or more.
            exponent -= math.log(a) + tilt
        bounds.append(math.exp(min(0.0, exponent)))
    return tails.any_of(bounds)
