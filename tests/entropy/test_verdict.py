import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from entropy import keyset, tails
from entropy.decode import decode
from entropy.report import score
from entropy.sample import Sample
from entropy.verdict import FALSE_FAILURE_BUDGET, Check, Place, judge
from tests.entropy import false_failures
from tests.entropy.support import named, seeded, seeded_keys


@pytest.mark.parametrize(("size", "trials"), [(32, 200), (3200, 200), (128_000, 12)])
def test_ideal_data_does_not_fail(size, trials):
    failures, below = false_failures.run(size, trials)
    assert failures == 0
    assert max(below[0.01].values(), default=0) <= stats.binom.isf(0.001, trials, 0.01)


def test_the_threshold_allows_for_the_number_of_tests():
    suspect = Check("suspect", FALSE_FAILURE_BUDGET / 5)
    assert judge([suspect], 10_000) == "fail"
    assert judge([suspect, *[Check("sound", 1.0)] * 9], 10_000) == "pass"


@given(st.integers(1, 40_000), st.floats(0.01, 4))
def test_chi_square_tail_equals_scipy(freedom, ratio):
    exact = stats.chi2.sf(ratio * freedom, freedom)
    assert tails.chi_square(ratio * freedom, freedom) == pytest.approx(exact, rel=1e-8, abs=1e-280)
    assert tails.high_chi_square_bound(ratio * freedom, freedom) >= exact * (1 - 1e-9)


@pytest.mark.parametrize("bound", [tails.binomial_bound, tails.stopped_binomial_bound])
@pytest.mark.parametrize(("trials", "chance"), [(5, 0.5), (38, 0.13), (900, 1 / 256), (2000, 0.79)])
def test_a_bound_falls_below_a_level_no_more_often_than_that_level(bound, trials, chance):
    bounds = np.array([bound(count, trials, chance) for count in range(trials + 1)])
    weights = stats.binom.pmf(range(trials + 1), trials, chance)
    assert bounds.min() < 0.2
    for level in (0.1, 1e-3, 1e-5, 1e-9):
        assert weights[bounds <= level].sum() <= level


@settings(max_examples=60)
@given(st.binary(min_size=1, max_size=200))
def test_any_short_input_is_scored_and_never_passes(data):
    found = score(data)
    assert found.verdict != "pass"
    assert 0 <= found.assessment.min_entropy <= 8


def test_one_short_key_is_inconclusive_unless_it_is_plainly_broken():
    assert score(seeded(32)).verdict == "inconclusive"
    assert score(bytes(32)).verdict == "fail"


def test_one_duplicate_among_long_keys_fails():
    keys = seeded_keys(300)
    assert score(Sample.of_keys(keys)).verdict == "pass"
    found = score(Sample.of_keys([*keys, keys[7]])).to_json()
    assert found["keys"]["duplicates"] == 1
    assert "Duplicate keys" in found["failed"]


def test_duplicates_that_chance_explains_do_not_fail():
    found, checks = keyset.examine(Sample(seeded(40_000), key_sizes=2))
    assert found.duplicates == pytest.approx(found.expected_duplicates, rel=0.1)
    assert named(checks, "Duplicate keys").chance > 0.01


def test_keys_that_only_share_a_start_are_not_duplicates():
    keys = [bytes(8) + key for key in seeded_keys(50, 8)] + [bytes(16), bytes(15), bytes(15)]
    sample = Sample.of_keys(keys)
    assert keyset.examine(sample)[0].duplicates == 1


def test_one_stuck_bit_fails_and_is_located():
    keys = [key[:9] + bytes([key[9] | 0x20]) + key[10:] for key in seeded_keys(100)]
    found = score(Sample.of_keys(keys))
    assert found.to_json()["failed"] == ["Bit positions"]
    assert "bit 74," in named(found.checks["keys"], "Bit positions").detail


def test_a_repeat_and_a_duplicate_have_their_places():
    data = bytearray(seeded(20_000))
    data[15_000:15_100] = data[3000:3100]
    repeat = named(score(data).checks["SP 800-90B"], "Longest repeat")
    assert (repeat.detail, repeat.places) == ("100 bytes", (Place(3000), Place(15_000)))

    keys = seeded_keys(100)
    keys[66] = keys[40]
    content = "# keys\n" + "".join(key.hex() + "\n" for key in keys)
    duplicate = named(score(decode(content.encode())).checks["keys"], "Duplicate keys")
    assert duplicate.places == (Place(1280, key=41, line=42), Place(2112, key=67, line=68))


@pytest.mark.parametrize("suffix_bits", [10 << 20, 50_000])
def test_a_repeat_that_is_shifted_by_some_bits_fails(suffix_bits, monkeypatch):
    monkeypatch.setattr("entropy.sp800_90b.repeats.SUFFIX_BITS", suffix_bits)
    data = bytearray(seeded(20_000))
    data[15_000:15_021] = (int.from_bytes(data[3000:3020]) << 3).to_bytes(21)
    found = score(data)
    assert found.to_json()["failed"] == ["Longest repeat"]
    assert [at.offset for at in found.checks["SP 800-90B"][0].places] == [
        pytest.approx(3000, abs=1),
        pytest.approx(15_000, abs=1),
    ]


def test_a_short_stretch_with_a_stuck_bit_fails_and_is_located():
    data = bytearray(seeded(200_000))
    data[150_000:150_260] = bytes(byte & 0x7F for byte in data[150_000:150_260])
    found = score(data)
    assert found.to_json()["failed"] == ["Local bias"]
    assert "bit 0x80" in found.checks["blocks"][0].detail
    assert 150_000 <= found.checks["blocks"][0].places[0].offset < 150_260
