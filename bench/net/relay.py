"""The stand-in for netem: a process that carries IP packets between two TUN devices.

It follows netem's rule. A packet leaves when its delay has passed and the packet before it has
left, plus its own time on the wire, so jitter never reorders. TCP runs in the kernel at both ends.
"""

import gc
import json
import os
import random
import select
import sys
import time
from collections import deque
from contextlib import suppress

from bench.net.conditions import MTU, Conditions

# A flood in one direction must not hold up packets that are due in the other.
BURST_PACKETS = 32


class Direction:
    def __init__(self, source: int, sink: int, conditions: Conditions) -> None:
        self.source, self.sink = source, sink
        self.queue: deque[tuple[float, bytes]] = deque()
        self._delay = conditions.rtt_ms / 2000
        self._jitter = conditions.jitter_ms / 2000
        self._loss = conditions.loss_pct / 100
        self._seconds_per_byte = 8 / conditions.bits_per_second
        self._limit = conditions.queue_packets
        self._last_due = 0.0

    def accept(self) -> None:
        queue, draw = self.queue, random.random
        with suppress(BlockingIOError):
            for _ in range(BURST_PACKETS):
                packet = os.read(self.source, MTU)
                if draw() < self._loss or len(queue) >= self._limit:
                    continue
                due = time.monotonic() + self._delay + self._jitter * (2 * draw() - 1)
                self._last_due = max(due, self._last_due) + len(packet) * self._seconds_per_byte
                queue.append((self._last_due, packet))

    def deliver(self) -> None:
        queue, now = self.queue, time.monotonic()
        for _ in range(BURST_PACKETS):
            if not queue or queue[0][0] > now:
                return
            os.write(self.sink, queue.popleft()[1])


def relay(left: int, right: int, conditions: Conditions) -> None:
    """Carry packets until standard input closes, as it does when the parent dies."""
    directions = Direction(left, right, conditions), Direction(right, left, conditions)
    while True:
        due = [direction.queue[0][0] for direction in directions if direction.queue]
        timeout = max(0.0, min(due) - time.monotonic()) if due else None
        # Unlike poll and epoll, select sleeps for fractions of a millisecond.
        readable = select.select([left, right, 0], [], [], timeout)[0]
        if 0 in readable:
            return
        for direction in directions:
            if direction.source in readable:
                direction.accept()
            direction.deliver()


def main() -> None:
    gc.disable()
    # A real path does not slow down when its ends are busy.
    with suppress(PermissionError):
        os.setpriority(os.PRIO_PROCESS, 0, -20)
    # Inherited descriptors may lie beyond the range of select.
    left, right = (os.dup(int(argument)) for argument in sys.argv[1:3])
    print("ready", flush=True)
    relay(left, right, Conditions(**json.loads(sys.argv[3])))
