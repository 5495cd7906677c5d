"""Bits, hex and base64: one key to a line, or one string wrapped over many."""

import binascii
import re
import string
from collections.abc import Iterator

from entropy.sample import InputError, Sample

# Narrowest first.
_ALPHABETS = {
    "bits": b"01",
    "hex": string.hexdigits.encode(),
    "base64": (string.ascii_letters + string.digits + "+/-_=").encode(),
}
_BITS_PER_CHARACTER = {"bits": 1, "hex": 4, "base64": 6}
_PREFIXES = {"bits": re.compile(rb"0b(?<!\w..)(?=[01]{8})"), "hex": re.compile(rb"0[xX](?<!\w..)")}
_SEPARATORS = b" \t,;:\"'[]"
_TO_SPACES = bytes.maketrans(_SEPARATORS, b" " * len(_SEPARATORS))
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_COMMENT = re.compile(rb"(?m)^[ \t]*#.*")
_LONG = 32  # Characters that fit a narrower alphabet only by design.
_REMEDY = "fix that line, or pass --format raw to score the file's own bytes"


def from_lines(text: str, format: str | None) -> Sample:
    """Decode text in the given alphabet, or in the narrowest that fits all of it."""
    body = text.replace("\xa0", " ").replace("\ufeff", "").encode("ascii", "replace")
    body = body.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if b"#" in body:
        body = _COMMENT.sub(b"", body)
    body = body.translate(_TO_SPACES)
    for name in [format] if format else _ALPHABETS:
        bare = _PREFIXES[name].sub(b"", body) if name in _PREFIXES else body
        if name == "hex":
            bare = bare.replace(b"-", b"").replace(b"\\x", b"")
        if not bare.translate(None, _ALPHABETS[name] + b" \n"):
            if format is None:
                _refuse_mixture(bare, name)
            return _decode(bare, name)
    allowed = _ALPHABETS[name] + b" \n"
    # Not `_numbered`, to which a line of nothing but a form feed is blank.
    number = next(n for n, line in enumerate(bare.split(b"\n"), 1) if line.translate(None, allowed))
    wanted = format or "bits, hex or base64"
    raise InputError(f"line {number} has a character that is not {wanted}; {_REMEDY}")


def from_base64(word: bytes) -> bytes | None:
    """Decode either alphabet, padded or not. Return None if no encoder would write `word`."""
    bare = word.rstrip(b"=").translate(_URL_SAFE)
    padded = bare + b"=" * (-len(bare) % 4)
    try:
        data = binascii.a2b_base64(padded)
    except binascii.Error:
        return None
    exact = binascii.b2a_base64(data, newline=False) == padded
    return data if exact and len(word) in (len(bare), len(padded)) else None


def _numbered(body: bytes) -> Iterator[tuple[int, bytes]]:
    return ((n, line) for n, line in enumerate(body.split(b"\n"), 1) if line.strip())


def _line_of(word: bytes, body: bytes) -> int:
    lines = _numbered(body)
    return next(n for n, line in lines if word in line.split() or word == line.replace(b" ", b""))


def _refuse_mixture(body: bytes, name: str) -> None:
    """Hex is also valid base64, and bits are valid hex. Read as such, they score wrongly."""
    if name == "base64":
        for number, line in _numbered(body):
            line = line.replace(b" ", b"")
            # Base64 of mostly zeros is mostly the hex digit A, but has few numerals.
            if (
                len(line) >= _LONG
                and _share(line, _ALPHABETS["hex"]) >= 0.9
                and _share(line, string.digits.encode()) >= 0.2
            ):
                other = next(n for n, text in _numbered(body) if not _fits(text, "hex"))
                cause = f"line {number} looks like hex, but line {other} is not hex"
                if other == number:
                    cause = f"line {number} is hex but for a few characters"
                raise InputError(f"{cause}; correct it, or pass --format base64")
    elif name == "hex":
        words = body.split()
        wide = {len(word) for word in words if not _fits(word, "bits")}
        for word in words:
            # A hex key of nothing but zeros is a fault to be scored, so length decides.
            if len(word) >= 2 * _LONG and len(word) not in wide and b"01" in word and wide:
                raise InputError(
                    f"line {_line_of(word, body)} looks like bits, but others are hex; "
                    "score them separately, or pass --format hex"
                )


def _fits(text: bytes, name: str) -> bool:
    return not text.translate(None, _ALPHABETS[name] + b" ")


def _share(text: bytes, alphabet: bytes) -> float:
    return 1 - len(text.translate(None, alphabet)) / len(text)


def _words(body: bytes, name: str) -> list[bytes]:
    """Return a word for each key or line, joining groups such as `ab cd ef`."""
    if b" " not in body:
        return body.split()
    words = []
    for number, line in _numbered(body):
        groups = line.split()
        if not _is_even(groups) or (name == "hex" and len(groups) > 1 and len(groups[0]) % 2):
            raise InputError(
                f"line {number} has several columns or words, and not just {name}; "
                "keep only the keys, or pass --format raw to score the file's own bytes"
            )
        if len(groups[0]) >= (4 * _LONG if name == "bits" else _LONG) or b"=" in groups[0]:
            if len(groups[-1]) < len(groups[0]):
                raise InputError(f"line {number} has several columns; keep only the keys")
            words += groups
        else:
            words.append(b"".join(groups))
    return words


def _is_even(words: list[bytes]) -> bool:
    """Are these one string cut at a fixed width?"""
    return len(set(map(len, words[:-1]))) <= 1 and len(words[-1]) <= len(words[0])


def _decode(body: bytes, name: str) -> Sample:
    words = _words(body, name)
    if not words:
        return Sample(b"", name)
    if _is_even(words) and (sample := _as_one_string(words, name)):
        return sample
    convert, keys = _CONVERTERS[name], []
    # Among base64 keys, a short word is a heading that happens to decode.
    least = min(16, len(words[len(words) // 2])) if name == "base64" else 1
    for word in words:
        key = convert(word)
        if not key or len(word) < least:
            raise InputError(
                f"line {_line_of(word, body)} is not a whole key in {name} "
                f"({len(word):,} character{'s' * (len(word) > 1)}); {_REMEDY}"
            )
        keys.append(key)
    return Sample.of_keys(keys, name)


def _as_one_string(words: list[bytes], name: str) -> Sample | None:
    """Decode lines of one width together. If each is whole bytes, they are also keys."""
    convert = _CONVERTERS[name]
    size, odd_bits = divmod(len(words[0]) * _BITS_PER_CHARACTER[name], 8)
    alike = len(words) > 1 and len(words[-1]) == len(words[0])
    if name == "base64" and alike and odd_bits and all(map(convert, words)):
        return None  # Keys without their padding, which joining would shift.
    whole = b"".join(words)
    spare = len(whole) % 8 if name == "bits" else 0
    data = convert(whole[: len(whole) - spare]) if len(whole) > spare else None
    if not data:
        return None
    notes = [f"The last {spare} bits do not fill a byte, and are left out."] if spare else []
    are_keys = alike and len(data) == size * len(words)
    return Sample(data, name, size if are_keys else None, notes=tuple(notes))


def _from_bits(word: bytes) -> bytes | None:
    return None if len(word) % 8 else int(word, 2).to_bytes(len(word) // 8)


def _from_hex(word: bytes) -> bytes | None:
    return None if len(word) % 2 else binascii.a2b_hex(word)


_CONVERTERS = {"bits": _from_bits, "hex": _from_hex, "base64": from_base64}
