"""Turn a file of keys into bytes, however it was saved."""

import json
import re
import string
from collections.abc import Iterable
from dataclasses import replace

from entropy.decode import documents, framed, layout, lines, numbers, tables
from entropy.decode.text import Text
from entropy.sample import ENCODINGS, FORMATS, InputError, Sample
from entropy.store import PIECE, Data
from entropy.structure import KEY_TYPES

MAX_SYMBOLS = 10 << 20  # For the IID and restart tests, which hold them in memory.
_PRINTABLE = string.printable.encode()
# Random bytes hold such a line once in 10²¹ places.
_LINE_OF_TEXT = re.compile(rb"\n(?<=[A-Za-z0-9+/=_\r-]{32}\n)")
_LONG_WORD = re.compile(r"[A-Za-z0-9+/_-]{20,}")
_JSON = re.compile(r'\A\s*(?:\[\s*)?\{\s*["}]|\A\s*\[\s*"|"key"\s*:')
_HEAD = 1 << 16  # Enough of a file to tell what kind it is.
_READERS = {"pem": framed.from_pem, "ssh": framed.from_ssh, "keylog": tables.from_key_log}
# Files that would be scored with their framing, by how they start: what each is, and the remedy.
_CONTAINERS = {
    rb"\x1f\x8b\x08[\0-\x1f]|\xfd7zXZ\0|BZh[1-9]1AY|\x28\xb5\x2f\xfd": "compressed; unpack it",
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "a ZIP archive or a workbook; unpack it, or save it as CSV",
    rb"\x93NUMPY": "a NumPy array; write its bytes with `tofile`",
    rb"\xfe\xed\xfe\xed|SQLite format 3": "a key store or database; export its keys",
    rb"openssh-key-v1\0|\0\0\0.(?:ssh|ecdsa)-": "part of an OpenSSH key; give the whole file",
    rb"(?:[\x95\x99].|[\x94\x98]).\x04....(?:[\x01\x11].\0|[\x13\x16][\x05-\x09]\x2b)": (
        "an OpenPGP key; export its raw numbers"
    ),
}
_UNREAD_TEXT = {
    r"0{6,16}:?[ \t]+\w+[ \t].*\n0{4,14}[1-9a-f]\w?:?[ \t]": (
        "a dump with offsets; score the file that was dumped"
    ),
    r"PuTTY-User-Key-File": "a PuTTY key; convert it with `puttygen -O private-openssh`",
    r"(?:[\s,\[]*-?\d*\.\d+(?:[eE][-+]?\d+)?(?=[\s,])){8}": (
        "decimal fractions, whose width is unknown; write whole numbers"
    ),
}


def decode(
    content: Data,
    format: str | None = None,
    key_size: int | None = None,
    *,
    column: str | None = None,
    bits_per_symbol: int | None = None,
    key_type: str | None = None,
) -> Sample:
    """Decode `content` as one of `FORMATS`, or else as the narrowest that fits.

    `key_size` cuts the decoded bytes into keys of that many bytes. The other arguments are
    the options of `entropy report` that have those names.
    """
    if key_type not in (None, *KEY_TYPES):
        raise InputError(f"there is no such key type; choose from {', '.join(KEY_TYPES)}")
    sample = _read(content, format, column, bits_per_symbol)
    if key_size is not None and key_size != sample.key_sizes:
        if sample.is_framed:
            raise InputError("its keys are of another size than --key-size; leave that out")
        if key_size < 1 or len(sample.data) % key_size or key_size % -(-(sample.width or 8) // 8):
            raise InputError(
                f"its {len(sample.data):,} bytes (read as {sample.format}) are not a whole number "
                f"of {key_size}-byte keys; check --key-size, and that the file is complete"
            )
        sample = replace(sample, key_sizes=key_size)
    if sample.is_framed or sample.width:  # The file or the user has said which bits are random.
        return sample
    if key_type:
        return layout.with_type(sample, key_type)
    sample = layout.recognise_type(sample)
    return sample if sample.guessed else layout.check_width(sample)


def decode_symbols(
    content: Data, format: str | None = None, column: str | None = None, width: int | None = None
) -> tuple[bytes, int]:
    """Return a noise source's symbols, one to a byte, and their width as NIST's tools take it."""
    sample = _read(content, format, column, width)
    if sample.format == "bits" and not sample.width:
        sample = layout.with_width(sample, 1)
    if (sample.width or 8) > 8:
        raise InputError(
            "its numbers are over 8 bits wide; reduce them as SP 800-90B section 6.4 says"
        )
    if len(sample.data) > MAX_SYMBOLS:
        raise InputError(
            f"it has over {MAX_SYMBOLS:,} symbols; test a part, as with `head -c 1000000`"
        )
    return sample.data[:], sample.width or layout.widest_symbol(sample)


def _read(content: Data, format: str | None, column: str | None, width: int | None) -> Sample:
    if format not in (None, *FORMATS):
        raise ValueError(f"format must be one of {', '.join(FORMATS)}")
    sample = Sample(content)
    if content and format not in ("raw", "der") and (format or _is_text(content)):
        sample = _from_text(content, format, column, width)
    elif column:
        raise InputError("it is not a table or JSON; leave out --column")
    elif not format:
        _refuse_text_among_bytes(content)
    if not sample.data:
        raise InputError("there is no data in it; check the command that wrote it")
    if not sample.is_framed and format != "raw" and sample.format != "decimal":
        start = sample.data[:32]
        _refuse(name for pattern, name in _CONTAINERS.items() if re.match(pattern, start, re.S))
        if format == "der" or framed.starts_like_a_key(sample.data):
            sample = framed.from_der(sample)
    if width and not sample.width:
        if sample.is_framed:
            raise InputError("its keys have no symbols; leave out --bits-per-symbol")
        sample = layout.with_width(sample, width)
    return sample


def _from_text(content: Data, format: str | None, column: str | None, width: int | None) -> Sample:
    text = Text(content)
    alphabet = format if format in ENCODINGS else None
    if format == "json" or (format in (None, alphabet) and _JSON.search(text.head)):
        return documents.from_json(text, column, alphabet, width)
    if not format and not column:
        _refuse(name for pattern, name in _UNREAD_TEXT.items() if re.match(pattern, text.head))
        kinds = {"pem": framed.ARMOUR, "ssh": framed.SSH_KEY, "keylog": tables.KEY_LOG}
        format = next((name for name, sign in kinds.items() if sign.search(text.head)), None)
    if read := _READERS.get(format or ""):
        if column:
            raise InputError("it is not a table or JSON; leave out --column")
        return read(text)
    if not numbers.DIEHARDER.search(text.head) and (
        found := tables.find_column(text, column, format == "csv")
    ):
        return tables.from_table(text, found, alphabet, width)
    try:
        return lines.from_lines(text, alphabet, width)
    except InputError:
        words = text.head.split()
        if len(set("".join(words))) > 72 and 9 * len(words) < len(text.head):
            _refuse(["all of printable ASCII, as in base85 or passwords; convert it to hex"])
        if format or _may_hold_keys(text.head):
            raise
    return Sample(content, notes=("This is text in no key encoding, so its bytes are scored.",))


def _refuse(forms: Iterable[str]) -> None:
    for form in forms:
        raise InputError(f"it is {form}, or pass --format raw if its own bytes should be random")


def _refuse_text_among_bytes(content: Data) -> None:
    for start in range(0, len(content), PIECE):
        if found := _LINE_OF_TEXT.search(content[start : start + PIECE + 32]):
            raise InputError(
                "it mixes binary data with a line of text that ends at byte "
                f"{start + found.start():,}; score the parts separately, or pass --format raw"
            )


def _may_hold_keys(text: str) -> bool:
    """Tell a damaged or annotated key file from prose, which only raw bytes can fit."""
    visible = text.encode("ascii", "replace").translate(None, b" \t\r\n,:")
    if len(visible.translate(None, string.hexdigits.encode() + b"x")) <= 0.4 * len(visible):
        return True
    return any(len(set(word[0])) >= 10 for word in _LONG_WORD.finditer(text))


def _is_text(content: Data) -> bool:
    """Text with a stray character is still text: it must get an error, not a score."""
    text = content[:_HEAD].decode(json.detect_encoding(content[:4]), errors="replace")
    characters = text.encode("ascii", "ignore")
    printable = len(characters) - len(characters.translate(None, _PRINTABLE))
    if len(text) < 32 or 2 * printable < len(text):
        return printable == len(text)
    # Names beside the keys may be in any script.
    foreign = len(text) - len(characters) - text.count("\ufffd")
    return printable + foreign >= 0.9 * len(text)
