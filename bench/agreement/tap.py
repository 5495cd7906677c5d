"""A TCP relay on loopback that keeps a copy of what clients send, as a wiretap would."""

import select
import socket
import socketserver
import threading
from contextlib import ExitStack, suppress

from ska.common.addresses import Address


class Tap:
    def __init__(self, stack: ExitStack) -> None:
        self._stack, self._streams = stack, list[bytearray]()

    def before(self, server: Address) -> Address:
        """Start relaying to `server`, and return where clients should connect."""
        streams = self._streams

        class Relay(socketserver.BaseRequestHandler):
            def handle(self) -> None:
                streams.append(sent := bytearray())
                with suppress(OSError), socket.create_connection(server) as onward:
                    _carry(self.request, onward, sent)

        relay = self._stack.enter_context(socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay))
        relay.daemon_threads = True
        threading.Thread(target=relay.serve_forever, args=(0.05,), daemon=True).start()
        self._stack.callback(relay.shutdown)
        return Address("127.0.0.1", relay.server_address[1])

    def take(self) -> bytes:
        """What clients have sent on the connections opened since the last call."""
        sent = b"".join(map(bytes, self._streams))
        self._streams.clear()
        return sent


def _carry(client: socket.socket, server: socket.socket, sent: bytearray) -> None:
    for each in client, server:
        each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    while True:
        for source in select.select([client, server], [], [])[0]:
            if not (data := source.recv(1 << 16)):
                return
            if source is client:
                sent += data
            (server if source is client else client).sendall(data)
