"""The checks on a request for session keys, shared by device and server."""

from collections.abc import Iterable

from ska.errors import InputError
from ska.protocol import keyid
from ska.protocol.tree import MAX_BATCH


def check_count(count: int) -> None:
    if not 1 <= count <= MAX_BATCH:
        raise InputError(f"cannot take {count} keys at once; ask for 1 to {MAX_BATCH}")


def key_length(bits: int) -> int:
    if bits % 8 or not 8 <= bits <= 8 * keyid.MAX_KEY_BYTES:
        raise InputError(
            f"cannot make a key of {bits} bits; use a multiple of 8 up to {8 * keyid.MAX_KEY_BYTES}"
        )
    return bits // 8


def parse_ids(key_ids: Iterable[object]) -> list[keyid.KeyId]:
    """Read ids given as text or as `uuid.UUID`."""
    if isinstance(key_ids, str):
        raise InputError("collect_many takes a list of key ids; use collect for a single one")
    texts = list(key_ids)
    check_count(len(texts))
    return [keyid.parse(str(text)) for text in texts]
