"""A worker's counts. It keeps them in memory and reports to its parent, which serves the sums.

Nothing is on disk, so a full disk or `kill -9` leaves counting and serving as they are.
"""

import bisect
import json
import os
import socket
from collections import Counter
from contextlib import suppress
from itertools import product
from typing import NamedTuple

from ska.protocol import calls, operations
from ska.protocol.envelope import Status
from ska.protocol.reasons import Reason

BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
_MESSAGES = "enrol", "rejoin", "call", *operations.NAMES.values()
_REJECTIONS = (
    *("refused", "not found", "length required", "too large", "too slow"),
    *("busy", "store", "vault", "failed"),
)
SERIES: tuple[tuple[str, str], ...] = (
    *product(_MESSAGES, (calls.OK, "repeat", *Reason)),
    *product(["call"], (Status.UNKNOWN, Status.SUPERSEDED, Status.REVOKED)),
    *product(["watch"], (Status.QUIET, Status.CHANGED)),
    *product(["health"], ("ok", "failing", "not found", "failed")),
    *product(["other"], _REJECTIONS),
)
"""Each operation with its outcomes. Prometheus sees no rise in a series that starts at one."""


class Report(NamedTuple):
    """What happened since the last report. Labels never come from a client."""

    pid: int
    connections: int
    watches: int
    troubles: dict[str, int]
    requests: list[tuple[str, str, int, int, float]]
    """Operation, outcome, bucket, count and seconds."""


class Tally:
    def __init__(self, channel: socket.socket | None) -> None:
        self._channel = channel
        self.is_wanted = channel is not None
        self._requests: dict[tuple[str, str, int], tuple[int, float]] = {}

    def count(self, operation: str, outcome: str, seconds: float) -> None:
        if self._channel:
            key = operation, outcome, bisect.bisect_left(BUCKETS, seconds)
            count, total = self._requests.get(key, (0, 0))
            self._requests[key] = count + 1, total + seconds

    def report(self, connections: int, watches: int, troubles: Counter[str]) -> None:
        if self._channel:
            rows = [(*key, *totals) for key, totals in self._requests.items()]
            report = Report(os.getpid(), connections, watches, troubles, rows)
            # If the parent is behind, the counts wait for the next report.
            with suppress(OSError):
                self._channel.send(json.dumps(report).encode(), socket.MSG_DONTWAIT)
                self._requests.clear()
                troubles.clear()
