"""A limit on each device's rate of calls."""

import threading
import time

_BURST_SECONDS = 4


class Busy(Exception):
    """Not now. The device keeps its request and sends it again."""


class Throttle:
    def __init__(self, rate: int) -> None:
        self._cost = 1 / rate
        self._lock = threading.Lock()
        self._paid_until: dict[bytes, float] = {}

    def admit(self, device_id: bytes, weight: int) -> None:
        """Charge an authenticated device for `weight` calls, or raise `Busy`."""
        now = time.monotonic()
        with self._lock:
            paid_until = max(self._paid_until.get(device_id, now), now)
            if paid_until - now > _BURST_SECONDS:
                raise Busy
            self._paid_until[device_id] = paid_until + weight * self._cost

    def forget_idle(self) -> None:
        now = time.monotonic()
        with self._lock:
            self._paid_until = {key: at for key, at in self._paid_until.items() if at > now}
