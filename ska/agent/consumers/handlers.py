"""What the agent does with an HTTP request from a consumer."""

import json
import logging

from aiohttp import web

from ska.agent.consumers import etsi, skip
from ska.agent.consumers.credentials import Consumer, Consumers
from ska.agent.consumers.keys import Keys
from ska.agent.consumers.requests import Rejected, segments
from ska.agent.metrics import Metrics
from ska.common import handshakes
from ska.common.documents import Json
from ska.common.listener import Handler
from ska.common.logs import log, logger
from ska.errors import SkaError, StorageError

_MONITORING = ("/health", "/metrics")


class Handlers:
    def __init__(
        self, keys: Keys, consumers: Consumers, metrics: Metrics, monitor: Handler
    ) -> None:
        self._keys = keys
        self._consumers = consumers
        self._metrics = metrics
        self._monitor = monitor

    async def answer(self, request: web.BaseRequest) -> web.StreamResponse:
        api, name = (etsi, "etsi") if segments(request)[:1] == ("api",) else (skip, "skip")
        who = ""
        try:
            consumer = self._admit(request)
            who = consumer.name
            if request.path in _MONITORING:
                return await self._monitor(request)
            body = await api.answer(request, self._keys.limited_to(consumer.peers))
            # The request may have waited, for its own body or for the key server.
            self._admit(request)
            status = 200
        except SkaError as error:
            status, body = api.failure(error)
            # Not the path, which may hold a key that was pasted in place of an id.
            level = logging.ERROR if status >= 500 else logging.WARNING
            log("request failed", level, api=name, status=status, consumer=who, reason=str(error))
        except ConnectionError:
            raise
        except Exception:
            logger.exception("a request failed")
            status, body = api.failure(Rejected(500, "the agent failed; see its log"))
        self._metrics.requests.labels(name, status).inc()
        return _json(status, body)

    def _admit(self, request: web.BaseRequest) -> Consumer:
        if not (tls := request.get_extra_info("ssl_object")):
            raise ConnectionResetError
        try:
            if certificate := tls.getpeercert(binary_form=True):
                consumer = self._consumers.with_certificate(certificate)
            else:
                consumer = self._consumers.with_psk(handshakes.psk_of(tls))
        except StorageError as error:
            raise Rejected(401, str(error)) from None
        if not consumer:
            named = request.get_extra_info("peercert")
            name = named["subject"][0][0][1] if named else handshakes.psk_of(tls).identity
            raise Rejected(
                401, f"the consumer {name} was revoked or lost; add it with `ska consumer`"
            )
        return consumer


def _json(status: int, body: Json) -> web.Response:
    # A GET takes a key, so nothing may keep or repeat its answer.
    headers = {"Content-Type": "application/json", "Cache-Control": "no-store"}
    if status == 405:
        headers["Allow"] = "GET"
    return web.Response(status=status, body=json.dumps(body).encode(), headers=headers)
