"""The server's port: mutual TLS, and plain HTTP and the word of proxies where configured."""

import socket

from aiohttp import web

from ska.common import listener
from ska.common.addresses import read_ip
from ska.server.config import PROXY_PROTOCOL, Config
from ska.server.http import forwarding

_TLS_HANDSHAKE = b"\x16"


class Entrance:
    def __init__(self, config: Config) -> None:
        self._takes_plain_http = config.takes_plain_http
        self._proxies = config.proxies
        self._header = config.client_address.lower()

    async def meet(self, sock: socket.socket, client: str) -> listener.Arrival:
        if self._header == PROXY_PROTOCOL and self._is_proxy(client):
            header = await listener.peek(sock, forwarding.read_header)
            if header.length:
                sock.recv(header.length)
            client = header.client or client
        # Both on one port, so that a fleet can move from one to the other.
        is_plain = (
            self._takes_plain_http
            and await listener.peek(sock, lambda opening: opening[:1] or None) != _TLS_HANDSHAKE
        )
        return listener.Arrival(client, is_plain)

    def client(self, request: web.BaseRequest) -> str:
        peer = listener.client_of(request)
        # Inside mutual TLS, no proxy can have written a header.
        if self._header == PROXY_PROTOCOL or is_certified(request) or not self._is_proxy(peer):
            return peer
        if self._header == "forwarded":
            hops = [each.get("for", "") for each in request.forwarded]
        else:
            hops = ",".join(request.headers.getall(self._header, ())).split(",")
        return forwarding.first_stranger(hops, self._is_proxy) or peer

    def _is_proxy(self, client: str) -> bool:
        ip = read_ip(client) if self._proxies else None
        return ip is not None and any(ip in network for network in self._proxies)


def is_certified(request: web.BaseRequest) -> bool:
    """Whether it came over mutual TLS, which is the only TLS that the port speaks."""
    return request.get_extra_info("ssl_object") is not None
