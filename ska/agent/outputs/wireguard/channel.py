"""The UDP port on which agents talk, outside the tunnel."""

import asyncio
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ska.agent.outputs.wireguard.refresh import DATAGRAM_BYTES
from ska.errors import ConfigError

Destination = tuple[Any, ...]

_READS_PER_TURN = 64


class Channel:
    def __init__(self, receive: Callable[[bytes, Destination], None]) -> None:
        self._receive = receive
        self._dual = socket.has_dualstack_ipv6()
        self._socket = socket.socket(
            socket.AF_INET6 if self._dual else socket.AF_INET, socket.SOCK_DGRAM
        )
        self._socket.setblocking(False)
        self._mark = 0

    def open(self, port: int) -> None:
        if self._dual:
            self._socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        try:
            self._socket.bind(("", port))
        except OSError as error:
            raise ConfigError(
                f"cannot listen on UDP port {port}: {error.strerror}; "
                "stop what uses it, or give the interface another port in agent.toml"
            ) from None
        asyncio.get_running_loop().add_reader(self._socket.fileno(), self._read)

    def mark(self, fwmark: int) -> None:
        """Carry WireGuard's own mark, which keeps packets out of a default route through it."""
        if sys.platform == "linux" and fwmark != self._mark and self._socket.fileno() >= 0:
            value = fwmark.to_bytes(4, sys.byteorder)
            try:
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, value)
            except PermissionError:
                raise ConfigError(
                    "cannot give the agent's packets the interface's fwmark; grant CAP_NET_ADMIN"
                ) from None
            self._mark = fwmark

    def destination(self, host: str, port: int) -> Destination:
        return f"::ffff:{host}" if self._dual and ":" not in host else host, port

    def send(self, datagram: bytes, destination: Destination) -> None:
        # What cannot be sent counts as lost, which the protocol allows for.
        with suppress(OSError):
            self._socket.sendto(datagram, destination)

    def close(self) -> None:
        if self._socket.fileno() >= 0:
            asyncio.get_running_loop().remove_reader(self._socket.fileno())
            self._socket.close()

    def _read(self) -> None:
        for _ in range(_READS_PER_TURN):
            try:
                datagram, source = self._socket.recvfrom(DATAGRAM_BYTES + 1)
            except OSError:
                return
            self._receive(datagram, source)
