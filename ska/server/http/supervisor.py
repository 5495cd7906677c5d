"""`ska serve`: the process that holds the ports, keeps the workers running and serves metrics."""

import asyncio
import logging.config
import multiprocessing
import resource
import signal
import socket
from collections.abc import Callable
from contextlib import AsyncExitStack, ExitStack, suppress
from functools import partial

from ska.common import addresses, logs
from ska.common.addresses import Address
from ska.common.files import Locked, StrPath
from ska.errors import ConfigError, SkaError
from ska.protocol.observer import Observer
from ska.server.directory import CA, CREDENTIAL, PROBE, Directory, open_ca
from ska.server.http import journal

_GRACE_SECONDS = 8
_KILL_SECONDS = 10
# A worker that dies younger than this, twice running, would do so for ever.
_INFANCY_SECONDS = 5
# Descriptors for the store, the vault and the runtime.
_OWN_FILES = 128


def serve(
    path: StrPath,
    *,
    workers: int | None = None,
    listen: Address | None = None,
    metrics: Address | None = None,
    make_observer: Callable[[], Observer] = Observer,
) -> None:
    """Serve until SIGINT or SIGTERM. Each worker gets `make_observer` by pickle, and calls it."""
    logging.config.dictConfig(logs.CONFIG)
    with ExitStack() as stack:
        directory = stack.enter_context(Directory(path))
        directory.unlock()
        config = directory.config
        address, count = listen or config.listen, workers or config.workers
        sock = stack.enter_context(addresses.bind(address, "with --listen"))
        metrics = metrics or config.metrics
        monitoring = metrics and addresses.bind(metrics, "with --metrics, or in ska.toml")
        route = directory.route
        _write_certificates(directory)
        limits = _fit_descriptors(config.max_connections, config.max_watches)
        logs.log("starting", address=str(address), urls=route.urls, workers=count)
        with journal.copying(directory):
            asyncio.run(_supervise(directory, sock, monitoring, count, limits, make_observer))
        directory.store.database.flush()
    logs.log("stopped")


def _write_certificates(directory: Directory) -> None:
    """At each start, so that they follow the configured URLs and CAs."""
    hosts = list(dict.fromkeys(each.host.rstrip(".") for each in directory.config.addresses))
    first, (*earlier, serving) = open_ca(directory.path), directory.cas
    # For devices that know only the earlier CA.
    chain = b"".join(each.endorse(serving) for each in earlier)
    # The first CA stays at the top of its file, as it names the deployment.
    trusted = b"".join(dict.fromkeys((first.certificate, serving.certificate)))
    with Locked(directory.path) as locked:
        locked.replace({CREDENTIAL: serving.credential("SKA key server", hosts).reveal() + chain})
        if (locked.read(CA) or b"").split() != trusted.split():
            locked.replace({PROBE: serving.credential("probe").reveal(), CA: trusted})


async def _supervise(
    directory: Directory,
    sock: socket.socket,
    monitoring: socket.socket | None,
    count: int,
    limits: tuple[int, int],
    make_observer: Callable[[], Observer],
) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with AsyncExitStack() as stack:
        channel = None
        if monitoring:
            from ska.server.http import monitor

            channel = await stack.enter_async_context(monitor.serving(directory, monitoring))
        work = partial(_work, directory.path, sock, limits, _GRACE_SECONDS, channel, make_observer)
        keepers = [asyncio.create_task(_keep_worker(work)) for _ in range(count)]
        stopping = asyncio.create_task(stop.wait())
        done, _ = await asyncio.wait([stopping, *keepers], return_when=asyncio.FIRST_COMPLETED)
        sock.close()
        for keeper in keepers:
            keeper.cancel()
        await asyncio.wait(keepers)
        for task in done:
            task.result()


def _work(*arguments: object) -> None:
    from ska.server.http import worker  # Only a worker pays for importing this.

    worker.run(*arguments)  # type: ignore[arg-type]


async def _keep_worker(work: Callable[[], None]) -> None:
    loop, replacement = asyncio.get_running_loop(), False
    while True:
        process = multiprocessing.get_context("spawn").Process(target=work)
        process.start()
        born, ended = loop.time(), asyncio.Event()
        loop.add_reader(process.sentinel, ended.set)
        try:
            await ended.wait()
        finally:
            process.terminate()
            with suppress(TimeoutError):
                await asyncio.wait_for(ended.wait(), _KILL_SECONDS)
            loop.remove_reader(process.sentinel)
            process.kill()
            process.join()
        if replacement and loop.time() - born < _INFANCY_SECONDS:
            raise SkaError("a worker died twice in a row; see the lines above for the cause")
        logs.log("a worker died, and is replaced", logging.ERROR, status=process.exitcode)
        replacement = True


def _fit_descriptors(connections: int, watches: int) -> tuple[int, int]:
    """Raise the limit on open files, and return how many of each it allows."""
    wanted = connections + watches
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = wanted + _OWN_FILES
    if soft != resource.RLIM_INFINITY and soft < needed:
        # The system may have a ceiling of its own below the hard limit.
        with suppress(ValueError, OSError):
            room = needed if hard == resource.RLIM_INFINITY else min(needed, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (room, hard))
        soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if soft < 2 * _OWN_FILES and soft < needed:
            raise ConfigError(f"only {soft} files may be open; raise that with `ulimit -n`")
        if (allowed := soft - _OWN_FILES) < wanted:
            connections = min(connections, max(allowed - watches, allowed // 2))
            watches = allowed - connections
            message = "the limit on open files lowers these settings; raise it with `ulimit -n`"
            logs.log(message, logging.WARNING, max_connections=connections, max_watches=watches)
    return connections, watches
