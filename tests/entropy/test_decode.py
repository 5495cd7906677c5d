import base64
import json
import textwrap

import pytest
from cryptography.hazmat.primitives import serialization as ser
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, mlkem, rsa, x25519
from hypothesis import given
from hypothesis import strategies as st

from entropy.decode import decode
from entropy.report import score
from entropy.sample import InputError
from tests.entropy.support import seeded, seeded_keys

KEYS = seeded_keys(9)
DATA = b"".join(KEYS)


def b64(key):
    return base64.b64encode(key).decode()


def bits(key):
    return "".join(f"{byte:08b}" for byte in key)


def lines(encode, keys=KEYS):
    return "".join(encode(key) + "\n" for key in keys)


def session(key, **options):
    return json.dumps({"key_id": "1", "key": b64(key), "peer": "bob"}, **options)


def armour(key, label="SECRET"):
    return f"-----BEGIN {label}-----\n{textwrap.fill(b64(key), 64)}\n-----END {label}-----"


def private_pem(key):
    return key.private_bytes(ser.Encoding.PEM, ser.PrivateFormat.PKCS8, ser.NoEncryption())


def public_pem(key):
    return key.public_key().public_bytes(ser.Encoding.PEM, ser.PublicFormat.SubjectPublicKeyInfo)


KEY_FILES = {
    "bits": ("bits", lines(bits)),
    "spaced bits": ("bits", lines(lambda key: " ".join(f"0b{byte:08b}" for byte in key))),
    "hex": ("hex", lines(bytes.hex)),
    "upper hex": ("hex", lines(lambda key: "0x" + key.hex().upper())),
    "colons": ("hex", lines(lambda key: key.hex(":"))),
    "dashes": ("hex", lines(lambda key: key.hex("-", 4))),
    "C array": ("hex", lines(lambda key: "".join(f"0x{byte:02x}, " for byte in key))),
    "quoted": ("hex", lines(lambda key: f'"{key.hex()}",')),
    "comments": ("hex", "# clés\n\n" + lines(lambda key: f"  {key.hex()}\t\n")),
    "one line of keys": ("hex", " ".join(key.hex() for key in KEYS)),
    "base64": ("base64", lines(b64)),
    "base64url": ("base64", lines(lambda key: base64.urlsafe_b64encode(key).decode().rstrip("="))),
    "sessions": ("json", lines(session)),
    "indented sessions": ("json", lines(lambda key: session(key, indent=2))),
    "array of sessions": ("json", f"[{','.join(map(session, KEYS))}]"),
    "array of hex": ("json", json.dumps([key.hex() for key in KEYS])),
    "pem": ("pem", lines(armour)),
}


@pytest.mark.parametrize("name", KEY_FILES)
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_the_same_keys_come_out_however_they_were_saved(name, encoding, newline):
    format, text = KEY_FILES[name]
    sample = decode(text.replace("\n", newline).encode(encoding))
    assert (sample.format, sample.data, sample.key_sizes) == (format, DATA, 32)


@pytest.mark.parametrize("encode", [bits, bytes.hex, b64])
@given(size=st.integers(16, 400), width=st.integers(1, 100))
def test_one_string_may_be_wrapped_at_any_width(encode, size, width):
    data = seeded(size, size)
    assert decode(textwrap.fill(encode(data), width).encode()).data == data


@pytest.mark.parametrize("encode", [bits, bytes.hex, b64])
def test_keys_may_differ_in_size(encode):
    keys = [seeded(size, size) for size in (32, 16, 64, 32)]
    sample = decode(lines(encode, keys).encode())
    assert (sample.data, sample.key_sizes) == (b"".join(keys), [32, 16, 64, 32])


@pytest.mark.parametrize("start", [b"", b"\xff\xfe", b"\xef\xbb\xbf", b"\0\0", b"{", b"#"])
def test_raw_bytes_are_taken_whole_whatever_they_start_with(start):
    for seed in range(200):
        data = start + seeded(16 + seed % 17, seed) + b"\n"
        assert decode(data).data == data


def test_the_narrowest_format_wins_unless_overridden():
    text = b"01" * 16
    sizes = [len(decode(text, format).data) for format in (None, "hex", "base64", "raw")]
    assert sizes == [4, 16, 24, 32]
    assert decode(b"ab" * 16).format == "hex"


@pytest.mark.parametrize("encode", [bytes.hex, b64])
@pytest.mark.parametrize("size", [32, 48])
def test_a_key_of_zeros_is_scored_and_not_taken_for_another_format(encode, size):
    keys = [*seeded_keys(3, size), bytes(size), (1).to_bytes(size)]
    assert decode(lines(encode, keys).encode()).data == b"".join(keys)


def test_spare_bits_are_left_out_with_a_note():
    sample = decode(bits(DATA).encode() + b"101")
    assert sample.data == DATA
    assert "last 3 bits" in sample.notes[0]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no data"),
        (" \n# nothing\n", "no data"),
        (lines(bytes.hex) + lines(b64), "line 1 looks like hex, but line 10 is not"),
        (lines(b64) + KEYS[0].hex(), "line 10 looks like hex, but line 1 is not"),
        (lines(bytes.hex) + lines(bits), "line 10 looks like bits"),
        (KEYS[0].hex()[:-1] + "O", "line 1 is hex but for a few"),
        (KEYS[0].hex()[:-1], "line 1 is not a whole key in hex"),
        (KEYS[0].hex()[1:] + "\n" + lines(bytes.hex), "line 1 is not a whole key in hex"),
        (lines(bytes.hex) + KEYS[0].hex()[:40] + "…", "line 10 has a character"),
        ("keys\n" + lines(b64), "line 1 is not a whole key in base64"),
        (lines(lambda key: "17," + key.hex()), "line 1 has several columns"),
        (f"Key for Alice (do not share) = {b64(KEYS[0])}", "line 1 has a character"),
        (" ".join(map(str, DATA)), "line 1 has several columns"),
        ("00000000: " + KEYS[0][:16].hex(" ", 2) + "  ..k.", "line 1 has a character"),
        ("```\n" + lines(session), "line 1 is not valid JSON"),
        (lines(session) + "Done\n", "line 10 is not valid JSON"),
        ('{"error": "no such peer"}', 'item 1 has no "key"'),
        (json.dumps({"key": KEYS[0].hex()}), "looks like hex"),
        ('{"a":' * 100_000, "nested too deeply"),
        (armour(DATA)[:-30], "no matching BEGIN and END"),
        (armour(DATA, "ENCRYPTED PRIVATE KEY"), "is encrypted"),
        (armour(DATA) + "\n" + lines(bytes.hex), "mixes PEM"),
    ],
    ids=lambda value: value[:12],
)
def test_an_ambiguous_file_gets_its_cause_and_is_not_quoted(text, cause):
    with pytest.raises(InputError, match=cause) as raised:
        decode(text.encode())
    assert not any(
        form(key)[4:12] in str(raised.value) for key in KEYS for form in (bytes.hex, b64)
    )


@pytest.mark.parametrize("text", [b"Some words, and not a key.\n", b"*" * 1000, b"{" * 1000])
def test_text_that_nothing_else_fits_is_raw_and_says_so(text):
    sample = decode(text)
    assert (sample.format, sample.data) == ("raw", text)
    assert "no key encoding" in sample.notes[0]


def test_text_among_raw_bytes_is_refused():
    with pytest.raises(InputError, match="mixes binary data"):
        decode(DATA + lines(bytes.hex).encode())


def test_key_size_must_divide_the_data():
    assert decode(DATA, key_size=16).key_sizes == 16
    with pytest.raises(InputError, match="not a whole number of 7-byte keys"):
        decode(DATA, key_size=7)


@given(st.text('01aAfgx=+-_ ,\n"#[]{}\\', max_size=80), st.sampled_from([None, "hex", "base64"]))
def test_any_text_is_decoded_or_refused(text, format):
    try:
        sample = decode(text.encode(), format)
    except InputError:
        return
    sizes = sample.key_sizes or len(sample.data)
    assert len(sample.data) % (sizes if isinstance(sizes, int) else sum(sizes)) == 0


def test_asn1_framing_is_not_scored():
    content = b"".join(private_pem(ed25519.Ed25519PrivateKey.from_private_bytes(k)) for k in KEYS)
    assert decode(content).data == DATA


def test_rsa_is_scored_by_its_primes_or_modulus():
    key = rsa.generate_private_key(65537, 2048)
    assert decode(private_pem(key)).data[:128] == key.private_numbers().p.to_bytes(128)
    assert decode(public_pem(key)).data == key.public_key().public_numbers().n.to_bytes(256)


@pytest.mark.parametrize(
    ("make", "size"),
    [
        (x25519.X25519PrivateKey.from_private_bytes, 32),
        (mlkem.MLKEM768PrivateKey.from_seed_bytes, 64),
        (lambda seed: ec.derive_private_key(int.from_bytes(seed) >> 7, ec.SECP521R1()), 66),
    ],
)
def test_sound_public_keys_pass_in_spite_of_their_structure(make, size):
    pems = [public_pem(make(seed)) for seed in seeded_keys(120, size)]
    sample = decode(b"".join(pems))
    assert score(sample).verdict == "pass"
    assert score(decode(sample.data, "raw", sample.key_sizes)).verdict == "fail"
    assert score(decode(b"".join(pems + pems[:1]))).verdict == "fail"
