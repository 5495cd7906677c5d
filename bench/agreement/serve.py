"""The throwaway server's process: `ska serve`, with what only a caller in process can add."""

import argparse
import os
import signal
import socket
import threading
import time
from functools import partial
from pathlib import Path

from bench.agreement.timer import StageLog
from bench.net import Namespace
from ska.protocol.observer import Observer
from ska.server.http.supervisor import serve


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("--dir", required=True)
    parser.add_argument("--parent", type=int, required=True)
    parser.add_argument("--workers", type=int)
    parser.add_argument("--stage-log", type=Path)
    parser.add_argument("--outside")
    return parser.parse_args()


def _connect_from(outside: str | None) -> None:
    """Only the listener belongs behind the emulated path; the KMS is on the real network."""
    if outside:
        socket.create_connection = Namespace(outside).entered()(socket.create_connection)


def _stop_after(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os.kill(os.getpid(), signal.SIGTERM)


def main() -> None:
    args = _arguments()
    threading.Thread(target=_stop_after, args=(args.parent,), daemon=True).start()
    _connect_from(args.outside)
    make_observer = partial(StageLog, args.stage_log) if args.stage_log else Observer
    serve(args.dir, workers=args.workers, make_observer=make_observer)


if __name__ == "__main__":
    main()
elif __name__ == "__mp_main__":
    # multiprocessing imports this module under that name in each worker, before the worker starts.
    _connect_from(_arguments().outside)
