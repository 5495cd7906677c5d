"""`GET /health`, on the server's port and on the metrics port."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Generic, TypeVar

from aiohttp import web

from ska.errors import SkaError
from ska.server.directory import Directory
from ska.server.service import checks
from ska.server.vault import KeyLost

T = TypeVar("T")

_STORE_SECONDS = 5
_VAULT_SECONDS = 0.8
# Anyone who reaches the metrics port can ask, so a look at the store is not had at any rate.
_PAUSE_SECONDS = 0.02


class Shared(Generic[T]):
    """Blocking work that runs once for all who ask at the same time, and so takes one thread."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._work = work
        self._running: asyncio.Future[T] | None = None

    async def result(self, patience: float) -> T:
        if not self._running or self._running.done():
            outcome: Future[T] = Future()
            # A daemon, as work that hangs must not keep the process from ending.
            thread = threading.Timer(_PAUSE_SECONDS, self._run, [outcome])
            thread.daemon = True
            thread.start()
            self._running = asyncio.wrap_future(outcome)
        return await asyncio.wait_for(asyncio.shield(self._running), patience)

    def _run(self, outcome: "Future[T]") -> None:
        try:
            outcome.set_result(self._work())
        except Exception as error:
            outcome.set_exception(error)


class Health:
    def __init__(self, directory: Directory) -> None:
        self._store = Shared(partial(_failure, checks.check_store, directory))
        self._vault = Shared(partial(_failure, checks.check_vault, directory))
        self._unlocked = Shared(partial(_failure, lambda it: it.store.unlock(), directory))

    async def answer(self, failing: Sequence[str] = ()) -> web.Response:
        """A KMS that is away leaves calls working, so the node is degraded, and stays in use."""
        store, unlocked, vault = await asyncio.gather(
            _problem(self._store, _STORE_SECONDS, "the store"),
            _problem(self._unlocked, _STORE_SECONDS, "the store or the vault"),
            _problem(self._vault, _VAULT_SECONDS, "the vault"),
        )
        problems = [
            *failing,
            *dict.fromkeys(str(each) for each in (store, unlocked, vault) if each),
        ]
        if failing or store or unlocked or isinstance(vault, KeyLost):
            return web.json_response({"status": "failing", "problems": problems}, status=503)
        if problems:
            return web.json_response({"status": "degraded", "problems": problems})
        return web.json_response({"status": "ok"})


def _failure(check: Callable[[Directory], None], directory: Directory) -> SkaError | None:
    try:
        check(directory)
    except SkaError as error:
        return error
    return None


async def _problem(check: Shared[SkaError | None], patience: float, what: str) -> SkaError | None:
    try:
        return await check.result(patience)
    except TimeoutError:
        return SkaError(f"{what} did not answer in {patience} s; check its load and its locks")
