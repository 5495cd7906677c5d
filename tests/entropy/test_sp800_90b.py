import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from entropy import _jit, sp800_90b
from entropy.sp800_90b import Symbols, assess
from entropy.sp800_90b.sequence import upper_bound
from tests.entropy import plain_90b
from tests.entropy.support import seeded


@st.composite
def repetitive(draw):
    """Few symbols and repeated pieces, which is where ties and long repeats arise."""
    symbols = st.integers(0, draw(st.sampled_from([1, 1, 2, 4, 255])))
    pieces = st.tuples(st.lists(symbols, min_size=1, max_size=20), st.integers(1, 12))
    body = b"".join(bytes(p) * n for p, n in draw(st.lists(pieces, min_size=1, max_size=6)))
    return body + bytes([0, 1] * 10)


@pytest.fixture(params=["interpreted", "compiled"], scope="module")
def either_form(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "compiled":
            patch.setattr(_jit, "INTERPRET_UP_TO_BITS", 0)
        else:
            patch.setattr(_jit.Kernel, "for_bits", lambda kernel, bits: kernel._interpret)
        yield


@pytest.mark.usefixtures("either_form")
@pytest.mark.parametrize("name", ["lag", "multi_mmc", "lz78y"])
@settings(max_examples=80)
@given(data=repetitive())
def test_predictors_agree_with_the_plain_algorithm(name, data):
    assert getattr(sp800_90b, name)(Symbols.literal(data)).counts == getattr(plain_90b, name)(data)


@pytest.mark.usefixtures("either_form")
@pytest.mark.parametrize("alphabet", [2, 3, 40])
def test_multi_mcw_agrees_with_the_plain_algorithm(alphabet):
    data = bytes(byte % alphabet for byte in seeded(4500, alphabet))
    assert sp800_90b.multi_mcw(Symbols.literal(data)).counts == plain_90b.multi_mcw(data)


@pytest.mark.usefixtures("either_form")
@settings(max_examples=80)
@given(
    data=repetitive() | st.lists(st.integers(0, 1), max_size=90).map(lambda b: bytes([0, 1, *b]))
)
def test_repeats_agree_with_counting_substrings(data):
    *estimates, longest = sp800_90b.t_tuple_and_lrs(Symbols.literal(data))
    *chances, v = plain_90b.repeats(data)
    assert longest == v
    assert [estimate and estimate.entropy for estimate in estimates] == [
        p and pytest.approx(-math.log2(upper_bound(p, len(data))), abs=1e-7) for p in chances
    ]


def test_constant_data_has_no_entropy():
    found = assess(b"\x5a" * 5000)
    assert (found.min_entropy, found.limited_by, found.literal) == (0, None, {})


def test_two_values_are_scored_as_bits_whatever_they_are():
    bits = bytes(byte & 1 for byte in seeded(8000))
    found = assess(bits.replace(b"\x01", b"\xf0"))
    assert found.literal == assess(bits).literal
    assert list(found.literal) == list(sp800_90b.TITLES)
    assert not found.bitstring


def test_width_is_that_of_the_largest_byte_unless_given():
    nibbles = bytes(byte & 15 for byte in seeded(2000))
    assert assess(nibbles).width == 4
    assert assess(nibbles).bitstring["markov"].entropy > 0.9
    assert assess(nibbles, 8).bitstring["markov"].entropy < 0.5
    with pytest.raises(ValueError, match="from 4 to 8"):
        assess(nibbles, 3)
