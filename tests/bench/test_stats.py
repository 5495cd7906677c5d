import math

import numpy as np
import pytest

from bench import compare, stats
from bench.cell import Cell, Samples


def test_median_interval_is_the_tabulated_pair_of_order_statistics():
    assert stats.median(list(range(1, 31))) == (15.5, 10, 21)


def test_mean_interval_is_students_for_a_measure_with_a_sign():
    assert stats.mean(list(range(-4, 6))) == pytest.approx((0.5, -1.6659, 2.6659), abs=1e-4)


def test_one_slow_run_does_not_send_an_interval_below_zero():
    estimate = stats.mean([100] * 11 + [30_000])
    assert 0 < estimate.low < estimate.value < estimate.high


def test_too_few_samples_give_no_interval_and_no_tail():
    assert all(map(math.isnan, stats.median([])))
    assert math.isnan(stats.median([1, 2, 3, 4, 5]).low)
    assert math.isnan(stats.mean([100, 200, 4500]).low)
    assert math.isnan(stats.overhead([2, 3], [1, 2])[0].low)
    assert all(map(math.isnan, stats.p95(list(range(71)))))
    assert not any(map(math.isnan, stats.p95(list(range(72)))))


def drifting(rng, scale=100, drift=None, replicates=5):
    """Thirty runs, where each process is off by 10% and each run by 5% more."""
    drift = rng.lognormal(0, 0.1, replicates) if drift is None else drift
    runs = scale * drift[:, None] * rng.lognormal(0, 0.05, (replicates, 30 // replicates))
    return Samples(runs.flatten().tolist(), [30 // replicates] * replicates)


@pytest.mark.parametrize(("statistic", "truth"), [(stats.median, 100), (stats.mean, 100.63)])
def test_intervals_cover_the_truth_although_processes_drift(statistic, truth):
    rng = np.random.default_rng(2)
    cells = [drifting(rng) for _ in range(300)]

    def coverage(estimates):
        return np.mean([each.low <= truth <= each.high for each in estimates])

    assert 0.92 <= coverage(map(statistic, cells)) <= 0.995
    assert coverage(statistic(list(cell)) for cell in cells) < 0.75


def test_overhead_cancels_the_drift_that_two_cells_share():
    rng, covered = np.random.default_rng(3), 0
    for _ in range(200):
        drift = rng.lognormal(0, 0.3, 5)
        percent = stats.overhead(drifting(rng, 130, drift), drifting(rng, 100, drift))[1]
        covered += percent.low <= 30 <= percent.high
        assert percent.low > 10
    assert covered >= 184


@pytest.mark.parametrize("cells", [1, 6])
def test_compare_raises_few_false_alarms_although_runs_drift(cells):
    rng = np.random.default_rng(4)

    def alarms(scale, trials):
        def cell(scale):
            whole_run = rng.lognormal(0, 0.1)
            return Cell("run", {}, drifting(rng, scale * whole_run))

        found = (
            compare.differences([(cell(100), cell(scale)) for _ in range(cells)], None, 0)
            for _ in range(trials)
        )
        return np.mean([any(each.real for each in differences) for differences in found])

    assert alarms(100, 200) <= 0.08
    assert alarms(200, 20) >= 0.9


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
