"""Ratios and verdicts, on made-up samples."""

import pytest

from bench.baselines.targets import GOALS, WORK, outcomes
from bench.baselines.view import sections
from bench.cell import Cell, Samples


def cell(work, samples, **fields):
    info = {"missing": {}, "file_system": "ext4"} | fields.pop("info", {})
    return Cell("peers", {"part": "keys", "work": work}, Samples(samples), info=info, **fields)


def judge(ours, theirs):
    (outcome,) = (o for o in outcomes([ours, theirs]) if o.ours and o.theirs)
    return round(outcome.ratio.value, 6), outcome.verdict(outcome.ratio)


@pytest.mark.parametrize(
    ("baseline", "ms", "expected"),
    [
        ("handshake", 3.5, (3.5, "met")),
        ("handshake", 1.9, (1.9, "missed")),
        ("writes", 0.8, (1.25, "met")),
        ("writes", 0.5, (2.0, "missed")),
    ],
)
def test_each_ratio_is_put_the_way_round_of_its_target(baseline, ms, expected):
    assert judge(cell("key", [1.0] * 9), cell(baseline, [ms] * 9)) == expected


@pytest.mark.parametrize(
    ("work", "ms", "expected"), [("batch", 0.005, (40.0, "met")), ("key", 0.8, (0.25, "missed"))]
)
def test_rates_are_compared_per_key(work, ms, expected):
    ours = cell(work, [2.0], series={"per_key_ms": [ms]})
    theirs = cell("kdc", [1000.0], series={"per_key_ms": [0.2]})
    assert judge(ours, theirs) == expected


def test_the_servers_cpu_for_a_sync_is_set_against_a_tickets_time():
    ours = cell("sync", [2.0], series={"server_cpu_ms": [0.1]})
    theirs = cell("kdc", [1000.0], series={"per_key_ms": [0.2]})
    assert judge(ours, theirs) == (0.5, "met")


def test_a_ratio_whose_interval_holds_the_target_says_so():
    theirs = cell("handshake", [2.0, 2.5, 3.1, 3.5, 4.0] * 2)
    assert judge(cell("key", [1.0] * 9), theirs) == (3.1, "met, within noise")


def test_no_target_is_met_with_failed_runs():
    ours = cell("key", [1.0] * 9, errors=["disk full"])
    assert judge(ours, cell("handshake", [9.0] * 9))[1] == "runs failed"


def test_a_memory_file_system_draws_a_warning():
    (section,) = sections([cell("key", [1.0], info={"file_system": "tmpfs"})])
    assert "Set TMPDIR" in section.notes[-1]
    assert not sections([cell("key", [1.0])])[0].notes


def test_every_side_of_a_goal_has_a_name():
    assert {work for goal in GOALS for work in (goal.work, goal.baseline)} == set(WORK)
