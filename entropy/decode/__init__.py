"""Turn a file of keys into bytes, however it was saved."""

import json
import re
import string
from dataclasses import replace

from entropy.decode import containers, lines
from entropy.sample import FORMATS, InputError, Sample

_PRINTABLE = string.printable.encode()
# Random bytes hold such a line once in 10²¹ places.
_LINE_OF_TEXT = re.compile(rb"\n(?<=[A-Za-z0-9+/=_\r-]{32}\n)")
_LONG_WORD = re.compile(r"[A-Za-z0-9+/_-]{20,}")
_JSON = re.compile(r'\A\s*(?:\[\s*)?\{\s*["}]|\A\s*\[\s*"|"key"\s*:')
_HEAD = 1 << 16  # Enough of a file to tell what kind it is.


def decode(content: bytes, format: str | None = None, key_size: int | None = None) -> Sample:
    """Decode `content` as one of `FORMATS`, or else as the narrowest that fits.

    `key_size` cuts the decoded bytes into keys of that many bytes.
    """
    if format not in (None, *FORMATS):
        raise ValueError(f"format must be one of {', '.join(FORMATS)}")
    sample = Sample(content) if format == "raw" or not content else _decode(content, format)
    if not sample.data:
        raise InputError("there is no data in it; check the command that wrote it")
    if key_size is None or key_size == sample.key_sizes:
        return sample
    if key_size < 1 or len(sample.data) % key_size:
        raise InputError(
            f"its {len(sample.data):,} bytes (read as {sample.format}) are not a whole number "
            f"of {key_size}-byte keys; check --key-size, and that the file is complete"
        )
    if sample.uniform_part:
        raise InputError("its PEM keys are of another size than --key-size; leave that out")
    return replace(sample, key_sizes=key_size)


def _decode(content: bytes, format: str | None) -> Sample:
    encoding = json.detect_encoding(content)
    if format is None and not _is_text(content[:_HEAD].decode(encoding, errors="replace")):
        if found := _LINE_OF_TEXT.search(content):
            raise InputError(
                f"it mixes binary data with a line of text that ends at byte {found.start():,}; "
                "score the parts separately, or pass --format raw"
            )
        return Sample(content)
    text = content.decode(encoding, errors="replace")
    if format == "json" or (format is None and _JSON.search(text, 0, _HEAD)):
        return containers.from_json(text)
    if format == "pem" or (format is None and "-----BEGIN " in text):
        return containers.from_pem(text)
    try:
        return lines.from_lines(text, format)
    except InputError:
        if format or _may_hold_keys(text):
            raise
        return Sample(content, notes=("This is text in no key encoding, so its bytes are scored.",))


def _may_hold_keys(text: str) -> bool:
    """Tell a damaged or annotated key file from prose, which only raw bytes can fit."""
    visible = text.encode("ascii", "replace").translate(None, b" \t\r\n,:")
    if len(visible.translate(None, string.hexdigits.encode() + b"x")) <= 0.4 * len(visible):
        return True
    return any(len(set(word[0])) >= 10 for word in _LONG_WORD.finditer(text))


def _is_text(text: str) -> bool:
    """Text with a stray character is still text: it must get an error, not a score."""
    characters = text.encode("ascii", "ignore")
    printable = len(characters) - len(characters.translate(None, _PRINTABLE))
    return printable >= (0.9 if len(text) >= 32 else 1) * len(text)
