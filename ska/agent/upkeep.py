"""Syncing when there is news, and renewing links before anyone has to wait for one.

One loop makes all the agent's own calls, and a second holds the watch. Whatever another party can
cause is paced, so neither a peer nor a server can make them spin.
"""

import asyncio
import heapq
import logging
import math
import random
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress

from ska.agent.links import PEER_REFUSALS, Pace, Prospects, uptime
from ska.agent.metrics import Metrics
from ska.common.logs import log
from ska.common.threads import in_thread
from ska.device import Device
from ska.device.following import Follower, Outlook
from ska.device.home.contact import SYNC_SECONDS
from ska.device.home.folder import Home
from ska.device.refusals import OutOfTime
from ska.errors import Refused, SkaError
from ska.protocol.names import SERVER
from ska.protocol.reasons import Reason
from ska.protocol.sync import Output

_LOOK_SECONDS = 1.0
# Of the time after which a key request would sync for itself.
_SYNC_SHARE = 0.9
ROUTINE_SECONDS = _SYNC_SHARE * SYNC_SECONDS
# With the wait for an answer, less than the time for which a failed sync spares key requests.
_RETRY_SECONDS = 20
# A flood of news still lets a revocation through within five seconds.
_NEWS_SECONDS = 2
_FEW_PEERS = 4


class Upkeep:
    def __init__(
        self,
        device: Device,
        prospects: Prospects,
        metrics: Metrics,
        look_every: float = _LOOK_SECONDS,
    ) -> None:
        """`look_every` is how soon it notices what another process has done in the home."""
        self._device, self._look_every = device, look_every
        self._follower = Follower(Home(device.home, device.clock))
        self._prospects = prospects
        self._metrics = metrics
        self._period: float = SYNC_SECONDS
        self._keyed_at: float | None = None
        self._wake, self._synced = asyncio.Event(), asyncio.Event()
        self._sync_at, self._synced_at = -math.inf, uptime()
        self._phase = random.random()  # noqa: S311
        self._retries, self._news, self._chores = Pace(), Pace(0.25), Pace()
        self._wanted, self._to_look_at = {SERVER}, {SERVER}
        self._due: dict[str, float] = {}
        self._queue: list[tuple[float, str]] = []
        self._renewals: defaultdict[str, Pace] = defaultdict(Pace)
        self._outputs: Mapping[str, tuple[Output, ...]] = {}
        self._unreported: set[str] = set()
        self._logged: dict[tuple[str, str], str] = {}

    def want(self, peers: Iterable[str]) -> None:
        """Keep links to these peers, as well as to those that the device issues to."""
        wanted = {SERVER, *peers}
        if changed := wanted ^ self._wanted:
            self._to_look_at |= changed
            self._wanted = wanted
            self._wake.set()

    def report(self, outputs: Mapping[str, tuple[Output, ...]]) -> None:
        """Have the server told of the outputs that have changed, by peer."""
        old, self._outputs = self._outputs, outputs
        self._unreported |= {p for p in old.keys() | outputs.keys() if old.get(p) != outputs.get(p)}

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._watch())
            while True:
                self._wake.clear()
                await self._look()
                if self._is_sync_due():
                    await self._sync()
                elif not await self._renew_some():
                    with suppress(TimeoutError):
                        async with asyncio.timeout(self._pause()):
                            await self._wake.wait()

    def _pause(self) -> float:
        times = [self._sync_at]
        if not self._prospects.outage:
            times += [self._routine_at(), *(due for due, _ in self._queue[:1])]
        return min(self._look_every, min(times) - uptime())

    async def _watch(self) -> None:
        failures, pace = 0, Pace(0.25)
        while True:
            await self._synced.wait()
            free_at = pace.step(_NEWS_SECONDS)
            try:
                news, failures = await in_thread(self._device.watch), 0
                self._logged.pop(("watch", ""), None)
            except SkaError as error:
                # After a restart the watch alone tells whether anything was missed. If it fails
                # again, a sync tells an outage from a server that only has no room for it.
                failures += 1
                news = failures == 2
                self._failed("watch", "", error)
                longest = min(_RETRY_SECONDS, self._period / 15) / (2 if failures == 1 else 1)
                # A whole fleet loses its watches at one moment, and must not come back at one.
                free_at = uptime() + longest * random.uniform(0.2, 1)  # noqa: S311
            if news:
                self._synced.clear()
                # Stated at once, they spare the sync a call that only asks whom the news is of.
                if len(peers := self._prospects.live_until) <= _FEW_PEERS:
                    self._unreported |= peers.keys()
                self._sync_at = min(self._sync_at, self._news.free_at)
                self._news.step(_NEWS_SECONDS)
                self._wake.set()
            await asyncio.sleep(free_at - uptime())

    def _is_sync_due(self) -> bool:
        now = uptime()
        if self._prospects.outage:
            return now >= self._sync_at
        if now >= min(self._sync_at, self._routine_at()):
            return True
        if self._unreported and now >= self._chores.free_at:
            self._chores.step(_RETRY_SECONDS)
            return True
        return False

    def _routine_at(self) -> float:
        """Each agent keeps to a beat of its own, or news for all would put a fleet in step."""
        interval = min(_SYNC_SHARE * self._period, self._device.rekey_every / 4)
        return (math.floor(self._synced_at / interval - self._phase) + 1 + self._phase) * interval

    async def _sync(self) -> None:
        peers, self._unreported, self._sync_at = self._unreported, set(), math.inf
        self._synced_at = uptime()
        try:
            outputs = {peer: self._outputs.get(peer, ()) for peer in peers}
            synced = await in_thread(self._device.sync, outputs)
        except SkaError as error:
            self._unreported |= peers
            self._synced.clear()
            revoked = isinstance(error, Refused) and error.reason is Reason.REVOKED
            longest = self._period if revoked else min(_RETRY_SECONDS, self._period / 4)
            self._sync_at = self._retries.step(longest)
            if not isinstance(error, OutOfTime):
                self._prospects.outage = str(error)
                self._failed("sync", "", error)
            return
        if self._logged.pop(("sync", ""), None):
            log("synced again")
            self._retries = Pace()
        self._prospects.outage = ""
        self._prospects.on_sync()
        if problems := " ".join(synced.problems):
            self._failed("finish the sync", "", problems)
        else:
            self._logged.pop(("finish the sync", ""), None)
        self._to_look_at.update(synced.peers)
        # News that came meanwhile gets a sync of its own first.
        if self._sync_at == math.inf:
            self._synced.set()

    async def _look(self) -> None:
        also, self._to_look_at = self._to_look_at, set()
        try:
            look = await in_thread(self._follower.look, also)
        except SkaError as error:
            self._to_look_at |= also
            self._failed("read the home", "", error)
            return
        self._logged.pop(("read the home", ""), None)
        self._period = look.sync_period
        if self._keyed_at not in (None, look.keyed_at):
            log("rekeyed")
            # A server that admits a replacement, or a device that it had lost, knows no outputs.
            self._unreported |= self._outputs.keys()
        self._keyed_at = look.keyed_at
        if look.unfinished and self._sync_at == math.inf:
            self._sync_at = self._retries.step(_RETRY_SECONDS)
        for peer, outlook in look.peers.items():
            self._plan(peer, outlook)

    def _plan(self, peer: str, outlook: Outlook) -> None:
        now, prospects = uptime(), self._prospects
        prospects.judge(peer, outlook.refusal)
        prospects.live_until[peer] = now + outlook.live_for
        if outlook.due_in:
            prospects.failures.pop(peer, None)
            self._logged.pop(("renew", peer), None)
        if outlook.refusal or not (outlook.in_use or peer in self._wanted):
            self._due.pop(peer, None)
            return
        due = max(now + outlook.due_in, self._renewals[peer].free_at)
        # An entry that comes too early costs one look, so each peer needs few in the queue.
        if due < self._due.get(peer, math.inf) - _LOOK_SECONDS:
            self._due[peer] = due
            heapq.heappush(self._queue, (due, peer))

    async def _renew_some(self) -> bool:
        """Stop soon enough for a sync to get its turn. Return whether anything was due."""
        began, any_due = uptime(), False
        while self._queue and self._queue[0][0] <= began and not self._prospects.outage:
            due, peer = heapq.heappop(self._queue)
            if self._due.get(peer) == due:
                del self._due[peer]
                any_due = True
                await self._renew(peer)
            if self._wake.is_set() or uptime() > began + _LOOK_SECONDS:
                break
        return any_due

    async def _renew(self, peer: str) -> None:
        longest = self._period / 4
        try:
            await in_thread(self._device.renew, peer, insist=True)
        except SkaError as error:
            self._prospects.failures[peer] = str(error)
            self._failed("renew", peer, error)
            if isinstance(error, Refused) and error.reason in PEER_REFUSALS:
                longest = self._period
            else:
                # If the server is away, the other peers would each wait as long.
                self._sync_at = min(self._sync_at, self._retries.step(_RETRY_SECONDS))
        self._renewals[peer].step(longest)
        self._to_look_at.add(peer)

    def _failed(self, task: str, peer: str, error: SkaError | str) -> None:
        self._metrics.failures.labels(task).inc()
        if self._logged.get((task, peer)) != str(error):
            log(f"cannot {task}", logging.WARNING, peer=peer or None, reason=str(error))
        self._logged[task, peer] = str(error)
