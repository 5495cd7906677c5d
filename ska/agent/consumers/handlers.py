"""What the agent does with an HTTP request, from a consumer or from monitoring."""

import json
import logging
from typing import Protocol

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from ska.agent.consumers import etsi, skip
from ska.agent.consumers.certificates import Consumers
from ska.agent.consumers.keys import Keys
from ska.agent.consumers.requests import Rejected
from ska.agent.folder import Json
from ska.agent.metrics import Metrics
from ska.agent.outputs.wireguard.report import Row
from ska.common.logs import log, logger
from ska.errors import SkaError

_MONITORING = ("/health", "/metrics")


class Watched(Protocol):
    def problems(self) -> list[str]: ...

    def tunnels(self) -> list[Row]: ...


class Handlers:
    def __init__(self, keys: Keys, consumers: Consumers, metrics: Metrics, agent: Watched) -> None:
        self._keys = keys
        self._consumers = consumers
        self._metrics = metrics
        self._agent = agent

    async def consumer(self, request: web.BaseRequest) -> web.Response:
        api, name = (etsi, "etsi") if request.path.startswith(etsi.PREFIX) else (skip, "skip")
        try:
            self._admit(request)
            if request.path in _MONITORING:
                return await self.monitor(request)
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

    async def monitor(self, request: web.BaseRequest) -> web.Response:
        if request.path == "/metrics":
            text = self._metrics.render(self._agent.tunnels())
            return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})
        if request.path != "/health":
            return _json(404, {"message": "no such path; use /health or /metrics"})
        if problems := self._agent.problems():
            return _json(503, {"status": "failing", "problems": problems})
        return _json(200, {"status": "ok"})

    def _admit(self, request: web.BaseRequest) -> None:
        tls = request.get_extra_info("ssl_object")
        certificate = tls and tls.getpeercert(binary_form=True)
        if not (certificate and self._consumers.allows(certificate)):
            raise Rejected(401, "this consumer was revoked; make another with `ska consumer`")


def _facts(request: web.BaseRequest, error: SkaError) -> dict[str, str]:
    subject = request.get_extra_info("peercert", {}).get("subject", ())
    return {"consumer": subject[0][0][1] if subject else "", "reason": str(error)}


def _json(status: int, body: Json) -> web.Response:
    # A GET takes a key, so nothing may keep or repeat its answer.
    headers = {"Content-Type": "application/json", "Cache-Control": "no-store"}
    if status == 405:
        headers["Allow"] = "GET"
    return web.Response(status=status, body=json.dumps(body).encode(), headers=headers)
