"""Tell which alphabet text is in.

Bits are valid decimal, decimal is valid hex, and hex is valid base64. Sound keys fail if they
are read in too wide an alphabet, so the narrowest that the text gives evidence for is taken.
"""

import math
import re
import string
from collections.abc import Iterator, Sequence

from entropy.sample import InputError

_DIGITS, _UPPER, _LOWER = (
    text.encode() for text in (string.digits, string.ascii_uppercase, string.ascii_lowercase)
)
ALPHABETS = {
    "bits": b"01",
    "decimal": _DIGITS + b"-",
    "hex": string.hexdigits.encode(),
    "base32": _UPPER + _LOWER + b"234567=",
    "base64": _UPPER + _LOWER + _DIGITS + b"+/-_=",
}
# Parts of base64's alphabet that give no whole number of bits to a character. Narrowest first.
_UNREAD = (
    ("letters of one case", _LOWER),
    ("letters of one case", _UPPER),
    ("base36, Bech32 or Crockford's base32", _LOWER + _DIGITS),
    ("base36, Bech32 or Crockford's base32", _UPPER + _DIGITS),
    ("letters", _UPPER + _LOWER),
    ("base58", (_UPPER + _LOWER + _DIGITS).translate(None, b"0OIl")),
    ("base62 (letters and digits)", _UPPER + _LOWER + _DIGITS),
)
_PREFIXES = {"bits": re.compile(rb"0b(?<!\w..)(?=[01]{8})"), "hex": re.compile(rb"0[xX](?<!\w..)")}
_INNER_DASH = re.compile(rb"\d-")
_LABEL = re.compile(rb"[A-Za-z]{2,}[_-]")
_EVIDENCE = 30  # Bits: the wider alphabet looks this narrow once in a billion files.
LONG = 32  # Characters that fit a narrower alphabet only by design.


def bare(body: bytes, name: str) -> bytes:
    """Remove the prefixes and punctuation that text in this alphabet may have."""
    if name in _PREFIXES and (b"b" in body if name == "bits" else b"x" in body or b"X" in body):
        body = _PREFIXES[name].sub(b"", body)
    return body.replace(b"-", b"").replace(b"\\x", b"") if name == "hex" else body


def fits(text: bytes, name: str) -> bool:
    return not text.translate(None, ALPHABETS[name] + b" \n")


def numbered(body: bytes, lines: Sequence[int]) -> Iterator[tuple[int, bytes]]:
    """Yield the lines that are not empty, each with its number in the file."""
    return (
        (n, line) for n, line in zip(lines, body.split(b"\n"), strict=False) if line.strip(b" ")
    )


def detect(body: bytes, lines: Sequence[int]) -> str | None:
    """Return the alphabet of words between spaces, or None if none fits."""
    if fits(bare(body, "bits"), "bits"):
        return "bits"
    words = set(body.split())  # A key that is repeated is no new evidence.
    seen = b"".join(words)
    if fits(body, "decimal") and not _INNER_DASH.search(body):
        varied = len(set(seen)) >= 8 and 2 * seen.count(b"0") < len(seen)
        if any(len(word) % 2 for word in words) or (varied and _is_evident(seen, 10, 16)):
            return "decimal"
    if fits(bare(body, "hex"), "hex"):
        _refuse_bits_among_hex(bare(body, "hex"), lines)
        return "hex"
    if not fits(body, "base64"):
        return None
    _refuse_hex_among_base64(body, lines)
    seen = seen.replace(b"=", b"")
    one_case = seen.isupper() or seen.islower()
    is_narrow = len(set(seen)) >= 12 and _is_evident(seen, 32, 64)
    if fits(body, "base32") and one_case and is_narrow and not (seen.isalpha() and len(seen) > 99):
        return "base32"
    _refuse_other_alphabets(words, seen)
    return "base64"


def _is_evident(seen: bytes, narrow: int, wide: int) -> bool:
    return len(seen) * math.log2(wide / narrow) >= _EVIDENCE


def _refuse_other_alphabets(words: set[bytes], seen: bytes) -> None:
    labels = {found[0] if (found := _LABEL.match(word)) else None for word in words}
    if len(words) >= 4 and len(labels) == 1 and None not in labels:
        raise InputError(
            "every key starts with the same label, as API tokens and age keys do; "
            "remove it, or pass --format base64 if it is part of the key"
        )
    # Dashes that group characters come far more often than base64url's would.
    if seen.count(b"-") * 16 > len(seen):
        seen = seen.replace(b"-", b"")
    for form, alphabet in _UNREAD:
        is_used = 2 * len(set(seen)) > len(alphabet) and not seen.translate(None, alphabet)
        if is_used and _is_evident(seen, len(alphabet), 64):
            raise InputError(
                f"it looks like {form}, which sound keys would fail as base64; "
                "convert it to hex, or pass --format base64 if that is what it is"
            )


def _refuse_hex_among_base64(body: bytes, lines: Sequence[int]) -> None:
    for number, line in numbered(body, lines):
        line = line.replace(b" ", b"")
        # Base64 of mostly zeros is mostly the hex digit A, but has few numerals.
        if (
            len(line) >= LONG
            and _share(line, ALPHABETS["hex"]) >= 0.9
            and _share(line, _DIGITS) >= 0.2
        ):
            other = next(n for n, text in numbered(body, lines) if not fits(text, "hex"))
            cause = f"line {number} looks like hex, but line {other} is not hex"
            if other == number:
                cause = f"line {number} is hex but for a few characters"
            raise InputError(f"{cause}; correct it, or pass --format base64")


def _refuse_bits_among_hex(body: bytes, lines: Sequence[int]) -> None:
    wide = {len(word) for word in body.split() if not fits(word, "bits")}
    for number, line in numbered(body, lines):
        for word in line.split():
            # A hex key of nothing but zeros is a fault to be scored, so length decides.
            if len(word) >= 2 * LONG and len(word) not in wide and b"01" in word and wide:
                raise InputError(
                    f"line {number} looks like bits, but others are hex; "
                    "score them separately, or pass --format hex"
                )


def _share(text: bytes, alphabet: bytes) -> float:
    return 1 - len(text.translate(None, alphabet)) / len(text)
