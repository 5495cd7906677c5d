"""Renewing links before anyone has to wait for one, and rekeying on schedule."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable

from ska.agent.links import PEER_REFUSALS, outgoing_link
from ska.agent.metrics import Metrics
from ska.common.files import LockHeld
from ska.common.logs import log
from ska.common.threads import in_thread
from ska.device import Device
from ska.errors import Refused, SkaError, StorageError, Unavailable
from ska.protocol.names import SERVER
from ska.protocol.tree import Link

MAX_INTERVAL = 10


class Upkeep:
    def __init__(
        self,
        device: Device,
        rekey_every: float,
        tunnel_peers: Iterable[str],
        judge: Callable[[str, int | Refused], None],
        metrics: Metrics,
    ) -> None:
        """`judge` hears the id of each peer's live link, or why the key server refuses one."""
        self.problem = ""
        """Why the key server refuses this device, if it does."""
        self._device = device
        self._rekey_every = rekey_every
        self._always = {SERVER, *tunnel_peers}
        self._in_use: set[str] = set()
        self._judge = judge
        self._metrics = metrics
        self._interval: float = MAX_INTERVAL
        self._logged: dict[str, str] = {}

    async def run(self) -> None:
        while True:
            try:
                await self._round()
            except (StorageError, LockHeld) as error:
                self._failed("renew", "", error)
            await asyncio.sleep(self._interval)

    async def _round(self) -> None:
        status = await in_thread(self._device.status)
        self._metrics.keyed_at.set(status.keyed_at)
        self._interval = min(MAX_INTERVAL, status.link_lifetime / 8, self._rekey_every / 2)
        # Remembered, so that a link comes back after a rekey or an outage. This also purges.
        peers = await in_thread(self._device.peers)
        self._in_use |= {peer.name for peer in peers if peer.outgoing_expires_at}
        if time.time() >= status.keyed_at + self._rekey_every:
            try:
                await in_thread(self._device.rekey)
                log("rekeyed")
                self._logged.pop("rekey", None)
            except SkaError as error:
                self._failed("rekey", "", error)
        problem = ""
        for peer in sorted(self._always | self._in_use):
            try:
                if link := await in_thread(self._renew, peer):
                    self._logged.pop("renew" + peer, None)
                    self._judge(peer, link.id)
            except Refused as refusal:
                self._failed("renew", peer, refusal)
                self._judge(peer, refusal)
                if refusal.reason in PEER_REFUSALS:
                    self._in_use.discard(peer)
                else:
                    problem = str(refusal)
            except SkaError as error:
                self._failed("renew", peer, error)
                if isinstance(error, LockHeld) or (
                    isinstance(error, Unavailable) and await self._is_unanswered()
                ):
                    # The rest would wait just as long, for the same outcome.
                    return
        self.problem = problem

    def _renew(self, peer: str) -> Link | None:
        self._device.renew(peer)
        return outgoing_link(self._device, peer)

    async def _is_unanswered(self) -> bool:
        return (await in_thread(self._device.status)).pending_call is not None

    def _failed(self, task: str, peer: str, error: SkaError) -> None:
        self._metrics.failures.labels(task).inc()
        if self._logged.get(task + peer) != str(error):
            log(f"cannot {task}", logging.WARNING, peer=peer or None, reason=str(error))
        self._logged[task + peer] = str(error)
