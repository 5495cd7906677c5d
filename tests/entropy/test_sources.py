"""The IID and restart tests, against what NIST's `ea_iid` and `ea_restart` gave."""

import json
from collections import Counter
from itertools import permutations

import numpy as np
import pytest
from scipy import stats

from entropy.sp800_90b import iid, restart
from entropy.sp800_90b.iid import permutation
from tests.entropy import sources
from tests.entropy.support import DATA, entropy_report, seeded

REFERENCE = json.loads((DATA / "sources.json").read_text())


@pytest.mark.parametrize("name", sources.IID)
def test_iid_statistics_and_outcomes_match_the_reference(name):
    (width, make), expected = sources.IID[name], REFERENCE["iid"][name]
    found = iid.assess(make().tobytes(), width)
    assert found.min_entropy == pytest.approx(expected["min_entropy"], abs=1e-9)
    for test, (statistic, freedom, p) in zip(found.tests, expected["tests"], strict=True):
        assert (test.statistic, test.freedom) == (pytest.approx(statistic, rel=1e-9), freedom)
        assert test.p_value == pytest.approx(p, abs=1e-7)
    statistics = [ranking.statistic for ranking in found.permutations]
    assert statistics == pytest.approx(expected["statistics"], rel=1e-9)
    assert found.is_iid == expected["is_iid"]
    # Shuffles differ from the reference's, so a statistic near the edge may fall either way.
    for ranking, rarer_side in zip(found.permutations, expected["rarer_side"], strict=True):
        if rarer_side == 0:
            assert ranking.outcome != "pass", ranking.name
        elif rarer_side > 5:
            assert ranking.outcome != "fail", ranking.name


@pytest.mark.parametrize("name", sources.RESTART)
def test_restart_matches_the_reference(name):
    (width, claimed, make), expected = sources.RESTART[name], REFERENCE["restart"][name]
    found = restart.assess(make().tobytes(), width, claimed)
    assert max(found.rows.largest_count, found.columns.largest_count) == expected["largest_count"]
    # The reference simulates its cutoff, from about 25 cases in the tail.
    assert found.cutoff == pytest.approx(expected["cutoff"], abs=1 + expected["cutoff"] // 400)
    assert found.failed[:1] == expected["failed"]
    assert found.min_entropy == pytest.approx(expected.get("min_entropy"), abs=1e-6)
    if "rows" in expected:
        both = (found.rows.min_entropy, found.columns.min_entropy)
        assert both == pytest.approx((expected["rows"], expected["columns"]), abs=1e-6)


def test_the_cutoff_for_fair_bits_is_the_binomial_one():
    alpha = 1 - 0.99 ** (1 / 2000)
    assert restart.cutoff(1) == stats.binom.isf(alpha / 2, 1000, 0.5)
    assert restart.cutoff(0) == 1000


def test_every_order_is_as_likely_a_shuffle():
    generator, values = np.random.SFC64(0), np.arange(4, dtype=np.uint8)
    counts = Counter(tuple(permutation._shuffle(values, generator)) for _ in range(4800))
    assert set(counts) == set(permutations(range(4)))
    assert stats.chisquare(list(counts.values())).pvalue > 0.001


def test_the_iid_command_passes_a_biased_source_and_fails_a_dependent_one():
    run = entropy_report("-", command="iid", stdin=sources.IID["bell with gaps"][1]().tobytes())
    assert run.returncode == 0
    assert b"50,001 5-bit symbols" in run.stdout
    assert b"IID, with %.6f" % REFERENCE["iid"]["bell with gaps"]["min_entropy"] in run.stdout
    text = "".join(map(str, sources.IID["sticky bits"][1]())).encode()
    run = entropy_report("-", "--json", command="iid", stdin=text)
    assert (run.returncode, json.loads(run.stdout)["symbols"]) == (1, 20_000)


def test_the_restart_command_names_the_faulty_column():
    run = entropy_report(
        "-", 6, command="restart", stdin=sources.RESTART["same start"][2]().tobytes()
    )
    assert run.returncode == 1
    assert b"1000 (in column 1)" in run.stdout


def test_restart_data_that_is_claimed_iid_is_tested_both_ways():
    data = sources.RESTART["bits"][2]().tobytes()
    run = entropy_report("-", 0.9, "--iid", "--json", command="restart", stdin=data)
    found = json.loads(run.stdout)["restart"]
    assert (run.returncode, found["min_entropy"]) == (0, 0.9)
    assert found["rows"]["iid"]["tests"] != found["columns"]["iid"]["tests"]
    assert list(found["columns"]["estimates"]) == ["most_common_value"]


@pytest.mark.parametrize(
    ("command", "args", "data", "cause"),
    [
        ("iid", [], seeded(999), "need 1,000 symbols"),
        ("iid", [], bytes(2000), "all its symbols are equal"),
        ("iid", ["--bits-per-symbol", 4], seeded(2000), "bytes of 8 bits"),
        ("restart", [7], seeded(2000), "takes exactly 1,000,000"),
        ("restart", [8.5], seeded(1_000_000), "from 0 to 8"),
        ("restart", ["nan"], seeded(1_000_000), "from 0 to 8"),
    ],
    ids=range(6),
)
def test_data_that_cannot_be_tested_gets_its_cause(command, args, data, cause):
    run = entropy_report("-", *args, command=command, stdin=data)
    assert (run.returncode, run.stdout) == (2, b"")
    assert cause in run.stderr.decode()
