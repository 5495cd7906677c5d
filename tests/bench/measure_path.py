"""Measure what a path really does. Run as a module, it prints the figures as JSON."""

import json
import select
import socket
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from bench.net import Conditions, NetworkPath

RTTS_MS = (5.4, 30, 200)
LOSS_PCT = 20
LOSS_PACKETS = 3000
RATE_MBIT = 2
WINDOW_RTT_MS = 200
SO_RCVBUFFORCE = 33


def drain(receiver, quiet):
    packets = []
    while select.select([receiver], [], [], quiet)[0]:
        packets.append((receiver.recv(2000), time.monotonic()))
    return packets


def lost(sender, receiver):
    """How many packets of LOSS_PACKETS vanish. Batches are too small to overflow a buffer."""
    arrived = 0
    for _ in range(LOSS_PACKETS // 100):
        for _ in range(100):
            sender.sendto(b"data", receiver.getsockname())
        # Packets keep their order, so once a marker arrives the batch is settled.
        seen = []
        while b"mark" not in seen:
            sender.sendto(b"mark", receiver.getsockname())
            seen += [data for data, _ in drain(receiver, 0.005)]
        arrived += seen.count(b"data")
    arrived += [data for data, _ in drain(receiver, 0.3)].count(b"data")
    return LOSS_PACKETS - arrived


def rate_mbit(sender, receiver):
    """Load only makes arrivals late, so take the slope between the most punctual of each half."""
    count, bits = 200, 1000 * 8
    receiver.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 1 << 20)
    receiver.settimeout(30)
    for _ in range(count):
        sender.sendto(bytes(1000 - 28), receiver.getsockname())
    times = []
    while len(times) < count:
        receiver.recv(2000)
        times.append(time.monotonic())
    first, last = (
        min(half, key=lambda index: times[index] - index * bits / RATE_MBIT / 1e6)
        for half in (range(count // 2 - 15), range(count // 2 + 15, count))
    )
    return (last - first) * bits / (times[last] - times[first]) / 1e6


def download_ms(path, size):
    with path.server.entered():
        listener = socket.create_server((path.server_address, 0))

    def serve():
        with listener.accept()[0] as connection:
            connection.sendall(bytes(size))

    with listener, ThreadPoolExecutor() as pool:
        pool.submit(serve)
        start = time.monotonic()
        with path.client.entered(), socket.create_connection(listener.getsockname()) as client:
            assert len(client.makefile("rb").read(size)) == size
            return (time.monotonic() - start) * 1000


def measure():
    found = {}
    with NetworkPath() as path:
        found["emulator"] = path.emulator
        found["rtt_ms"] = []
        for rtt in RTTS_MS:
            path.apply(Conditions(rtt))
            found["rtt_ms"].append(min(path.round_trips(50)))
        found["check"] = path.shape(Conditions(100, loss_pct=10, rate_mbit=1, jitter_ms=20))

        path.apply(Conditions(40, jitter_ms=20))
        found["jittered_ms"] = path.round_trips(100)

        near, far = path.datagram_pair()
        with near, far:
            path.apply(Conditions(loss_pct=LOSS_PCT))
            found["lost"] = [lost(near, far), lost(far, near)]
            path.apply(Conditions())
            found["lost_when_ideal"] = lost(near, far)
        near, far = path.datagram_pair()
        with near, far:
            path.apply(Conditions(rate_mbit=RATE_MBIT))
            before = path.wire_bytes()
            found["rate_mbit"] = [
                statistics.median(rate_mbit(*ends) for _ in range(3))
                for ends in ((near, far), (far, near))
            ]
            found["bytes"] = [b - a for a, b in zip(before, path.wire_bytes(), strict=True)]

        path.apply(Conditions(WINDOW_RTT_MS))
        found["download_ms"] = []
        for window in (10, 30):
            path.set_initcwnd(window)
            found["download_ms"].append(min(download_ms(path, 25_000) for _ in range(3)))
    return found


if __name__ == "__main__":
    print("MEASURED", json.dumps(measure()))
