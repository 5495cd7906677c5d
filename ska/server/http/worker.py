"""One worker process of `ska serve`."""

import asyncio
import logging.config
import multiprocessing
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import uvloop

from ska.common import listener, logs
from ska.errors import SkaError
from ska.protocol.observer import Observer
from ska.server.directory import CREDENTIAL, Directory
from ska.server.http.entrance import Entrance
from ska.server.http.handler import Handler
from ska.server.http.metrics import Tally
from ska.server.http.watches import Watches
from ska.server.service.answers import Service
from ska.server.service.upkeep import Upkeep

_UPKEEP_SECONDS = 5
_WATCH_GRACE_SECONDS = 1
_REPORT_SECONDS = 0.25


def run(
    path: Path,
    sock: socket.socket,
    limits: tuple[int, int],
    grace: float,
    channel: socket.socket | None,
    make_observer: Callable[[], Observer],
) -> None:
    # A terminal's Ctrl-C reaches the whole group, and the parent passes it on as SIGTERM.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    logging.config.dictConfig(logs.CONFIG)
    threading.Thread(target=_follow_parent, daemon=True).start()
    with _open(path) as directory:
        service = Service(directory, make_observer())
        stopped = threading.Event()
        keeper = threading.Thread(target=_keep_up, args=(directory, service, stopped))
        keeper.start()
        try:
            uvloop.run(_serve(directory, service, sock, limits, grace, Tally(channel)))
        finally:
            stopped.set()
            keeper.join()


def _open(path: Path) -> Directory:
    while True:
        try:
            with ExitStack() as stack:
                directory = stack.enter_context(Directory(path))
                directory.unlock()
                stack.pop_all()
                return directory
        except SkaError as error:
            # A worker that replaces another may find the store or the vault away. It accepts
            # only once it can serve, so the others get its connections meanwhile.
            logs.log(str(error), logging.ERROR)
            time.sleep(1)


async def _serve(
    directory: Directory,
    service: Service,
    sock: socket.socket,
    limits: tuple[int, int],
    grace: float,
    tally: Tally,
) -> None:
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    tls = listener.server_context(directory.route.ca.decode(), directory.path / CREDENTIAL)
    entrance, idle = Entrance(directory.config), directory.config.client_timeout
    limit, watches = limits[0], Watches(directory, limits[1])
    handler = Handler(directory, service, tally, watches, entrance)
    polling = asyncio.create_task(watches.poll())
    async with listener.Listener(
        sock, handler, tls, limit=limit, idle=idle, grace=grace, meet=entrance.meet
    ) as door:
        while not stop.is_set():
            tally.report(door.connections, watches.count, door.troubles)
            with suppress(TimeoutError):
                async with asyncio.timeout(_REPORT_SECONDS if tally.is_wanted else None):
                    await stop.wait()
        polling.cancel()
        # First, or each watch that is answered would come straight back.
        door.stop_accepting()
        await watches.end(_WATCH_GRACE_SECONDS)


def _follow_parent() -> None:
    """An orphaned worker would keep the port and go on serving."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGKILL)


def _keep_up(directory: Directory, service: Service, stopped: threading.Event) -> None:
    upkeep = Upkeep(directory)
    while not stopped.is_set():
        service.throttle.forget_idle()
        try:
            upkeep.run()
        except SkaError as error:
            logs.log(str(error), logging.ERROR)
        except Exception:
            # The thread must go on, or nothing would expire any more.
            logs.logger.exception("upkeep failed")
        stopped.wait(_UPKEEP_SECONDS)
