"""Key ids: version 8 UUIDs that say which key to derive."""

import re
from typing import NamedTuple

from ska.errors import InputError

HEAD_BYTES = 12
TAG_BYTES = 4
MAX_KEY_BYTES = 128

# What editors, mail and the clipboard put around or inside an id or a fingerprint.
_DRESSING = re.compile(r"urn:uuid:|[\W_]", re.IGNORECASE)


class KeyId(NamedTuple):
    link: int
    leaf: int
    length: int
    head: bytes
    tag: bytes


def make_head(link: int, leaf: int, length: int, random: int) -> bytes:
    """All of an id but its tag: the fields, flowing round the UUID's version and variant."""
    bits = (link << 58) | (leaf << 34) | ((length - 1) << 27) | (random & 0x7FFFFFF)
    head = (bits >> 42 << 48) | (8 << 44) | ((bits >> 30 & 0xFFF) << 32) | (2 << 30)
    return (head | (bits & 0x3FFFFFFF)).to_bytes(HEAD_BYTES)


def spell(head: bytes, tag: bytes) -> str:
    digits = (head + tag).hex()
    return f"{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:]}"


def read_hex(text: str) -> bytes:
    """Return the bytes of pasted hexadecimal, or none if it is anything else."""
    digits = text.replace("-", "")
    try:
        return bytes.fromhex(digits if digits.isalnum() else _DRESSING.sub("", digits))
    except ValueError:
        return b""


def parse(text: str) -> KeyId:
    raw = read_hex(text)
    # The text is never quoted: it may be a key, pasted by mistake.
    if len(raw) != HEAD_BYTES + TAG_BYTES or raw[6] >> 4 != 8 or raw[8] >> 6 != 2:
        raise InputError(
            "that is not an SKA key id; copy the issuer's whole key_id, "
            "which looks like xxxxxxxx-xxxx-8xxx-xxxx-xxxxxxxxxxxx"
        )
    head = int.from_bytes(raw[:HEAD_BYTES])
    bits = (head >> 48 << 42) | ((head >> 32 & 0xFFF) << 30) | (head & 0x3FFFFFFF)
    leaf, length = bits >> 34 & 0xFFFFFF, (bits >> 27 & 0x7F) + 1
    return KeyId(bits >> 58, leaf, length, raw[:HEAD_BYTES], raw[HEAD_BYTES:])
