"""The time. Device and server are handed a clock, so that a simulation can set it."""

import time
from functools import cache


class Clock:
    """The system's clock."""

    def now(self) -> float:
        """Unix seconds. This may be wrong, and may step either way."""
        return time.time()

    def monotonic(self) -> float:
        """Seconds that only count up, from an unknown start."""
        return time.monotonic()

    def boot(self) -> tuple[str, float]:
        """This boot's id, and the seconds since it began, sleep included."""
        return _boot_id(), time.clock_gettime(time.CLOCK_BOOTTIME)


@cache
def _boot_id() -> str:
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()


SYSTEM = Clock()
