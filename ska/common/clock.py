"""The time. Device and server are handed a clock, so that a simulation can set it."""

import time


class Clock:
    """The system's clock."""

    def now(self) -> float:
        """Unix seconds. This may be wrong, and may step either way."""
        return time.time()

    def monotonic(self) -> float:
        """Seconds that only count up, from an unknown start."""
        return time.monotonic()


SYSTEM = Clock()
