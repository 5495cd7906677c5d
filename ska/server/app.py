"""The HTTP face of one worker, as an ASGI application."""

import asyncio
import logging
import os
import time
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from ska.errors import AuthenticationFailed, SkaError
from ska.logs import log, logger
from ska.protocol import messages
from ska.protocol.messages import Kind
from ska.protocol.observer import Observer
from ska.server import wrap_keys
from ska.server.api import Server
from ska.server.connections import Door
from ska.server.metrics import Tally
from ska.server.service import Service
from ska.server.throttle import Busy
from ska.server.vault import VaultUnavailable

T = TypeVar("T")
Message = Mapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

# Requests that one device may have in a lane. Its id is unverified here, and can be made up. So
# in a crowded lane each address has a limit too, and no crowd from one shuts out the others.
MAX_WAITING_EACH = 4
CROWDED = 256
MAX_WAITING_IN_CROWD = 16
STOP_SECONDS = 8


class _Rejected(Exception):
    """An answer that needs no key, and that the device therefore cannot trust."""

    def __init__(self, status: int, reason: str) -> None:
        self.status = status
        self.reason = reason


class _Lane:
    """Threads and a bounded queue, so that slow work of one kind holds up no other."""

    def __init__(self, threads: int) -> None:
        self.pool = ThreadPoolExecutor(threads)
        self._total = 0
        self._waiting: dict[bytes | str, int] = {}

    async def run(self, client: str, device_id: bytes, work: Callable[[], T]) -> T:
        each, nearby = self._waiting.get(device_id, 0), self._waiting.get(client, 0)
        if each >= MAX_WAITING_EACH or (self._total >= CROWDED and nearby >= MAX_WAITING_IN_CROWD):
            raise Busy
        self._total += 1
        self._waiting[device_id], self._waiting[client] = each + 1, nearby + 1
        try:
            return await asyncio.wrap_future(self.pool.submit(work))
        finally:
            self._total -= 1
            for key in (device_id, client):
                if left := self._waiting.pop(key) - 1:
                    self._waiting[key] = left


class App:
    def __init__(self, server: Server, observer: Observer, door: Door, tally: Tally) -> None:
        self.service = Service(server, observer)
        self._door = door
        self._tally = tally
        self._server = server
        self._exchanges = _Lane(threads=4)
        self._calls = _Lane(threads=4)
        self._request_limit = 0

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._live(receive, send)
        started = time.perf_counter()
        facts = {"client": scope["client"][0], "operation": "other", "outcome": "ok"}
        headers = []
        try:
            status, body = 200, await self._route(scope, receive, facts)
        except Exception as error:
            rejected = _rejection(error)
            status, body = rejected.status, f"{rejected.reason}\n".encode()
            facts["outcome"] = rejected.reason
            headers.append((b"connection", b"close"))
        headers.append((b"content-length", b"%d" % len(body)))
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})
        seconds = time.perf_counter() - started
        self._tally.count(facts["operation"], facts["outcome"], seconds)
        if facts["operation"] != "health" or status != 200:
            log("request", logging.INFO, **facts, status=status, ms=round(seconds * 1000, 2))
        return None

    async def _live(self, receive: Receive, send: Send) -> None:
        await receive()
        await send({"type": "lifespan.startup.complete"})
        await receive()
        # Granian has stopped accepting, and closes each connection once its request is answered.
        with suppress(TimeoutError):
            async with asyncio.timeout(STOP_SECONDS):
                while not self._door.is_empty():
                    await asyncio.sleep(0.01)
        await send({"type": "lifespan.shutdown.complete"})

    async def _route(self, scope: Message, receive: Receive, facts: dict[str, str]) -> bytes:
        if (scope["method"], scope["path"]) == ("GET", "/health"):
            facts["operation"] = "health"
            await self._refresh_limit(facts["client"])
            return b'{"status": "ok"}\n'
        if (scope["method"], scope["path"]) != ("POST", messages.PATH):
            raise _Rejected(404, "not found")
        request = await self._read(scope, receive)
        header = messages.unverified_header(request)
        lane = self._calls if header.kind is Kind.CALL else self._exchanges
        work = partial(self.service.answer, request)
        answer = await lane.run(facts["client"], header.device_id, work)
        facts.update(device=answer.device, operation=answer.operation, outcome=answer.outcome)
        return answer.body

    async def _read(self, scope: Message, receive: Receive) -> bytes:
        headers = dict(scope["headers"])
        if b"content-length" not in headers or b"transfer-encoding" in headers:
            raise _Rejected(411, "length required")
        length = int(headers[b"content-length"])
        # A larger scheme may have been enabled since the limit was last read.
        if length > self._request_limit and length > await self._refresh_limit(scope["client"][0]):
            raise _Rejected(413, "too large")
        chunks = []
        try:
            async with asyncio.timeout(self._server.config.client_timeout):
                while True:
                    message = await receive()
                    chunks.append(message.get("body", b""))
                    if not message.get("more_body"):
                        return b"".join(chunks)
        except TimeoutError:
            self._door.hang_up((scope["client"][0], int(scope["client"][1])))
            raise _Rejected(408, "too slow") from None

    async def _refresh_limit(self, client: str) -> int:
        def read() -> int:
            with self._server.store.database.reading() as cursor:
                return wrap_keys.request_limit(cursor)

        self._request_limit = await self._calls.run(client, os.urandom(16), read)
        return self._request_limit


def _rejection(error: Exception) -> _Rejected:
    if isinstance(error, _Rejected):
        return error
    if isinstance(error, AuthenticationFailed):
        return _Rejected(403, "refused")
    if isinstance(error, Busy):
        return _Rejected(429, "busy")
    if isinstance(error, SkaError):
        log(str(error), logging.ERROR)
        return _Rejected(503, "vault" if isinstance(error, VaultUnavailable) else "store")
    logger.exception("a request failed")
    return _Rejected(500, "failed")
