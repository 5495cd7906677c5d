"""Carrying a request to whichever node answers. A retry resends the same bytes."""

import random
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TypeVar

from ska.device.refusals import NeverSent
from ska.device.transport import failures
from ska.device.transport.endpoint import CONNECT_SECONDS, Endpoint
from ska.device.transport.failures import Failed
from ska.errors import AuthenticationFailed
from ska.protocol.envelope import WATCH_SECONDS
from ska.protocol.route import Route

T = TypeVar("T")

_ANSWER_SECONDS = 20
_LEAST_SECONDS = 0.5
# This part of a brief wait goes on trying, so that the true cause of a failure is known in time.
_TRYING = 0.9
# A node has this long before the others are probed, and as long again once one of them answers.
_SILENCE_SECONDS = 0.2
_ORDER_SECONDS = 300


class _Overtaken(Exception):
    def __init__(self, by: Endpoint) -> None:
        self.by = by


class _Attempt:
    """One sending, in a thread: a timeout covers one step, and none covers looking up a name."""

    def __init__(self, endpoint: Endpoint, *, connection_is_proof: bool) -> None:
        self.endpoint = endpoint
        self.answer = Future[bytes]()
        self.alive = SimpleQueue[Endpoint]()
        """Gains each endpoint that shows life, and this one also when it fails."""
        self.connection_is_proof = connection_is_proof
        self._lock = threading.Lock()
        self._sent = self._over = False

    def run(self, request: bytes, seconds: float) -> None:
        try:
            self.answer.set_result(self.endpoint.post(request, seconds, self._sending))
        except Exception as error:
            self.answer.set_exception(error)
        self.alive.put(self.endpoint)

    def end(self) -> bool:
        """Return whether the request has left. If not, it never will."""
        with self._lock:
            self._over = True
            return self._sent

    def _sending(self) -> None:
        with self._lock:
            if self._over:
                raise failures.of_silence(self.endpoint.url)
            self._sent = True
        if self.connection_is_proof:
            self.alive.put(self.endpoint)

    def rival(self, others: Sequence[Endpoint], seconds: float) -> Endpoint | None:
        """Return a node that answers a probe while this one shows no life.

        The request itself is not raced, as a copy that came late would look like a stolen home.
        """
        if self._next_alive(_SILENCE_SECONDS):
            return None
        _start(self._scout_own, bool(others))
        for each in others:
            _start(self._scout, each)
        first, end = self._next_alive(seconds), time.monotonic() + _SILENCE_SECONDS
        latest = first
        while latest and latest is not self.endpoint:
            latest = self._next_alive(end - time.monotonic())
        return None if latest else first

    def _next_alive(self, seconds: float) -> Endpoint | None:
        with suppress(Empty):
            return self.alive.get(timeout=max(seconds, 0))
        return None

    def _scout_own(self, has_others: bool) -> None:
        for each in (siblings := self.endpoint.by_address()):
            _start(self._probe, each)
        if (siblings or has_others) and not self.connection_is_proof:
            self._probe(self.endpoint)

    def _scout(self, endpoint: Endpoint) -> None:
        for each in endpoint.by_address() or [endpoint]:
            _start(self._probe, each)

    def _probe(self, endpoint: Endpoint) -> None:
        if endpoint.is_alive():
            self.alive.put(endpoint)


class Network:
    """`routes` are tried in order. `credential` is the file that came from the invite."""

    def __init__(self, routes: Sequence[Route], credential: str, *, watching: bool = False) -> None:
        self._watching = watching
        distinct: dict[object, Endpoint] = {}
        for route in routes:
            for url in route.urls:
                trust = (route.ca, route.proxy_ca) if url.startswith("https:") else ()
                distinct.setdefault((url, trust), Endpoint(url, route, credential))
        self._listed = list(distinct.values())
        self._order, self._ordered_at = self._listed, time.monotonic()
        self._sent = False

    def close(self) -> None:
        for each in self._listed:
            each.close()

    def deliver(
        self, request: bytes, patience: float, read: Callable[[bytes], T]
    ) -> tuple[T, Route]:
        """Return the first answer that `read` finds authentic, and the route that it came by."""
        now, patience = time.monotonic(), max(patience, _LEAST_SECONDS)
        # A long wait may overrun, for a large request on a slow line.
        is_brief = patience <= CONNECT_SECONDS
        deadline, end = now + patience * (_TRYING if is_brief else 1), now + patience
        if now - self._ordered_at > _ORDER_SECONDS:
            # Or a process that lives long would never find that a new URL has come up.
            self._order, self._ordered_at = self._listed, now
        self._sent, rounds = False, 0
        while True:
            failed: list[Failed] = []
            untried = list(self._order)
            while untried and not (failed and time.monotonic() >= deadline):
                endpoint = untried.pop(0)
                try:
                    body = self._post(
                        endpoint, untried, request, deadline, end if is_brief else None
                    )
                    answer = read(body)
                except Failed as failure:
                    failed.append(failure)
                except AuthenticationFailed:
                    failed.append(failures.of_forgery(endpoint.url))
                except _Overtaken as race:
                    failed.append(failures.of_silence(endpoint.url))
                    untried = [race.by, *_without(race.by, untried)]
                else:
                    self._order = [endpoint, *_without(endpoint, self._order)]
                    return answer, endpoint.route
                self._order = _without(endpoint, self._order) + [endpoint] * (not endpoint.address)
            rounds += 1
            best = max(failed, key=lambda failure: failure.rounds)
            pause = min(0.05 * 3 ** min(rounds - 1, 3), 1) * random.uniform(0.5, 1)  # noqa: S311
            if rounds >= best.rounds or time.monotonic() + pause >= deadline:
                raise best.error if self._sent else NeverSent(str(best.error))
            time.sleep(pause)

    def _post(
        self,
        endpoint: Endpoint,
        others: list[Endpoint],
        request: bytes,
        deadline: float,
        end: float | None,
    ) -> bytes:
        # A share of the time, or a node whose store hangs would hide the others.
        share = (deadline - time.monotonic()) / (1 if self._watching else 1 + len(others))
        longest = WATCH_SECONDS + 10 if self._watching else _ANSWER_SECONDS
        seconds = min(max(share, _TRYING * _LEAST_SECONDS), longest)
        # The kernel of a stopped node still connects, and so does a proxy in front of it.
        attempt = _Attempt(endpoint, connection_is_proof=endpoint.is_mutual or self._watching)
        _start(attempt.run, request, seconds)
        try:
            if rival := attempt.rival(others, seconds - _SILENCE_SECONDS):
                raise _Overtaken(rival)
            return attempt.answer.result(end and end - time.monotonic())
        except TimeoutError:
            raise failures.of_silence(endpoint.url) from None
        finally:
            self._sent |= attempt.end()


def _start(work: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, daemon=True).start()


def _without(endpoint: Endpoint, endpoints: list[Endpoint]) -> list[Endpoint]:
    return [each for each in endpoints if each is not endpoint]
