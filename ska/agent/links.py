"""What the agent's parts need to know about the device's links."""

import math
import random
from collections.abc import Callable

from ska.common.clock import SYSTEM
from ska.protocol.reasons import Reason

WAIT_SECONDS = 8
"""For the key server or a lock. It is less than the ten that common ETSI 014 clients wait."""

PEER_REFUSALS = (
    Reason.UNKNOWN_PEER,
    Reason.IDENTITY,
    Reason.STRENGTH,
    Reason.PEER_REVOKED,
    Reason.PEER_REPLACED,
    Reason.CARD,
    Reason.UNSIGNED,
    Reason.PEER_SUSPENDED,
    Reason.DENIED,
)
"""The reasons that are about the peer that a call names, and not about this device."""


def uptime() -> float:
    """The clock of every timer in the agent. Nobody can set it, and it counts sleep."""
    return SYSTEM.boot()[1]


class Pace:
    """Pauses that double while something recurs, and start short again once it has rested."""

    def __init__(self, first: float = 1) -> None:
        self.free_at = -math.inf
        self._first, self._pause = first, 0.0

    def step(self, longest: float) -> float:
        now = uptime()
        rested = now > self.free_at + longest
        self._pause = min(self._first if rested else 2 * self._pause, longest)
        # A fleet that lost its server at one moment must not come back at one moment.
        self.free_at = now + self._pause * random.uniform(0.75, 1)  # noqa: S311
        return self.free_at


class Prospects:
    """Whether keys can be had with each peer. Upkeep writes this, and the outputs read it."""

    def __init__(self) -> None:
        self.outage = ""
        """Why syncs fail, if they do."""
        self.failures: dict[str, str] = {}
        """By peer, why the last renewal failed."""
        self.live_until: dict[str, float] = {}
        self.refusals: dict[str, str] = {}
        """By peer, why the key server has ended or paused the links."""
        self.listeners: set[Callable[[], None]] = set()
        """Called when a refusal begins or ends."""
        self.on_sync: Callable[[], None] = lambda: None

    def judge(self, peer: str, refusal: str) -> None:
        if self.refusals.pop(peer, "") != refusal:
            for listener in self.listeners:
                listener()
        if refusal:
            self.refusals[peer] = refusal

    def obstacle(self, peer: str) -> str:
        """Why there is no link to `peer`, if there is none and the cause is known."""
        if self.live_until.get(peer, 0) > uptime():
            return ""
        return self.outage or self.failures.get(peer, "")
