"""Session keys for consumers, without blocking the event loop.

Requests wait in lanes. Those that gather while a lane writes share its next durable write.
A lane is for one peer and one set of links, so a call to the key server holds up no other.
"""

import asyncio
import itertools
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import NamedTuple, ParamSpec, TypeVar

from ska.agent.metrics import Metrics
from ska.agent.outputs.wireguard.rotation import SESSION_KEY_BYTES
from ska.device import Device
from ska.device.home.folder import Home
from ska.errors import InputError, KeyUnavailable, Unavailable
from ska.protocol import keyid, names
from ska.protocol.tree import MAX_BATCH, Link, SessionKey

DEFAULT_BITS = 256
# A client that counts in bytes asks for 32, and must not get a 32-bit key.
MIN_BITS = 64
MAX_BITS = 8 * keyid.MAX_KEY_BYTES
MAX_PER_REQUEST = 1024
MAX_NEW_LANES = 128
_MAX_KNOWN_LANES = 100_000

P = ParamSpec("P")
T = TypeVar("T")
Outcome = list[SessionKey] | Exception


async def in_thread(work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Unlike a pool's, the thread waits for no other, and does not hold up the agent's exit."""
    loop = asyncio.get_running_loop()
    future: asyncio.Future[T] = loop.create_future()

    def run() -> None:
        outcome: T | Exception
        try:
            outcome = work(*args, **kwargs)
        except Exception as error:
            outcome = error
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(_settle, future, outcome)

    threading.Thread(target=run, daemon=True).start()
    return await future


def _settle(future: "asyncio.Future[T]", outcome: T | Exception) -> None:
    if future.cancelled():
        return
    if isinstance(outcome, Exception):
        future.set_exception(outcome)
    else:
        future.set_result(outcome)


class _Request(NamedTuple):
    items: Sequence[str]
    """One for each key: its id, or nothing if it is yet to be issued."""
    future: "asyncio.Future[list[SessionKey]]"


Take = Callable[[list[str]], list[SessionKey]]


class Keys:
    def __init__(self, device: Device, metrics: Metrics) -> None:
        self.name = device.name
        self._device = device
        self._issued, self._collected = map(metrics.keys.labels, ("issued", "collected"))
        self._lanes: dict[Hashable, list[_Request]] = {}
        self._known: set[Hashable] = set()
        self._new: set[Hashable] = set()
        self._tasks: set[asyncio.Task[None]] = set()

    async def issue(self, peer: str, count: int, bits: int) -> list[SessionKey]:
        peer = read_peer(peer)
        if not 1 <= count <= MAX_PER_REQUEST:
            raise InputError(f"number shall be from 1 to {MAX_PER_REQUEST}")
        _check_size(bits)

        def take(items: list[str]) -> list[SessionKey]:
            return self._device.sessions(peer, len(items), bits=bits, renew=False)

        keys = await self._queue((peer, bits), take, [""] * count)
        self._issued.inc(count)
        return keys

    async def collect(self, peer: str, key_ids: Sequence[str]) -> list[SessionKey]:
        peer = read_peer(peer)
        if not 1 <= len(key_ids) <= MAX_PER_REQUEST:
            raise InputError(f"name from 1 to {MAX_PER_REQUEST} keys in one request")
        try:
            parsed = [keyid.parse(key_id) for key_id in key_ids]
        except InputError as error:
            raise KeyUnavailable(str(error)) from None
        if any(key_id.length == SESSION_KEY_BYTES for key_id in parsed):
            raise KeyUnavailable("keys of that size are reserved for WireGuard")
        lane = peer, frozenset(key_id.link for key_id in parsed)
        keys = await self._queue(lane, lambda ids: self._device.collect_many(peer, ids), key_ids)
        self._collected.inc(len(keys))
        return keys

    async def available(self, peer: str) -> int:
        """Count the keys left on the link to `peer`, opening one if need be."""
        peer = read_peer(peer)

        def renew(_: list[str]) -> list[SessionKey]:
            self._device.renew(peer)
            return []

        link = await in_thread(outgoing_link, self._device, peer)
        if not (link and link.unissued):
            await self._queue(peer, renew, [])
            link = await in_thread(outgoing_link, self._device, peer)
        return link.unissued if link else 0

    async def peers(self) -> list[str]:
        return [peer.name for peer in await in_thread(self._device.peers)]

    async def _queue(self, lane: Hashable, take: Take, items: Sequence[str]) -> list[SessionKey]:
        if lane not in self._lanes:
            if lane not in self._known:
                # Each may hold a thread for as long as the key server is slow.
                if len(self._new) >= MAX_NEW_LANES:
                    raise Unavailable("too many requests wait for the key server; try again later")
                self._new.add(lane)
            self._lanes[lane] = []
            task = asyncio.create_task(self._drain(lane, take))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        request = _Request(items, asyncio.get_running_loop().create_future())
        self._lanes[lane].append(request)
        return await request.future

    async def _drain(self, lane: Hashable, take: Take) -> None:
        waiting = self._lanes[lane]
        while waiting:
            most = MAX_BATCH // MAX_PER_REQUEST
            # A client that has hung up costs no key.
            batch = [request for request in waiting[:most] if not request.future.cancelled()]
            del waiting[:most]
            if not batch:
                continue
            try:
                outcomes = await in_thread(_serve, take, [request.items for request in batch])
            except Exception as error:
                outcomes = [error] * len(batch)
            for request, outcome in zip(batch, outcomes, strict=True):
                _settle(request.future, outcome)
            if lane in self._new and any(isinstance(each, list) for each in outcomes):
                if len(self._known) >= _MAX_KNOWN_LANES:
                    self._known.clear()
                self._known.add(lane)
                self._new.discard(lane)
        del self._lanes[lane]
        self._new.discard(lane)


def _serve(take: Take, requests: list[Sequence[str]]) -> list[Outcome]:
    try:
        keys = iter(take([item for items in requests for item in items]))
        return [list(itertools.islice(keys, len(items))) for items in requests]
    except KeyUnavailable as error:
        if len(requests) == 1:
            return [error]
    except Exception as error:
        return [error] * len(requests)
    # Nothing was consumed. Halving finds the bad request in few writes, and it fails alone.
    half = len(requests) // 2
    return _serve(take, requests[:half]) + _serve(take, requests[half:])


def outgoing_link(device: Device, peer: str) -> Link | None:
    with Home(device.home).files() as files:
        return files.live_links(peer, time.time()).outgoing


def read_peer(text: str) -> str:
    try:
        return names.normalise(text)
    except InputError:
        # Errors are logged, so the text is not quoted: it may be a key, sent by mistake.
        raise InputError("the peer is not a device name; use one from `ska devices`") from None


def _check_size(bits: int) -> None:
    if bits % 8:
        raise InputError("size shall be a multiple of 8")
    if not MIN_BITS <= bits <= MAX_BITS:
        raise InputError(f"size shall be from {MIN_BITS} to {MAX_BITS}, in bits")
    if bits == 8 * SESSION_KEY_BYTES:
        raise InputError(f"size {bits} is reserved for WireGuard; ask for another")
