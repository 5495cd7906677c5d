import math

import numpy as np
import pytest

from bench import progress, stats


def test_median_interval_is_the_tabulated_pair_of_order_statistics():
    assert stats.median(list(range(1, 31))) == (15.5, 10, 21)


def test_mean_interval_is_students():
    assert stats.mean([1, 2, 3, 4, 5]) == pytest.approx((3, 1.0368, 4.9632), abs=1e-4)


def test_too_few_samples_give_no_interval():
    assert all(map(math.isnan, stats.median([])))
    assert math.isnan(stats.median([1, 2, 3]).low)
    assert math.isnan(stats.p95(list(range(30))).high)
    assert math.isnan(stats.overhead([2, 3], [1, 2])[0].low)


def test_overhead_interval_covers_the_truth_on_skewed_data():
    rng = np.random.default_rng(1)
    covered = 0
    for _ in range(100):
        base, slower = (list(scale * rng.lognormal(0, 0.2, 30)) for scale in (100, 130))
        ms, percent = stats.overhead(slower, base)
        covered += ms.low <= 30 <= ms.high and percent.low <= 30 <= percent.high
        assert ms.high - ms.low < 60
    assert covered >= 88


def test_holm_matches_a_worked_example():
    assert stats.holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])


def test_each_contender_takes_each_place_in_turn():
    assert "".join(progress.interleave("abc", 3, "")) == "abcbcacab"
