"""`GET /health`, on the server's port and on the metrics port."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from aiohttp import web

from ska.common.logs import log
from ska.common.threads import Shared
from ska.errors import SkaError
from ska.server.directory import Directory
from ska.server.service import checks
from ska.server.vault import KeyLost

_STORE_SECONDS = 5
_CAUSE_SECONDS = 2
_VAULT_SECONDS = 0.8
STATUSES = "ok", "degraded", "failing"


class Health:
    def __init__(self, directory: Directory) -> None:
        self._store = Shared(partial(_failure, checks.check_store, directory))
        self._ready = Shared(
            partial(_failure, lambda it: it.store.database.check_ready(), directory)
        )
        self._vault = Shared(partial(_failure, checks.check_vault, directory))
        self._unlocked = Shared(partial(_failure, lambda it: it.unlock(), directory))
        self._logged = "ok"

    async def answer(self, failing: Sequence[str] = ()) -> web.Response:
        status, problems = await self.check(failing)
        body = {"status": status, "problems": problems} if problems else {"status": status}
        return web.json_response(body, status=503 if status == "failing" else 200)

    async def check(self, failing: Sequence[str] = ()) -> tuple[str, list[str]]:
        """A KMS that is away leaves calls working, so the node is degraded, and stays in use."""
        store, unlocked, vault = await asyncio.gather(
            self._store_problem(),
            _problem(self._unlocked, _STORE_SECONDS, "the store or the vault"),
            _problem(self._vault, _VAULT_SECONDS, "the vault"),
        )
        problems = list(dict.fromkeys(str(each) for each in (store, unlocked, vault) if each))
        is_failing = store or unlocked or isinstance(vault, KeyLost)
        status = "failing" if is_failing else "degraded" if problems else "ok"
        if status != self._logged:
            self._logged, level = status, logging.ERROR if problems else logging.INFO
            log("health changed", level, status=status, problems=problems)
        return "failing" if failing else status, [*failing, *problems]

    async def _store_problem(self) -> SkaError | None:
        try:
            return await self._store.result(_STORE_SECONDS)
        except TimeoutError:
            # The database may know what holds the write up.
            with suppress(TimeoutError):
                if cause := await self._ready.result(_CAUSE_SECONDS):
                    return cause
            return _silence("the store", _STORE_SECONDS)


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
        return _silence(what, patience)


def _silence(what: str, patience: float) -> SkaError:
    return SkaError(f"{what} did not answer in {patience} s; check its load and its locks")
