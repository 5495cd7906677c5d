import hashlib
import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from entropy import sp800_22
from entropy.sp800_22 import algebra, patterns
from entropy.sp800_22.stream import Stream
from tests.entropy.support import DATA, named, seeded

REFERENCE = json.loads((DATA / "sts-e.json").read_text())
STS_NAMES = (
    "Frequency BlockFrequency Runs LongestRun Rank FFT NonOverlappingTemplate "
    "OverlappingTemplate Universal LinearComplexity Serial ApproximateEntropy CumulativeSums "
    "RandomExcursions RandomExcursionsVariant"
)


def bits_of_e():
    def series(a, b):  # Σ a!/k! for a < k ≤ b, as a fraction.
        if b - a == 1:
            return 1, b
        (p, q), (r, s) = series(a, (a + b) // 2), series((a + b) // 2, b)
        return p * s + r, q * s

    p, q = series(0, 68_500)
    return (((p + q) << 999_998) // q).to_bytes(125_000)


def test_all_188_p_values_of_e_match_the_reference():
    e = bits_of_e()
    assert hashlib.sha256(e).hexdigest() == REFERENCE["input"]["sha256"]
    checks = sp800_22.run(e)
    for name, check in zip(STS_NAMES.split(), checks, strict=True):
        assert check.p_values == pytest.approx(REFERENCE["p_values"][name], abs=1e-6), name
    assert sum(len(check.p_values) for check in checks) == 188


def test_a_test_that_needs_more_data_is_skipped_by_name():
    assert named(sp800_22.run(seeded(4863)), "Rank").detail == "needs 4,864 bytes"
    assert named(sp800_22.run(seeded(4863)), "Rank").chance is None
    assert named(sp800_22.run(seeded(4864)), "Rank").p_values


def test_every_test_can_fail():
    checks = sp800_22.run(b"\x55" * 100_000 + b"\x57" * 25_000)
    assert [check.name for check in checks if check.chance > 1e-9] == []


@pytest.mark.parametrize("size", [125, 127, 128, 1009, 1125, 4096])
def test_spectral_count_equals_that_of_one_long_transform(size):
    for data in (seeded(size), b"\xff" * 30 + seeded(size - 30), b"\x55" * 30 + seeded(size - 30)):
        bits = Stream(data).bits(0, 8 * size)
        peaks = np.abs(np.fft.rfft(bits * 2.0 - 1))[: len(bits) // 2]
        power = 2.995732274 * len(bits)
        assert algebra._count_low_peaks(bits, power) == np.count_nonzero(peaks**2 < power)


def test_spectral_says_when_it_leaves_out_an_awkward_tail():
    assert sp800_22.run_test("Spectral", Stream(seeded(250_007))).parameters == {"n": 2_000_000}


@given(st.integers(1, 40), st.integers(1, 40))
def test_linear_complexity_of_a_lone_one_is_its_position(position, after):
    block = np.zeros((1, position + after), np.uint8)
    block[0, position - 1] = 1
    assert algebra.berlekamp_massey(block).tolist() == [position]


def test_exact_overlap_probabilities_are_the_corrected_ones():
    corrected = [0.364091, 0.185659, 0.139381, 0.100571, 0.0704323, 0.139865]
    assert patterns.overlapping_shares() == pytest.approx(corrected, abs=1e-6)
    assert math.fsum(patterns.overlapping_shares()) == pytest.approx(1)
