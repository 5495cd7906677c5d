"""Measure a path's round trip with small datagrams."""

import select
import socket
import struct
import time

_STAMP = struct.Struct("d")
PROBE_BYTES = 20 + 8 + _STAMP.size  # With its IP and UDP headers.


def round_trips(
    near: socket.socket, far: socket.socket, count: int, gap: float, patience: float
) -> list[float]:
    """Echo probes off `far`, `gap` seconds apart, until `count` return or `patience` runs out."""
    times_ms: list[float] = []
    next_probe = start = time.monotonic()
    while len(times_ms) < count and (now := time.monotonic()) < start + patience:
        if now >= next_probe:
            near.sendto(_STAMP.pack(now), far.getsockname())
            next_probe = now + gap
        readable = select.select([near, far], [], [], max(0, next_probe - time.monotonic()))[0]
        if far in readable:
            far.sendto(*far.recvfrom(_STAMP.size))
        if near in readable:
            (sent,) = _STAMP.unpack(near.recv(_STAMP.size))
            times_ms.append((time.monotonic() - sent) * 1000)
    return times_ms
