"""Following a home's links as they change, for a program that keeps them ready.

Links and verdicts change only by a call to the server, which any process may make. So a look reads
one file, and after a call also those of the peers that have changed.
"""

from collections.abc import Iterable
from typing import NamedTuple

from ska.common.documents import Damaged
from ska.device import refusals
from ska.device.home.contact import Moment, sync_period
from ska.device.home.folder import Home
from ska.device.home.state import State

# A smaller step of the server's clock is within the margin of a renewal.
_STEP_SECONDS = 30


class Outlook(NamedTuple):
    """For one peer. Spans are in seconds from now."""

    refusal: str = ""
    """Why the server has ended or paused the links, if it has."""
    in_use: bool = False
    live_for: float = 0
    due_in: float = 0


class Look(NamedTuple):
    sync_period: float
    unfinished: bool
    """Whether the last sync left work for the next."""
    keyed_at: float
    peers: dict[str, Outlook]


class Follower:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._state: State | None = None
        self._versions: dict[str, object] = {}

    def look(self, also: Iterable[str] = ()) -> Look:
        """Tell of the peers that may have changed since the last look, and of those in `also`."""
        before, versions, changed = self._state, self._versions, set(also)
        with self._home.files() as files:
            state = files.state()
            affects_all = not before or _affects_all(before, state)
            if affects_all or (before and before.chain != state.chain):
                versions = files.link_versions()
                versions |= dict.fromkeys((changed | self._versions.keys()) - versions.keys())
                changed |= {
                    peer
                    for peer, version in versions.items()
                    if affects_all or version != self._versions.get(peer)
                }
        now = state.contact.now(self._home.clock)
        peers = {peer: self._outlook(state, peer, now) for peer in changed}
        self._state, self._versions = state, dict.fromkeys(changed) | versions
        unfinished = bool(state.agenda.offers or state.agenda.changed or state.agenda.walk)
        return Look(sync_period(state.link_lifetime), unfinished, state.keyed.server, peers)

    def _outlook(self, state: State, peer: str, now: Moment) -> Outlook:
        if state.contact.standing in refusals.PAUSING:
            return Outlook(str(refusals.of_device(state)))
        try:
            # One peer at a time, so that a long list holds up no key.
            with self._home.files() as files:
                held = files.links(peer)
        except Damaged:
            return Outlook()  # A renewal meets the damage, and names it.
        if held.verdict:
            return Outlook(str(refusals.explain(held.verdict, peer)))
        live_for = (held.expiries(now)[0] or now.server) - now.server
        return Outlook("", held.in_use, live_for, held.due_in(now, state.link_lifetime))


def _affects_all(old: State, new: State) -> bool:
    was, now = (each.contact.heard.server - each.contact.heard.running for each in (old, new))
    return (
        abs(now - was) > _STEP_SECONDS
        or old.link_lifetime != new.link_lifetime
        or old.contact.standing != new.contact.standing
        or old.application != new.application
    )
