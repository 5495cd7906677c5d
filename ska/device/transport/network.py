"""Carrying a request to whichever node answers. A retry resends the same bytes."""

import random
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue

from ska.device.refusals import NeverSent
from ska.device.transport import failures
from ska.device.transport.endpoint import CONNECT_SECONDS, Endpoint
from ska.device.transport.failures import Failed
from ska.device.transport.line import Line, start
from ska.errors import AuthenticationFailed
from ska.protocol.envelope import WATCH_SECONDS
from ska.protocol.route import Route

_ANSWER_SECONDS = 20
_LEAST_SECONDS = 0.5
# This part of a brief wait goes on trying, so that the true cause of a failure is known in time.
_TRYING = 0.9
# A node has this long before the others are probed, and as long again once one of them answers.
_SILENCE_SECONDS = 0.2
_ORDER_SECONDS = 300
# An agent spreads out its own tries. A fleet that hurried would swamp a server that is starting.
_WATCH_ROUNDS = 2


class _Overtaken(Exception):
    def __init__(self, by: Endpoint) -> None:
        self.by = by


class _Overseer:
    """Sends once, and cuts that short if its time is up or another node should have it."""

    def __init__(self, endpoint: Endpoint, *, connection_is_proof: bool) -> None:
        self._rival: Endpoint | None = None
        self.line = Line(lambda: self._alive.put(endpoint) if connection_is_proof else None)
        self._endpoint = endpoint
        self._connection_is_proof = connection_is_proof
        self._alive = SimpleQueue[Endpoint]()
        self._over = threading.Event()

    def post(
        self, request: bytes, others: Sequence[Endpoint], seconds: float, end: float | None
    ) -> bytes:
        start(self._run, tuple(others), seconds, end)
        try:
            return self._endpoint.post(request, seconds, self.line)
        except Failed:
            if not self.line.is_cut:
                raise
            if self._rival:
                raise _Overtaken(self._rival) from None
            raise failures.of_silence(self._endpoint.url) from None
        finally:
            self._over.set()
            self._alive.put(self._endpoint)

    def _run(self, others: Sequence[Endpoint], seconds: float, end: float | None) -> None:
        self._rival = self._find_rival(others, seconds - _SILENCE_SECONDS)
        if self._rival or (end and not self._over.wait(end - time.monotonic())):
            self.line.cut()

    def _find_rival(self, others: Sequence[Endpoint], seconds: float) -> Endpoint | None:
        """Return a node that answers a probe while this one shows no life.

        The request itself is not raced, as a copy that came late would look like a stolen home.
        """
        if self._next_alive(_SILENCE_SECONDS):
            return None
        start(self._scout_own, bool(others))
        for each in others:
            start(self._scout, each)
        first, end = self._next_alive(seconds), time.monotonic() + _SILENCE_SECONDS
        latest = first
        while latest and latest is not self._endpoint:
            latest = self._next_alive(end - time.monotonic())
        return None if latest else first

    def _next_alive(self, seconds: float) -> Endpoint | None:
        with suppress(Empty):
            return self._alive.get(timeout=max(seconds, 0))
        return None

    def _scout_own(self, has_others: bool) -> None:
        for each in (siblings := self._endpoint.by_address()):
            start(self._probe, each)
        if (siblings or has_others) and not self._connection_is_proof:
            self._probe(self._endpoint)

    def _scout(self, endpoint: Endpoint) -> None:
        for each in endpoint.by_address() or [endpoint]:
            start(self._probe, each)

    def _probe(self, endpoint: Endpoint) -> None:
        if endpoint.is_alive():
            self._alive.put(endpoint)


class Network:
    """`routes` are tried in order. `credential` is the file that came from the invite.

    A watch and the calls share it, so the sync that follows news finds a connection open.
    """

    def __init__(self, routes: Sequence[Route], credential: str) -> None:
        distinct: dict[object, Endpoint] = {}
        for route in routes:
            for url in route.urls:
                trust = (route.ca, route.proxy_ca) if url.startswith("https:") else ()
                distinct.setdefault((url, trust), Endpoint(url, route, credential))
        self._listed = list(distinct.values())
        self._order, self._ordered_at = self._listed, time.monotonic()

    def close(self) -> None:
        for each in self._listed:
            each.close()

    def deliver[T](
        self, request: bytes, patience: float, read: Callable[[bytes], T], *, watching: bool = False
    ) -> tuple[T, Route]:
        """Return the first answer that `read` finds authentic, and the route that it came by."""
        now, patience = time.monotonic(), max(patience, _LEAST_SECONDS)
        # A long wait may overrun, for a large request on a slow line.
        is_brief = patience <= CONNECT_SECONDS
        deadline, end = now + patience * (_TRYING if is_brief else 1), now + patience
        longest = WATCH_SECONDS + 10 if watching else _ANSWER_SECONDS
        if now - self._ordered_at > _ORDER_SECONDS:
            # Or a process that lives long would never find that a new URL has come up.
            self._order, self._ordered_at = self._listed, now
        sent, rounds = False, 0
        while True:
            failed: list[Failed] = []
            untried = list(self._order)
            while untried and not (failed and time.monotonic() >= deadline):
                endpoint = untried.pop(0)
                # A share of the time, or a node whose store hangs would hide the others.
                share = (deadline - time.monotonic()) / (1 if watching else 1 + len(untried))
                seconds = min(max(share, _TRYING * _LEAST_SECONDS), longest)
                # The kernel of a stopped node still connects, and so does a proxy in front of it.
                overseer = _Overseer(endpoint, connection_is_proof=endpoint.is_mutual or watching)
                try:
                    answer = read(
                        overseer.post(request, untried, seconds, end if is_brief else None)
                    )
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
                sent |= overseer.line.has_sent
                self._order = _without(endpoint, self._order) + [endpoint] * (not endpoint.address)
            rounds += 1
            best = max(failed, key=lambda failure: failure.rounds)
            pause = min(0.05 * 3 ** min(rounds - 1, 3), 1) * random.uniform(0.5, 1)  # noqa: S311
            most = min(best.rounds, _WATCH_ROUNDS) if watching else best.rounds
            if rounds >= most or time.monotonic() + pause >= deadline:
                raise best.error if sent else NeverSent(str(best.error))
            time.sleep(pause)


def _without(endpoint: Endpoint, endpoints: list[Endpoint]) -> list[Endpoint]:
    return [each for each in endpoints if each is not endpoint]
