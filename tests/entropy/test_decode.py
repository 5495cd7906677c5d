import base64
import gzip
import json
import string
import textwrap
from uuid import UUID

import pytest
from hypothesis import given
from hypothesis import strategies as st

from entropy import store
from entropy.decode import decode, documents
from entropy.decode import text as blocks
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


def url(key):
    return base64.urlsafe_b64encode(key).decode().rstrip("=")


def uuid(key):
    return str(UUID(bytes=key[::-2], version=4))


def key_log(key):
    return f"SERVER_TRAFFIC_SECRET_0 {'5a' * 32} {key.hex()}"


def armour(key, label="SECRET"):
    return f"-----BEGIN {label}-----\n{textwrap.fill(b64(key), 64)}\n-----END {label}-----"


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
    "Python list": ("hex", repr([key.hex() for key in KEYS])),
    "words of 64 bits": ("hex", lines(lambda key: f'"{key.hex(" ", 8)}",')),
    "uneven words": ("hex", lines(lambda key: key.hex(" ", -10))),
    "base32": ("base32", lines(lambda key: base64.b32encode(key).decode())),
    "bare base32": ("base32", lines(lambda key: base64.b32encode(key).decode().lower()[:52])),
    "decimal": ("decimal", lines(lambda key: str(int.from_bytes(key)))),
    "heading": ("csv", "keys\n" + lines(b64)),
    "csv": ("csv", "id,key\n" + lines(lambda key: f"{key[0]},{key.hex()}")),
    "csv, no heading": ("csv", lines(lambda key: f"{key[0]},{b64(key)},ok")),
    "csv with long ids": ("csv", "key_id,Key\n" + lines(lambda k: f"{uuid(k)},{k.hex()}")),
    "spreadsheet": (
        "csv",
        "Key export;;\n;;\nname;secret;note\n"
        + lines(lambda key: f'"Smith; J";{b64(key)};"1,5\nmore"\n;;'),
    ),
    "decimal commas": ("csv", "key;weight\n" + lines(lambda k: f"{k.hex()};{k[0]},{k[1]}")),
    "other scripts": ("csv", "имя,key\n" + lines(lambda k: f"{'устройство' * 3},{k.hex()}")),
    "joined tables": ("csv", lines(lambda key: f"name\tkey\nbob\t{key.hex(':')}")),
    "aligned": ("csv", lines(lambda key: f"{key[0]:<5} 2027-01-04 10:00:00  {key.hex()}")),
    "settings": ("csv", lines(lambda key: f"KEY_{key[0]}={b64(key)}")),
    "labelled": ("csv", lines(lambda key: f"Key for Alice (do not share) = {b64(key)}")),
    "SKIP": ("json", lines(lambda k: json.dumps({"keyId": k[::-2].hex(), "key": k.hex()}))),
    "SKIP's entropy": ("json", lines(lambda k: json.dumps({"randomStr": k.hex(), "n": 256}))),
    "ETSI 014": ("json", json.dumps({"keys": [{"key_ID": uuid(k), "key": b64(k)} for k in KEYS]})),
    "nested": ("json", json.dumps({"data": [{"n": 1, "v": {"secret": b64(k)}} for k in KEYS]})),
    "by name": ("json", json.dumps({f"device {i}": key.hex() for i, key in enumerate(KEYS)})),
    "escaped": ("json", lines(session).replace("/", "\\/")),
    "JWK": ("json", json.dumps({"keys": [{"kty": "oct", "kid": "1", "k": url(k)} for k in KEYS]})),
    "key log": ("keylog", "# SSL/TLS secrets log file\n" + lines(key_log)),
    "key log of both ends": ("keylog", lines(lambda key: f"{key_log(key)}\n{key_log(key)}")),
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
    assert (sample.data, list(sample.key_sizes)) == (b"".join(keys), [32, 16, 64, 32])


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
    ("content", "cause"),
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
        ("00000000: " + KEYS[0][:16].hex(" ", 2) + "  ..k.", "line 1 has a character"),
        ("```\n" + lines(session), "line 1 is not valid JSON"),
        (lines(session) + "Done\n", "line 10 is not valid JSON"),
        ('{"error": "no such peer"}', "no field of its JSON looks like a key"),
        (lines(session) + '{"error": "no such peer"}', 'line 10 has no "key"'),
        (lines(session) + '{"key": null}', 'line 10 has no key in its "key"'),
        ("[" + session(KEYS[0]), "line 1 is not valid JSON"),
        ("[" + session(KEYS[0]) * 2 + "]", "line 1 is not valid JSON"),
        (json.dumps({"a": b64(KEYS[0]), "b": b64(KEYS[1])}), '"a", "b"; name one with --column'),
        ("public,secret\n" + lines(lambda k: f"{k.hex()},{b64(k)}"), r"1 \(public\), 2 \(secret\)"),
        (lines(lambda key: f"{key.hex()},{b64(key)}"), "keys: 1, 2; name one with --column"),
        ("id,key\n" + lines(lambda key: f"1,{key.hex()}") + "2,\n", "line 11 has no key"),
        ("id,key\n" + lines(lambda key: f"1,{key.hex()}") + "2,#NAME?", "line 11 has a character"),
        ("id,key\n1,none\n" + lines(lambda key: f"2,{key.hex()}"), "line 2 is not hex"),
        (lines(key_log) + "oops\n", "line 10 is not a label"),
        ('{"a":' * 100_000, "nested too deeply"),
        (armour(DATA)[:-30], "no matching BEGIN and END"),
        (armour(DATA, "ENCRYPTED PRIVATE KEY"), "is encrypted"),
        (armour(DATA) + "\n" + lines(bytes.hex), "mixes PEM"),
    ],
    ids=lambda value: value[:12],
)
def test_an_ambiguous_file_gets_its_cause_and_is_not_quoted(content, cause):
    with pytest.raises(InputError, match=cause) as raised:
        decode(content.encode())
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


@pytest.mark.parametrize("name", KEY_FILES)
def test_a_file_read_in_small_blocks_and_spooled_gives_the_same_keys(name, monkeypatch):
    format, content = KEY_FILES[name]
    whole = decode(content.encode())
    monkeypatch.setattr(blocks, "PIECE", 400)
    monkeypatch.setattr(store, "IN_MEMORY", 50)
    sample = decode(content.replace("\n", "\r\n").encode())
    assert not isinstance(sample.data, bytes)
    assert (sample.format, sample.data[:], sample.key_sizes) == (format, DATA, 32)
    assert sample.place(200) == whole.place(200)


@pytest.mark.parametrize("encode", [bits, bytes.hex, b64, lambda data: data.hex(" ")])
def test_one_line_may_be_longer_than_a_block(encode):
    data = seeded(1_200_001)
    sample = decode(encode(data).encode())
    assert (sample.data, sample.key_sizes) == (data, None)


def test_a_json_value_past_the_limit_is_refused_but_an_array_has_none(monkeypatch):
    monkeypatch.setattr(blocks, "PIECE", 100)
    monkeypatch.setattr(documents, "MAX_RECORD", 200)
    keys = json.dumps([key.hex() for key in KEYS])
    assert decode(keys.encode()).data == DATA
    with pytest.raises(InputError, match="one value of over"):
        decode(f'{{"keys": {keys}}}'.encode())


@pytest.mark.parametrize(
    ("content", "column"),
    [
        ("public,secret\n" + lines(lambda key: f"{key[::-1].hex()},{b64(key)}"), "Secret"),
        (lines(lambda key: f"{key[::-1].hex()},{key.hex()}"), "2"),
        (lines(lambda key: json.dumps({"iv": key[::-1].hex(), "psk": key.hex()})), "psk"),
        (lines(lambda k: json.dumps({"a": {"key": b64(k[::-1])}, "b": {"key": b64(k)}})), "b.key"),
    ],
    ids=["heading", "number", "field", "path"],
)
def test_column_picks_the_keys(content, column):
    assert decode(content.encode(), column=column).data == DATA
    with pytest.raises(InputError, match="no such"):
        decode(content.encode(), column="9")


@pytest.mark.parametrize(
    ("name", "line"),
    [("comments", 13), ("csv", 7), ("indented sessions", 28), ("pem", 16), ("key log", 7)],
)
def test_a_key_knows_its_line(name, line):
    place = decode(KEY_FILES[name][1].encode()).place(5 * 32 + 3)
    assert (place.key, place.line) == (6, line)


NUMBERS = [int.from_bytes(key) for key in seeded_keys(700, 4)]
DIEHARDER = "#====\n# generator mt19937  seed = 1\n#====\ntype: d\ncount: 700\nnumbit: {}\n"


@pytest.mark.parametrize(
    "content",
    [
        lines(str, NUMBERS),
        lines("{:010}".format, NUMBERS),
        lines(lambda number: str((number ^ 2**31) - 2**31), NUMBERS),
        DIEHARDER.format(32) + lines("{:10}".format, NUMBERS),
        str(NUMBERS),
        json.dumps({"data": NUMBERS, "length": 700}),
        textwrap.fill(" ".join(f"{number:_>10}" for number in NUMBERS), 44).replace("_", " "),
        "value\n" + lines(str, NUMBERS),
        "".join(f"{index},{number}\n" for index, number in enumerate(NUMBERS)),
        "n,random\n" + "".join(f"{index},{number}\n" for index, number in enumerate(NUMBERS)),
        " ".join(map(str, seeded(2800))),
    ],
    ids=lambda content: content[:12],
)
def test_sound_numbers_in_decimal_pass(content):
    sample = decode(content.encode())
    assert sample.data == seeded(2800)
    assert score(sample).verdict == "pass"


def test_numbers_of_an_unusual_width_need_it_declared_and_a_stuck_bit_still_fails():
    narrow = lines(str, [number >> 1 for number in NUMBERS])
    with pytest.raises(InputError, match=r"decimal numbers of up to 31 bits.*--bits-per-symbol"):
        decode(narrow.encode())
    assert score(decode(narrow.encode(), bits_per_symbol=31)).verdict == "pass"
    assert score(decode((DIEHARDER.format(31) + narrow).encode())).verdict == "pass"
    found = score(decode((DIEHARDER.format(32) + narrow).encode()))
    assert (found.verdict, "--bits-per-symbol 31" in found.notes[1]) == ("fail", True)
    stuck = lines(str, [number >> 1 | 1 << 9 for number in NUMBERS])
    assert "Bit positions" in score(decode(stuck.encode(), bits_per_symbol=31)).to_json()["failed"]
    with pytest.raises(InputError, match="does not fit 30 bits"):
        decode(narrow.encode(), bits_per_symbol=30)


def spelled(alphabet, prefix=""):
    keys = seeded_keys(100)
    return lines(lambda key: prefix + "".join(alphabet[b % len(alphabet)] for b in key), keys)


ALPHANUMERIC = string.ascii_letters + string.digits


@pytest.mark.parametrize(
    ("content", "form"),
    [
        (lines("{:o}".format, NUMBERS), "octal"),
        (lines(lambda number: str(number % 6 + 1), NUMBERS), "decimal"),
        (lines(lambda number: str(number % 3_000_000_000), NUMBERS), "decimal"),
        (lines(lambda number: str(number / 2**32), NUMBERS), "fractions"),
        (spelled(string.digits), "decimal"),
        (spelled(string.ascii_lowercase), "letters of one case"),
        (spelled(string.ascii_uppercase + string.digits), "base36"),
        (spelled([c for c in ALPHANUMERIC if c not in "0OIl"]), "base58"),
        (spelled(ALPHANUMERIC), "base62"),
        (spelled(ALPHANUMERIC + "-_", "sk_live_"), "same label"),
        (lines(lambda key: base64.b85encode(key).decode(), seeded_keys(100)), "base85"),
        ("".join(f"{16 * i:08x}: {k[:16].hex(' ', 2)}\n" for i, k in enumerate(KEYS)), "dump"),
    ],
    ids=lambda value: value[:8],
)
def test_a_form_that_sound_keys_would_fail_in_is_named_with_an_option(content, form):
    with pytest.raises(InputError, match=f"{form}.*--format"):
        decode(content.encode())


@pytest.mark.parametrize("encode", [bytes.hex, b64])
@pytest.mark.parametrize(
    "keys",
    [[bytes(32)] * 99, [i.to_bytes(32) for i in range(10)], KEYS[:1] * 99, [b"\x11" * 16] * 99],
)
def test_broken_keys_fail_and_are_not_taken_for_a_narrow_alphabet(encode, keys):
    assert score(decode(lines(encode, keys).encode())).verdict == "fail"


def test_a_compressed_file_is_not_scored_as_its_bytes():
    with pytest.raises(InputError, match="compressed; unpack it"):
        decode(gzip.compress(lines(bytes.hex).encode()))
