"""Which device has which static key. What is learnt stays on disk, for a restart in an outage."""

import asyncio
import logging
import random
from collections.abc import Callable, Iterable

from ska.agent import folder as stored
from ska.agent.folder import CLAIMS, Folder
from ska.agent.links import Pace, Prospects, uptime
from ska.common.documents import Json
from ska.common.logs import log
from ska.common.threads import in_thread
from ska.common.waiting import is_set_within
from ska.device import Device
from ska.device.home.contact import SYNC_SECONDS
from ska.errors import SkaError, StorageError
from ska.protocol.claims import MAX_SOUGHT, Claim

_SEARCH_SECONDS = 30
_CONTESTED = (
    "another device claimed this one's WireGuard key first; see `ska audit` on the key server, "
    "and revoke that device or give one of the two a new key"
)


class Directory:
    def __init__(self, device: Device, prospects: Prospects) -> None:
        self.problem = ""
        """Why the last search failed, if it did."""
        self.alarms: dict[bytes, str] = {}
        """What to say of each public key that two devices claim."""
        self.listeners: set[Callable[[], None]] = set()
        """Called when a claim is learnt."""
        self._device, self._prospects = device, prospects
        self._folder = Folder(device.home)
        self._needs: dict[object, tuple[frozenset[Claim], frozenset[Claim]]] = {}
        self._news = asyncio.Event()
        self._known: dict[bytes, Claim] = {}
        self._unsaved = False
        prospects.on_sync = self._search_again
        try:
            self._known = self._folder.load(CLAIMS, _decode) or {}
        except StorageError:
            self._unsaved = True  # The server has them all.

    def complete(self, partial: Claim) -> Claim:
        return self._known.get(partial.subject, partial)

    def need(self, asker: object, held: Iterable[Claim], sought: Iterable[Claim]) -> None:
        """Say which keys `asker` has, and which claims it lacks or doubts."""
        old = self._needs.get(asker, (frozenset(), frozenset()))
        new = self._needs[asker] = frozenset(held), frozenset(sought)
        if not any(new):
            del self._needs[asker]
        if new[0] != old[0] or new[1] - old[1]:
            self._news.set()

    def _search_again(self) -> None:
        """An agent that starts offers this one a link, so news often means a new claim."""
        if self.problem or any(sought for _, sought in self._needs.values()):
            self._news.set()

    async def run(self) -> None:
        pace, patience = Pace(0.25), 1.0
        await self._news.wait()
        while True:
            self._news.clear()
            await asyncio.sleep(min(pace.free_at, uptime() + _SEARCH_SECONDS) - uptime())
            pace.step(2)
            held = {claim for own, _ in self._needs.values() for claim in own}
            sought = [claim for _, others in self._needs.values() for claim in others]
            learnt = not self._prospects.outage and await self._ask(held, sought)
            patience = 0.25 if learnt else min(2 * patience, _SEARCH_SECONDS)
            settled = not (sought or self.problem or self._prospects.outage)
            if await is_set_within(self._news, SYNC_SECONDS if settled else patience):
                patience = 0.5

    async def _ask(self, held: set[Claim], sought: list[Claim]) -> bool:
        some = random.sample(sought, min(len(sought), MAX_SOUGHT))
        try:
            outcome = await in_thread(
                self._device.claims, sorted(held), list(map(self.complete, some))
            )
            alarms = {claim.key: _CONTESTED for claim in outcome.contested}
            learnt = [claim for claim in outcome.verified if self._learn(claim, alarms)]
            for listener in self.listeners if learnt else ():
                listener()
            for alarm in set(alarms.values()) - set(self.alarms.values()):
                log(alarm, logging.ERROR)
            self.alarms, problem = alarms, " ".join(outcome.problems[:1])
            if self._unsaved:
                await in_thread(self._save, list(self._known.values()))
                self._unsaved = False
        except SkaError as error:
            learnt, problem = [], str(error)
        if problem not in ("", self.problem):
            log("cannot learn the peers' keys", logging.WARNING, reason=problem)
        self.problem = problem
        return bool(learnt)

    def _learn(self, claim: Claim, alarms: dict[bytes, str]) -> bool:
        old = self._known.get(claim.subject)
        if old and old.name != claim.name and old.name not in self._prospects.refusals:
            alarms[claim.key] = (
                f"{claim.name} claims the WireGuard key that {old.name} claimed first; "
                "revoke the one that has no right to it"
            )
            return False
        self._known[claim.subject] = claim
        self._unsaved |= old != claim
        return old != claim

    def _save(self, claims: list[Claim]) -> None:
        rows = [(claim.purpose, claim.name, claim.key.hex()) for claim in claims]
        with self._folder.locked() as locked:
            stored.save(locked, {CLAIMS: {"claims": rows}})


def _decode(data: Json) -> dict[bytes, Claim]:
    claims = (Claim(purpose, name, bytes.fromhex(key)) for purpose, name, key in data["claims"])
    return {claim.subject: claim for claim in claims}
