"""When a device last heard from the server, and so what time it is.

Spans are judged in the server's time: that of the last answer, plus the boot clock since. *Running
time* is the boot clock summed across boots. No server and no wall clock can set it.
"""

from typing import NamedTuple

from ska.common.clock import Clock
from ska.protocol.reasons import Reason

SYNC_SECONDS = 300
RETRY_SECONDS = 30


class Moment(NamedTuple):
    """One reading of every clock."""

    boot: str = ""
    up: float = 0
    running: float = 0
    wall: float = 0
    server: float = 0

    def is_within(self, seconds: float, now: Moment) -> bool:
        """Every clock must agree, so that a wrong one can only bring a sync forward."""
        elapsed = now.running - self.running
        return self.boot == now.boot and 0 <= elapsed < seconds > abs(now.wall - self.wall)


class Contact(NamedTuple):
    seen: Moment = Moment()
    """The last reading that was saved, from which the next boot's running time goes on."""
    heard: Moment = Moment()
    """The last answer."""
    synced: Moment = Moment()
    """The start of the last sync that left nothing to hear."""
    failed: Moment = Moment()
    failure: str = ""
    """Why the last sync failed, if it did."""
    standing: Reason | None = None
    """Why the server last refused this device as a whole."""
    stamp: bytes = b""

    def now(self, clock: Clock) -> Moment:
        (boot, up), wall = clock.boot(), clock.now()
        seen, heard = self.seen, self.heard
        running = seen.running + (up - seen.up if boot == seen.boot else up)
        if not heard.boot:
            return Moment(boot, up, running, wall, wall)
        server = heard.server + max(running - heard.running, 0)
        if boot != heard.boot:
            server = max(server, wall - self.offset)
        return Moment(boot, up, running, wall, server)

    @property
    def offset(self) -> float:
        """How far the wall clock was ahead of the server's."""
        return self.heard.wall - self.heard.server

    def is_cut_off(self, pause: float, now: Moment) -> bool:
        """Whether a sync has failed so lately that a key request should not wait for another."""
        return bool(self.failure) and self.failed.is_within(pause, now)


def sync_period(link_lifetime: int) -> float:
    return min(SYNC_SECONDS, link_lifetime / 3)
