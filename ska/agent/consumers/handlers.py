"""What the agent does with an HTTP request from a consumer."""

import json
import logging

from aiohttp import web

from ska.agent.consumers import etsi, skip
from ska.agent.consumers.certificates import Consumers
from ska.agent.consumers.keys import Keys
from ska.agent.consumers.requests import Rejected
from ska.agent.metrics import Metrics
from ska.common.documents import Json
from ska.common.listener import Handler
from ska.common.logs import log, logger
from ska.errors import SkaError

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
        api, name = (etsi, "etsi") if request.path.startswith(etsi.PREFIX) else (skip, "skip")
        try:
            self._admit(request)
            if request.path in _MONITORING:
                return await self._monitor(request)
            body = await api.answer(request, self._keys)
            # The request may have waited, for its own body or for the key server.
            self._admit(request)
            status = 200
        except SkaError as error:
            status, body = api.failure(error)
            # Not the path, which may hold a key that was pasted in place of an id.
            level = logging.ERROR if status >= 500 else logging.WARNING
            log("request failed", level, api=name, status=status, **_facts(request, error))
        except ConnectionError:
            raise
        except Exception:
            logger.exception("a request failed")
            status, body = api.failure(Rejected(500, "the agent failed; see its log"))
        self._metrics.requests.labels(name, status).inc()
        return _json(status, body)

    def _admit(self, request: web.BaseRequest) -> None:
        tls = request.get_extra_info("ssl_object")
        certificate = tls and tls.getpeercert(binary_form=True)
        if not (certificate and self._consumers.allows(certificate)):
            raise Rejected(401, "this consumer was revoked or lost; add it with `ska consumer`")


def _facts(request: web.BaseRequest, error: SkaError) -> dict[str, str]:
    subject = request.get_extra_info("peercert", {}).get("subject", ())
    return {"consumer": subject[0][0][1] if subject else "", "reason": str(error)}


def _json(status: int, body: Json) -> web.Response:
    # A GET takes a key, so nothing may keep or repeat its answer.
    headers = {"Content-Type": "application/json", "Cache-Control": "no-store"}
    if status == 405:
        headers["Allow"] = "GET"
    return web.Response(status=status, body=json.dumps(body).encode(), headers=headers)
