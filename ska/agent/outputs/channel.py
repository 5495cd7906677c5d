"""A UDP port on which agents talk, outside any tunnel. Outputs that name one port share it."""

import asyncio
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from ska.agent.outputs.refresh import DATAGRAM_BYTES, HEADER_BYTES
from ska.errors import ConfigError

_READS_PER_TURN = 64


class Way(NamedTuple):
    to: tuple[Any, ...]
    via: tuple[tuple[int, int, bytes], ...] = ()
    """The local address to send from. A NAT lets answers in only from the one dialled."""


class Channel:
    def __init__(self, port: int) -> None:
        self.routes: dict[bytes, Callable[[bytes, Way], None]] = {}
        """Who receives the datagrams with each header."""
        self.users: dict[object, Callable[[], None]] = {}
        """How each counts a datagram that is for nobody."""
        self._dual = socket.has_dualstack_ipv6()
        self._socket = sock = socket.socket(
            socket.AF_INET6 if self._dual else socket.AF_INET, socket.SOCK_DGRAM
        )
        self._mark = 0
        sock.setblocking(False)
        if self._dual:
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_RECVPKTINFO, 1)
        else:
            sock.setsockopt(socket.IPPROTO_IP, socket.IP_PKTINFO, 1)
        try:
            sock.bind(("", port))
        except OSError as error:
            sock.close()
            raise ConfigError(
                f"cannot listen on UDP port {port}: {error.strerror}; "
                "stop what uses it, or give the output another port in agent.toml"
            ) from None
        asyncio.get_running_loop().add_reader(sock.fileno(), self._read)

    def mark(self, fwmark: int) -> None:
        """Carry WireGuard's own mark, which keeps packets out of a default route through it."""
        if fwmark != self._mark and self._socket.fileno() >= 0:
            value = fwmark.to_bytes(4, sys.byteorder)
            try:
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, value)
            except PermissionError:
                raise ConfigError(
                    "cannot give the agent's packets the interface's fwmark; grant CAP_NET_ADMIN"
                ) from None
            self._mark = fwmark

    def way(self, host: str, port: int) -> Way:
        address, _, zone = host.partition("%")
        with suppress(OSError):
            if zone:
                return Way(
                    (address, port, 0, int(zone) if zone.isdigit() else socket.if_nametoindex(zone))
                )
        return Way((f"::ffff:{host}" if self._dual and ":" not in host else address, port))

    def send(self, datagram: bytes, way: Way) -> None:
        # What cannot be sent counts as lost, which the protocol allows for.
        with suppress(OSError):
            self._socket.sendmsg([datagram], way.via, 0, way.to)

    def close(self) -> None:
        if self._socket.fileno() >= 0:
            asyncio.get_running_loop().remove_reader(self._socket.fileno())
            self._socket.close()

    def _read(self) -> None:
        for _ in range(_READS_PER_TURN):
            try:
                datagram, facts, _, source = self._socket.recvmsg(DATAGRAM_BYTES + 1, 64)
            except OSError:
                return
            if receive := self.routes.get(datagram[:HEADER_BYTES]):
                via = tuple((level, kind, self._any_interface(data)) for level, kind, data in facts)
                receive(datagram, Way(source, via))
            else:
                for count in self.users.values():
                    count()

    def _any_interface(self, packet_info: bytes) -> bytes:
        """The way back may be another than the way in."""
        return packet_info[:16] + bytes(4) if self._dual else bytes(4) + packet_info[4:]
