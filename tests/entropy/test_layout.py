"""Narrow symbols and structured keys pass only when they are declared."""

import base64
from uuid import UUID

import pytest
from cryptography.hazmat.primitives import serialization as ser
from cryptography.hazmat.primitives.asymmetric import ec, ed448, mlkem, x25519

from entropy import sp800_90b
from entropy.decode import decode
from entropy.report import score
from entropy.sample import InputError
from tests.entropy.support import seeded, seeded_keys


def symbols(width, count=24_000):
    return bytes(byte % 2**width for byte in seeded(count))


@pytest.mark.parametrize("width", range(1, 9))
def test_sound_symbols_pass_with_their_width(width):
    found = score(decode(symbols(width), bits_per_symbol=width))
    assert (found.verdict, found.size) == ("pass", 3000 * width)
    assert found.assessment.min_entropy == sp800_90b.assess(symbols(width), width).min_entropy


@pytest.mark.parametrize("width", range(1, 7))
def test_without_their_width_the_layout_is_named(width):
    with pytest.raises(InputError, match=f"one {width}-bit symbol.*--bits-per-symbol {width}"):
        decode(symbols(width))
    assert score(decode(symbols(width), bits_per_symbol=8)).verdict == "fail"


@pytest.mark.parametrize("bit", range(8))
@pytest.mark.parametrize("value", [0, 1])
def test_a_stuck_bit_fails(bit, value):
    found = score(decode(bytes(b & ~(1 << bit) | value << bit for b in seeded(4000))))
    assert found.verdict == "fail"
    assert ("--bits-per-symbol 7" in found.notes[0]) == ((bit, value) == (7, 0))


def test_faulty_symbols_fail_with_or_without_their_width():
    stuck = bytes(symbol | 2 for symbol in symbols(4))
    assert score(decode(stuck, bits_per_symbol=4)).verdict == "fail"
    assert "--bits-per-symbol 4" in score(decode(stuck)).notes[0]
    repeated = symbols(1) + symbols(1)[1001:1201]
    found = score(decode(repeated, bits_per_symbol=1)).to_json()
    (test,) = (test for test in found["tests"] if test["outcome"] == "fail")
    assert test["places"][1]["offset"] == pytest.approx(24_000, abs=10)


def test_a_symbol_wider_than_declared_is_refused():
    with pytest.raises(InputError, match="bytes of 2 bits"):
        decode(symbols(1) + b"\x02", bits_per_symbol=1)


def point(seed, form):
    key = ec.derive_private_key(int.from_bytes(seed), ec.SECP256R1()).public_key()
    return key.public_bytes(ser.Encoding.X962, form)


def raw_public(make):
    return lambda seed: make(seed).public_key().public_bytes_raw()


MAKERS = [
    ("x25519-public", 32, raw_public(x25519.X25519PrivateKey.from_private_bytes)),
    ("x25519-private", 32, lambda k: bytes([k[0] & 248, *k[1:31], k[31] & 127 | 64])),
    ("x448-private", 56, lambda k: bytes([k[0] & 252, *k[1:55], k[55] | 128])),
    ("ed448-public", 57, raw_public(ed448.Ed448PrivateKey.from_private_bytes)),
    ("ec-public", 32, lambda seed: point(seed, ser.PublicFormat.UncompressedPoint)),
    ("ec-public", 32, lambda seed: point(seed, ser.PublicFormat.CompressedPoint)),
    ("ml-kem-public", 64, raw_public(mlkem.MLKEM768PrivateKey.from_seed_bytes)),
    ("uuid4", 16, lambda seed: UUID(bytes=seed, version=4).bytes),
    ("des", 24, lambda seed: bytes(byte ^ (~byte.bit_count() & 1) for byte in seed)),
]


def saved(keys):
    return b"".join(base64.b64encode(key) + b"\n" for key in keys)


@pytest.mark.parametrize(("name", "size", "make"), MAKERS, ids=[maker[0] for maker in MAKERS])
def test_a_type_is_suggested_and_passes_only_when_declared(name, size, make):
    keys = [make(seed) for seed in seeded_keys(200 if size < 64 else 20, size)]
    for content in (saved(keys), b"".join(keys)):
        guessed = score(decode(content))
        assert guessed.verdict == "inconclusive"
        assert f"--key-type {name}" in guessed.notes[0]
    assert score(decode(saved(keys), key_type=name)).verdict == "pass"
    assert score(decode(saved(keys), key_type="symmetric")).verdict == "fail"
    for key_type in (None, name):
        assert score(decode(saved([*keys, keys[3]]), key_type=key_type)).verdict == "fail"


def test_a_stuck_top_bit_is_not_taken_for_x25519():
    found = score(decode(saved(key[:31] + bytes([key[31] & 127]) for key in seeded_keys(200))))
    assert found.verdict == "fail"
    assert not any("x25519" in note for note in found.notes)


def test_a_type_that_a_fault_could_mimic_is_named_beside_the_fail():
    content = saved(bytes([k[0] | 128, *k[1:-1], k[-1] | 1]) for k in seeded_keys(100, 256))
    found = score(decode(content))
    assert found.verdict == "fail"
    assert "--key-type rsa-modulus" in found.notes[0]
    assert score(decode(content, key_type="rsa-modulus")).verdict == "pass"


def test_keys_of_the_wrong_size_for_their_type_are_refused():
    with pytest.raises(InputError, match="48 bytes where a key of type x25519-public has 32"):
        decode(saved(seeded_keys(4, 48)), key_type="x25519-public")
