"""Two namespaces joined by a path with chosen delay, jitter, loss and rate."""

import fcntl
import json
import os
import socket
import struct
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from bench.errors import BenchError
from bench.net import probe
from bench.net.conditions import MTU, Conditions
from bench.net.namespace import Namespace, Unavailable

DEVICE = "bench0"
CHECK_PROBES = 11
CHECK_ATTEMPTS = 5
# Linux's default. Fixed, because a host that prefers BBR would pace the first flight.
CONGESTION_CONTROL = "cubic"
_ROUTE = "dev", DEVICE, "congctl", CONGESTION_CONTROL
_ETHERNET_HEADER_BYTES = 14
_TUNSETIFF = 0x400454CA
_IFF_TUN_NO_PI = 0x1001


class CheckFailed(BenchError):
    """The path does not have the round trip that was asked for."""


class NetworkPath:
    """An ideal path between `client` and `server`, until `shape` says otherwise.

    `emulator` is "netem" where the kernel has it, and else "tun-relay", the stand-in.
    """

    # From the block reserved for benchmarks (RFC 2544).
    client_address = "198.18.0.1"
    server_address = "198.18.0.2"

    def __init__(self) -> None:
        self._relay: subprocess.Popen[bytes] | None = None
        with ExitStack() as stack:
            self.client = stack.enter_context(Namespace())
            self.server = stack.enter_context(Namespace())
            self._ends = (
                (self.client, self.client_address, self.server_address),
                (self.server, self.server_address, self.client_address),
            )
            self.emulator = "netem" if self._has_netem() else "tun-relay"
            if self.emulator == "netem":
                self._add_veth()
            else:
                self._tuns = [self._add_tun(end, stack) for end in (self.client, self.server)]
            self._configure()
            stack.callback(self._stop_relay)
            self.apply(Conditions())
            self._cleanup = stack.pop_all()

    def shape(self, conditions: Conditions) -> dict[str, Any]:
        """Apply `conditions` and check the round trip. Returns what a cell should record."""
        # Jitter would hide an error of a millisecond, so it is added after the check.
        self.apply(replace(conditions, jitter_ms=0.0))
        measured = self._check(conditions)
        if conditions.jitter_ms:
            self.apply(conditions)
        return {"emulator": self.emulator, "measured_rtt_ms": round(measured, 3)}

    def apply(self, conditions: Conditions) -> None:
        """Apply `conditions` unchecked. Packets in flight may be lost."""
        self.conditions = conditions
        if self.emulator == "netem":
            self._start_netem()
        else:
            self._start_relay()

    def set_initcwnd(self, segments: int) -> None:
        """Set the initial congestion window of new connections, at both ends."""
        for end, _, peer in self._ends:
            # The receive window has to let the first flight through.
            windows = "initcwnd", str(segments), "initrwnd", str(max(2 * segments, 64))
            end.run("ip", "route", "replace", peer, *_ROUTE, *windows)
            end.sysctl("ipv4.tcp_rmem", f"4096 {max(131072, 8 * MTU * segments)} {32 << 20}")

    def wire_bytes(self) -> tuple[int, int]:
        """Bytes that the client has sent and received so far, IP headers and resends included."""
        with self.client.entered():
            lines = Path("/proc/thread-self/net/netstat").read_text().splitlines()
        names, values = (line.split() for line in lines if line.startswith("IpExt:"))
        return int(values[names.index("OutOctets")]), int(values[names.index("InOctets")])

    def datagram_pair(self) -> tuple[socket.socket, socket.socket]:
        """A bound UDP socket at the client and another at the server."""
        pair = []
        for end, address, _ in self._ends:
            with end.entered():
                pair.append(socket.socket(type=socket.SOCK_DGRAM))
            pair[-1].bind((address, 0))
        return pair[0], pair[1]

    def round_trips(self, count: int) -> list[float]:
        """Measure `count` round trips, in ms, less the probe's own time on the wire."""
        on_wire = 2 * 8 * probe.PROBE_BYTES / self.conditions.bits_per_second
        gap = max(0.003, 2 * on_wire, self.conditions.jitter_ms / 1000)
        delivered = (1 - self.conditions.loss_pct / 100) ** 2
        patience = 5 + self.conditions.rtt_ms / 500 + 3 * count * gap / delivered
        near, far = self.datagram_pair()
        with near, far:
            return [
                ms - on_wire * 1000 for ms in probe.round_trips(near, far, count, gap, patience)
            ]

    def close(self) -> None:
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check(self, conditions: Conditions) -> float:
        for _ in range(CHECK_ATTEMPTS):
            times = sorted(self.round_trips(CHECK_PROBES))
            if not times:
                raise CheckFailed(f"no packet crossed the {self.emulator} path at {conditions}")
            # A busy machine delays the prober too, so the lower quartile speaks for the path.
            measured = times[len(times) // 4]
            if abs(measured - conditions.rtt_ms) <= max(1.0, 0.05 * conditions.rtt_ms):
                return measured
        raise CheckFailed(
            f"the {self.emulator} path has a round trip of {measured:.2f} ms, not the "
            f"{conditions.rtt_ms:g} ms asked for. Other work on this machine may be the cause."
        )

    def _has_netem(self) -> bool:
        try:
            self.client.run("tc", "qdisc", "add", "dev", "lo", "root", "netem")
        except Unavailable:
            return False
        self.client.run("tc", "qdisc", "del", "dev", "lo", "root")
        return True

    def _add_veth(self) -> None:
        # Both ends share an address and skip ARP, whose packets could be delayed or lost.
        peer = "peer", "name", DEVICE, "netns", self.server.path
        self.client.run("ip", "link", "add", DEVICE, "type", "veth", *peer)
        for end, _, _ in self._ends:
            end.run("ip", "link", "set", DEVICE, "address", "02:00:00:00:00:01", "arp", "off")

    @staticmethod
    def _add_tun(end: Namespace, stack: ExitStack) -> int:
        try:
            with end.entered():
                tun = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
            stack.callback(os.close, tun)
            fcntl.ioctl(tun, _TUNSETIFF, struct.pack("16sH22x", DEVICE.encode(), _IFF_TUN_NO_PI))
        except OSError as error:
            raise Unavailable(
                f"the kernel has no netem, and its stand-in cannot use /dev/net/tun "
                f"({error.strerror}). Run `modprobe sch_netem`, or allow access to that device."
            ) from None
        return tun

    def _configure(self) -> None:
        for end, address, peer in self._ends:
            # With segmentation offload, one loss would take a whole burst of packets.
            settings = "mtu", str(MTU), "gso_max_segs", "1", "txqueuelen", "10000"
            end.run("ip", "link", "set", DEVICE, *settings)
            if self.emulator == "tun-relay":
                end.run("tc", "qdisc", "replace", "dev", DEVICE, "root", "noqueue")
            end.run("ip", "address", "add", f"{address}/32", "dev", DEVICE)
            end.run("ip", "link", "set", DEVICE, "up")
            end.run("ip", "route", "add", peer, *_ROUTE)
            # Or each connection would start from what the last one learnt.
            end.sysctl("ipv4.tcp_no_metrics_save", 1)

    def _start_netem(self) -> None:
        wanted = self.conditions
        # Any rate, however high, also stops jitter from reordering packets.
        rule = (
            f"limit {wanted.queue_packets} "
            f"delay {wanted.rtt_ms * 500:.0f}us {wanted.jitter_ms * 500:.0f}us "
            f"loss {wanted.loss_pct:f}% "
            f"rate {wanted.bits_per_second:.0f}bit -{_ETHERNET_HEADER_BYTES}"
        )
        for end, _, _ in self._ends:
            end.run("tc", "qdisc", "replace", "dev", DEVICE, "root", "netem", *rule.split())

    def _start_relay(self) -> None:
        self._stop_relay()
        arguments = *map(str, self._tuns), json.dumps(self.conditions.params)
        self._relay = subprocess.Popen(
            [sys.executable, "-Pc", "from bench.net.relay import main; main()", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=self._tuns,
            start_new_session=True,
        )
        if not (self._relay.stdout and self._relay.stdout.readline()):
            raise BenchError("the packet relay did not start; its error is above")

    def _stop_relay(self) -> None:
        if self._relay is not None:
            relay, self._relay = self._relay, None
            relay.communicate()
