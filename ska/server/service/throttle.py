"""A limit on the rate of each sender's requests."""

import threading
from collections.abc import Hashable

from ska.common.clock import Clock

EXCHANGE_WEIGHT = 20
"""What an enrolment, a rekey or a rejoin is charged, in calls."""
_BURST_SECONDS = 4


class Busy(Exception):
    """Not now. The device keeps its request and sends it again."""


class Throttle:
    def __init__(self, rate: int, clock: Clock) -> None:
        self._cost = 1 / rate
        self._clock = clock
        self._lock = threading.Lock()
        self._paid_until: dict[Hashable, float] = {}

    def admit(self, sender: Hashable, weight: int) -> None:
        """Charge an authenticated sender for `weight` calls, or raise `Busy`."""
        now = self._clock.monotonic()
        with self._lock:
            paid_until = max(self._paid_until.get(sender, now), now)
            if paid_until - now > _BURST_SECONDS:
                raise Busy
            self._paid_until[sender] = paid_until + weight * self._cost

    def forget_idle(self) -> None:
        now = self._clock.monotonic()
        with self._lock:
            self._paid_until = {key: at for key, at in self._paid_until.items() if at > now}
