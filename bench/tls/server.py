"""The TLS server's process. It serves one connection for each order from the benchmark."""

import socket
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from bench.tls import exchange
from bench.tls.contenders import Contender
from bench.tls.ends import RUN_ERRORS, End


def _serve_one(
    end: End, contender: Contender, folder: Path, listener: socket.socket, control: Connection
) -> dict[str, Any]:
    context = end.context(contender, folder)
    control.send("ready")
    cpu = time.process_time()
    with listener.accept()[0] as sock:
        sock.settimeout(listener.gettimeout())
        tls = exchange.serve(context, sock)
        cpu = time.process_time() - cpu
        # Wait for the client to close, so that the checks take no CPU from its download.
        wait([sock, control])
    return {
        "digest": exchange.check_negotiated(tls, contender, server=True),
        "server_cpu_ms": cpu * 1000,
        "key_ms": end.key_ms,
    }


def main() -> None:
    control = Connection(int(sys.argv[1]))
    listener = socket.socket(fileno=int(sys.argv[2]))
    with suppress(EOFError, ConnectionError):
        keying, timeout = control.recv()
        listener.settimeout(timeout)
        end = End(server=True, keying=keying)
        while True:
            contender, folder = control.recv()
            try:
                report = _serve_one(end, contender, folder, listener, control)
            except RUN_ERRORS as error:
                report = {"error": end.explain(error)}
            control.send(report)
