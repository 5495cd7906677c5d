"""Values as a home's JSON holds them."""

from binascii import a2b_base64, b2a_base64

from ska.errors import Malformed
from ska.protocol.crypto.secret import Secret


def to_text(data: bytes | Secret) -> str:
    return b2a_base64(data.reveal() if isinstance(data, Secret) else data, newline=False).decode()


def to_bytes(text: str) -> bytes:
    return a2b_base64(text, strict_mode=True)


def to_secret(text: str) -> Secret:
    return Secret(to_bytes(text))


def to_number(value: int, end: int = 1 << 63) -> int:
    if not 0 <= value < end:
        raise Malformed
    return int(value)
