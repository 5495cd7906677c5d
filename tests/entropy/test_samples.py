"""Eight samples of 1,000,000 bytes, against the figures of NIST's and Fourmilab's programs."""

import hashlib
from dataclasses import asdict
from functools import cache

import pytest

from entropy.report import score
from tests.entropy.support import EXPECTED, SAMPLES, sample

pytestmark = pytest.mark.parametrize("name", SAMPLES)


@cache
def scored(name):
    assert hashlib.sha256(sample(name)).hexdigest() == EXPECTED[f"{name}.bin"]["sha256"]
    return score(sample(name))


def test_every_estimator_matches_the_reference(name):
    found, expected = scored(name).assessment, EXPECTED[f"{name}.bin"]["sp800_90b"]
    for view in ("literal", "bitstring"):
        estimates = getattr(found, view)
        wanted = {key: value for key, value in expected[view].items() if value is not None}
        assert {key: e.entropy for key, e in estimates.items()} == pytest.approx(wanted, abs=1e-9)
        assert {k: e.counts for k, e in estimates.items() if e.counts} == expected["counts"][view]
    assert found.min_entropy == pytest.approx(expected["min_entropy"], abs=1e-9)
    scale = 8 if found.limited_on == "bitstring" else 1
    limit = expected[found.limited_on][found.limited_by] * scale
    assert limit == pytest.approx(expected["min_entropy"], abs=1e-9)


def test_figures_match_ent(name):
    assert asdict(scored(name).figures) == pytest.approx(EXPECTED[f"{name}.bin"]["ent"], abs=1e-6)


def test_only_the_uniform_sample_passes(name):
    assert scored(name).verdict == ("pass" if name == "uniform" else "fail")
