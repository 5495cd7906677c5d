"""An output: something that installs keys, reads its state back, and closes.

Its methods block, and are never called at the same time. It has one *slot* for each peer, known by
that peer's WireGuard public key, or by no bytes where there can be only one.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

from ska.agent.outputs.settings import Settings
from ska.protocol.crypto.secret import Secret

ONLY = b""


class Key(NamedTuple):
    secret: Secret
    id: str
    """Empty for the random key that closes a slot."""
    cut: bool
    """Whether sessions that rest on earlier keys must end now."""
    last: bool
    """Whether the peer is known to have installed it already."""


class Slot(NamedTuple):
    key: Secret | None
    in_use: bool = False
    """Whether the output has shown that this very key is at work."""
    host: str | None = None
    """Where the peer seems to be."""
    problem: str = ""


class Survey(NamedTuple):
    slots: Mapping[bytes, Slot]
    label: str = ""
    """The name by which both ends know the output, if it has no static key."""
    private_key: Secret | None = None
    fwmark: int | None = None


class Output[S: Settings](ABC):
    def __init__(self, settings: S) -> None:
        self.settings = settings

    @abstractmethod
    def check(self) -> None:
        """Raise if the settings cannot work, or are unsafe. Change nothing."""

    @abstractmethod
    def survey(self) -> Survey:
        """Read the state back, and go on with whatever the last keys still need."""

    def is_at_rest(self) -> bool:
        """Whether the next survey can wait. This alone must not block."""
        return False

    @abstractmethod
    def install(self, keys: Mapping[bytes, Key]) -> None:
        """It is called straight after a survey, with keys for slots which that found."""

    @abstractmethod
    def close(self) -> None:
        """Leave no key of ours in any slot, not even one that another process put there."""
