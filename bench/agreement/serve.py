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
from ska.server.serving import serve


def _connect_from(outside: str | None) -> None:
    """Only the listener belongs behind the emulated link; the KMS is on the real network."""
    if outside:
        socket.create_connection = Namespace(outside).entered()(socket.create_connection)


def _prepare_worker(stage_log: Path | None, outside: str | None) -> Observer:
    _connect_from(outside)
    return StageLog(stage_log) if stage_log else Observer()


def _stop_after(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os.kill(os.getpid(), signal.SIGTERM)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--dir", required=True)
    parser.add_argument("--parent", type=int, required=True)
    parser.add_argument("--workers", type=int)
    parser.add_argument("--stage-log", type=Path)
    parser.add_argument("--outside")
    args = parser.parse_args()
    threading.Thread(target=_stop_after, args=(args.parent,), daemon=True).start()
    _connect_from(args.outside)
    prepare = partial(_prepare_worker, args.stage_log, args.outside)
    serve(args.dir, workers=args.workers, make_observer=prepare)


if __name__ == "__main__":
    main()
