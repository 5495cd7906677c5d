"""`GET /health`, on the server's port and on the metrics port."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial

from aiohttp import web

from ska.common.threads import Shared
from ska.errors import SkaError
from ska.server.directory import Directory
from ska.server.service import checks
from ska.server.vault import KeyLost

_STORE_SECONDS = 5
_VAULT_SECONDS = 0.8


class Health:
    def __init__(self, directory: Directory) -> None:
        self._store = Shared(partial(_failure, checks.check_store, directory))
        self._vault = Shared(partial(_failure, checks.check_vault, directory))
        self._unlocked = Shared(partial(_failure, lambda it: it.unlock(), directory))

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
