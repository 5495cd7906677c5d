"""Both ends of a handshake in this process."""

import socket
from concurrent.futures import ThreadPoolExecutor

from bench.tls import chains, exchange
from bench.tls.contexts import Context


def certified(library, contender):
    """The client's and the server's context."""
    ends = [Context(library, contender, server=server) for server in (False, True)]
    for end in ends:
        end.use_certificates(chains.credentials(library, contender))
    return ends


def handshake(client, server):
    """What the client and the server negotiated, and the bytes that it took."""
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        served = pool.submit(exchange.serve, server, listener)
        with socket.socket() as sock:
            measures, negotiated = exchange.download(client, sock, listener.getsockname(), 0)
        return negotiated, served.result()[1], measures["handshake_bytes"]
