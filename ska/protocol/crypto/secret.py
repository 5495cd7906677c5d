"""Key material, and where it comes from."""

import hmac
from collections.abc import Callable
from typing import NoReturn

KEY_BYTES = 32

Random = Callable[[int], bytes]


class Secret:
    """Key material that stays out of logs and pickles.

    This prevents accidents. Python cannot guarantee erasure from memory.
    """

    __slots__ = ("_value",)

    def __init__(self, value: bytes) -> None:
        self._value = value

    def reveal(self) -> bytes:
        return self._value

    def __len__(self) -> int:
        return len(self._value)

    def __repr__(self) -> str:
        return f"<Secret: {len(self._value)} bytes>"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Secret):
            return NotImplemented
        return hmac.compare_digest(self._value, other._value)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Secret cannot be pickled or copied; call reveal() to get its bytes")
