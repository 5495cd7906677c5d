"""How a device's messages reach the key server."""

from typing import Protocol


class Transport(Protocol):
    def exchange(self, request: bytes, patience: float) -> bytes:
        """Return the answer to `request`, or raise an `SkaError` after about `patience` seconds."""

    def close(self) -> None: ...
