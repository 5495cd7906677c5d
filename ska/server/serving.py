"""`ska serve`: worker processes behind mutual TLS 1.3."""

import logging
import multiprocessing
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from granian import Granian
from granian.constants import HTTPModes, Interfaces, Loops, SSLProtocols
from granian.http import HTTP1Settings
from granian.log import LogLevels

from ska import logs
from ska.errors import SkaError
from ska.files import Locked, StrPath
from ska.protocol.observer import Observer
from ska.server import connections, directory, listening, metrics, upkeep
from ska.server.api import Server
from ska.server.app import STOP_SECONDS, App
from ska.server.config import Address
from ska.server.connections import Door
from ska.server.metrics import Tally

CREDENTIAL = "server.pem"
_UPKEEP_SECONDS = 5
_DOOR_SECONDS = 0.25
_BACKLOG = 4096
_HEADER_BYTES = 16 * 1024


def serve(
    path: StrPath,
    *,
    workers: int | None = None,
    listen: Address | None = None,
    make_observer: Callable[[], Observer] = Observer,
) -> None:
    """Serve until SIGINT or SIGTERM. Each worker gets `make_observer` by pickle, and calls it."""
    with Server.open(path) as server:
        server.store.unlock()
        config, path = server.config, server.path
    address = free_address(listen or config.listen)
    metrics_address = config.metrics and free_address(config.metrics, "as metrics in ska.toml")
    hosts = list(dict.fromkeys(each.host for each in config.addresses))
    # Made at each start, so that it always names the configured URLs.
    credential = directory.open_authority(path).credential("SKA key server", hosts)
    with Locked(path) as locked:
        locked.replace({CREDENTIAL: credential.reveal()})
    granian = Granian(
        "ska",
        address=address.host,
        port=address.port,
        interface=Interfaces.ASGI,
        loop=Loops.uvloop,
        workers=workers or config.workers,
        http=HTTPModes.http1,
        http1_settings=HTTP1Settings(
            header_read_timeout=1000 * config.client_timeout, max_buffer_size=_HEADER_BYTES
        ),
        websockets=False,
        backlog=_BACKLOG,
        ssl_cert=path / CREDENTIAL,
        ssl_key=path / CREDENTIAL,
        ssl_ca=path / directory.CA,
        ssl_client_verify=True,
        ssl_protocol_min=SSLProtocols.tls13,
        respawn_failed_workers=True,
        workers_kill_timeout=STOP_SECONDS + 2,
        log_level=LogLevels.error,
        log_dictconfig=logs.CONFIG,
    )
    limit = connections.fit_descriptors(config.max_connections)
    make_door = partial(Door, address.port, limit, counting=bool(config.metrics))
    logs.log("starting", address=str(address), urls=config.urls, workers=granian.workers)
    with metrics.exported(path, config, metrics_address) as channel:
        start_worker = partial(_start_worker, path, make_observer, make_door, channel)
        granian.serve(target_loader=start_worker, wrap_loader=False)
    logs.log("stopped")


def free_address(wanted: Address, where: str = "with --listen") -> Address:
    """Resolve an address, and check that it is free: workers share a port without a word."""
    with listening.bind(wanted, where) as taken:
        return Address(taken.getsockname()[0], wanted.port)


def _start_worker(
    path: Path,
    make_observer: Callable[[], Observer],
    make_door: Callable[[], Door],
    channel: socket.socket | None,
) -> App:
    threading.Thread(target=_follow_parent, daemon=True).start()
    while True:
        try:
            with ExitStack() as stack:
                server = stack.enter_context(Server.open(path))
                server.store.unlock()
                stack.pop_all()
            break
        except SkaError as error:
            # A worker that replaces another may find the store or the vault away. It listens
            # only once it can serve, so the others get its connections meanwhile.
            logs.log(str(error), logging.ERROR)
            time.sleep(1)
    door, tally = make_door(), Tally(channel)
    app = App(server, make_observer(), door, tally)
    threading.Thread(target=_keep_door, args=(door, tally), daemon=True).start()
    threading.Thread(target=_keep_up, args=(server, app), daemon=True).start()
    return app


def _follow_parent() -> None:
    """An orphaned worker would keep the port and go on serving."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGKILL)


def _keep_door(door: Door, tally: Tally) -> None:
    while True:
        try:
            tally.report(*door.keep())
        except Exception:
            # The thread must go on, or the limit would lapse unseen.
            logs.logger.exception("a look at the connections failed")
        time.sleep(_DOOR_SECONDS)


def _keep_up(server: Server, app: App) -> None:
    while True:
        app.service.throttle.forget_idle()
        try:
            upkeep.purge(server, int(time.time()))
            server.store.unlock()
            upkeep.destroy_retired_keys(server, int(time.time()))
        except SkaError as error:
            logs.log(str(error), logging.ERROR)
        except Exception:
            # The thread must outlive a damaged row, or nothing would expire any more.
            logs.logger.exception("upkeep failed")
        time.sleep(_UPKEEP_SECONDS)
