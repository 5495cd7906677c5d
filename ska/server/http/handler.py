"""What one worker does with an HTTP request."""

import asyncio
import logging
import time
from functools import partial

from aiohttp import web

from ska.common.listener import set_aside
from ska.common.logs import log, logger
from ska.errors import AuthenticationFailed, SkaError
from ska.protocol import envelope
from ska.protocol.envelope import Status
from ska.server.directory import Directory
from ska.server.http.entrance import Entrance, is_certified
from ska.server.http.health import Health
from ska.server.http.metrics import Tally
from ska.server.http.queue import Queue
from ska.server.http.watches import Watches
from ska.server.service.answers import Admitted, Quiet, Service
from ska.server.service.dispatch import Answer
from ska.server.service.door import OPENING_BYTES, Visit
from ska.server.service.throttle import Busy
from ska.server.vault import VaultUnavailable

CROWDED = 256
# A fleet does these all day, so only the metrics count them unless they fail.
_ROUTINE = ("health", "watch", "sync")
_UNEVENTFUL = ("ok", Status.QUIET, Status.CHANGED)


class _Rejected(Exception):
    """An answer that needs no key, and that the device therefore cannot trust."""

    def __init__(self, status: int, reason: str) -> None:
        self.status = status
        self.reason = reason


class Handler:
    def __init__(
        self,
        directory: Directory,
        service: Service,
        tally: Tally,
        watches: Watches,
        entrance: Entrance,
    ) -> None:
        self._entrance = entrance
        self._directory = directory
        self._service = service
        self._tally = tally
        self._watches = watches
        self._health = Health(directory)
        self._calls = Queue(crowded=CROWDED, share=16)
        self._exchanges = Queue(crowded=0, share=4)
        self._request_limit = 0

    async def __call__(self, request: web.BaseRequest) -> web.Response:
        started = time.perf_counter()
        facts = {"client": self._entrance.client(request), "operation": "other", "outcome": "ok"}
        try:
            response = await self._route(request, facts)
        except Exception as error:
            rejected = _rejection(error)
            response = web.Response(status=rejected.status, text=f"{rejected.reason}\n")
            response.force_close()
            facts["outcome"] = rejected.reason
        seconds, status = time.perf_counter() - started, response.status
        self._tally.count(facts["operation"], facts["outcome"], seconds)
        if facts["operation"] not in _ROUTINE or facts["outcome"] not in _UNEVENTFUL:
            log("request", logging.INFO, **facts, status=status, ms=round(seconds * 1000, 2))
        return response

    async def _route(self, request: web.BaseRequest, facts: dict[str, str]) -> web.Response:
        """Without mutual TLS, nothing reads the store before a pass has opened."""
        certified, path = is_certified(request), request.path
        # Under any prefix: a proxy may leave it on, and a device may know only an earlier one.
        if request.method == "GET" and path.endswith(envelope.PATH):
            facts["operation"] = "health"
            return web.Response(status=405, headers={"Allow": "POST"})
        if request.method == "GET" and path.endswith("/health") and certified:
            response = await self._health.answer()
            facts.update(operation="health", outcome="ok" if response.status == 200 else "failing")
            return response
        if request.method != "POST" or not path.endswith(envelope.PATH):
            raise _Rejected(404, "not found")
        body, door = await self._read(request, facts["client"], certified), self._service.door
        if certified and door.lacks_pass(body):
            # Only its address says whose the request is.
            visit = await self._calls.run(facts["client"], partial(door.open_without_pass, body))
        else:
            visit = door.open(body)
        visit = visit._replace(origin=facts["client"])
        answer = await self._answer(request, visit)
        facts.update(device=answer.device, operation=answer.operation, outcome=answer.outcome)
        return web.Response(body=answer.body)

    async def _answer(self, request: web.BaseRequest, visit: Visit) -> Answer:
        begun = await self._calls.run(visit.sender, partial(self._service.begin, visit))
        if isinstance(begun, Admitted):
            return await self._exchanges.run(visit.sender, partial(self._service.finish, begun))
        if isinstance(begun, Quiet):
            with (
                self._watches.hold(visit.holder.device_id, visit.sender, begun.meta.era) as status,
                set_aside(request),
            ):
                return self._service.end_watch(begun, await status)
        return begun

    async def _read(self, request: web.BaseRequest, client: str, certified: bool) -> bytes:
        if (length := request.content_length) is None:
            raise _Rejected(411, "length required")
        if certified:
            await self._check_length(length, client)
        if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        try:
            async with asyncio.timeout(self._directory.config.client_timeout):
                opening = b""
                if length > self._request_limit:
                    opening = await request.content.readexactly(min(length, OPENING_BYTES))
                    self._service.door.check_opening(opening)
                    await self._check_length(length, client)
                return opening + await request.content.read()
        except TimeoutError:
            raise _Rejected(408, "too slow") from None

    async def _check_length(self, length: int, client: str) -> None:
        if length > self._request_limit:
            # A larger scheme may have been enabled since the limit was last read.
            self._request_limit = await self._calls.run(client, self._read_limit)
            if length > self._request_limit:
                raise _Rejected(413, "too large")

    def _read_limit(self) -> int:
        with self._directory.store.reading() as records:
            # Twice, as 0.1 stored a limit that had no room for prekeys and statements.
            return 2 * records.decisions.meta().request_limit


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
