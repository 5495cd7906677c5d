"""What `NAME.links` holds, and the rules that choose and end links."""

from typing import Annotated, NamedTuple

from ska.device.home.contact import SYNC_SECONDS, Moment
from ska.errors import Malformed
from ska.protocol.crypto.secret import Secret
from ska.protocol.reasons import Reason
from ska.protocol.sync import Finding, Stated
from ska.protocol.tree import HEIGHT, MAX_SKEW, NODE_BYTES, Link

FOR_EVER = 2**62
GONE = (Reason.PEER_REVOKED, Reason.PEER_REPLACED)
"""The verdicts that only a new pin lifts."""
ENDING = (*GONE, Reason.DENIED)
"""The verdicts that end links. Suspension only pauses them."""

_DAY = 86_400


def check_nodes(nodes: Secret) -> Secret:
    if len(nodes) % NODE_BYTES or max(nodes.reveal()[3::NODE_BYTES], default=0) > HEIGHT:
        raise Malformed
    return nodes


def _check_id(link_id: int) -> int:
    if link_id >> 32:
        raise Malformed
    return link_id


LinkId = Annotated[int, _check_id]


class Held(NamedTuple):
    id: LinkId
    created: int
    expires: int
    nodes: Annotated[Secret, check_nodes]
    prekey: int
    fetched: bool
    """Whether the collector is known to have it."""
    ends: float
    """The running time at which it is over whatever the server says; 0 until first seen."""
    lapsed: float = 0
    """The running time since which it has been seen expired."""

    @classmethod
    def new(cls, link: Link, prekey: int, now: Moment, *, fetched: bool) -> Held:
        return cls(*link, prekey, fetched, now.running + link.expires - link.created)

    @property
    def link(self) -> Link:
        return Link(self.id, self.created, self.expires, self.nodes)

    @property
    def life(self) -> int:
        return self.expires - self.created

    def stated(self) -> Stated:
        return Stated(self.id, self.expires, self.fetched)

    def left(self, now: Moment) -> float:
        return min(self.expires - now.server, self.ends - now.running if self.ends else FOR_EVER)

    def can_issue(self, count: int, now: Moment) -> bool:
        # A link from the future was made by a wrong clock, and would outlive its bound.
        valid = self.left(now) > 0 and self.created <= now.server + MAX_SKEW
        return valid and self.link.unissued >= count

    def due_in(self, now: Moment, lifetime: int) -> float:
        """A little before a third of its life, so that two whole thirds are always left."""
        margin = min(2 * SYNC_SECONDS, self.life / 50)
        return 0 if self.life > lifetime else max(self.left(now) - self.life * 2 / 3 - margin, 0)

    def aged(self, now: Moment, certain: float) -> Held | None:
        """Return None if it must be erased by `certain`, a running time that has surely come."""
        ends = self.ends or now.running + self.life
        lapsed = (self.lapsed or now.running) if self.expires <= now.server else 0
        if ends <= certain or (lapsed and lapsed + _DAY <= certain):
            return None
        return self._replace(ends=ends, lapsed=lapsed)


class Installed(NamedTuple):
    prekey: int
    id: int


class Bar(NamedTuple):
    """Stands in where `installed` is incomplete: no offer up to both of these is installed."""

    prekey: int = 0
    expires: int = 0


class Links(NamedTuple):
    """All links with one peer."""

    outgoing: Held | None = None
    successor: Held | None = None
    """The next outgoing link, on which no key has been issued."""
    incoming: tuple[Held, ...] = ()
    installed: tuple[Installed, ...] = ()
    """Kept for as long as their prekeys are, so that no offer is installed twice."""
    bar: Bar = Bar()
    verdict: Reason | None = None
    judged_at: float = 0
    """The running time of the verdict."""
    in_use: bool = False
    """Whether this device issues to the peer, and so keeps a link ready."""
    lifetime: int = 0
    """That of a new link with this peer, as of the last sync."""

    def for_issuing(self, count: int, now: Moment, *, cut_off: bool) -> Links | None:
        """Return these links with the one to issue on as `outgoing`, or None if there is none."""
        old, new = (
            each if each and each.can_issue(count, now) else None
            for each in (self.outgoing, self.successor)
        )
        if old and new and not new.fetched:
            # Keys need time to be collected. But with no server, only the old link is of use.
            margin = max(old.life / 24, min(old.life / 6, SYNC_SECONDS))
            if old.left(now) > margin or (cut_off and old.fetched):
                return self
        if new:
            return self._replace(outgoing=new, successor=None)
        return self if old else None

    def is_due(self, now: Moment, lifetime: int) -> bool:
        return not self.due_in(now, lifetime)

    def due_in(self, now: Moment, lifetime: int) -> float:
        newest = self.successor or self.outgoing
        if not newest or not newest.can_issue(1, now):
            return 0
        return newest.due_in(now, min(lifetime, self.lifetime or lifetime))

    def issuing_on(self, new: Held) -> Links:
        links = self._replace(in_use=True, verdict=None, lifetime=new.life)
        if self.successor and self.successor.fetched:
            links = links._replace(outgoing=self.successor)
        if new.fetched or not links.outgoing:
            return links._replace(outgoing=new, successor=None)
        return links._replace(successor=new)

    def takes(self, link: Link, prekey: int) -> bool:
        known = {each.id for each in self.installed} | {each.id for each in self.incoming}
        return link.id not in known and not self.bars(link, prekey)

    def bars(self, link: Link, prekey: int) -> bool:
        return prekey <= self.bar.prekey and link.expires <= self.bar.expires

    def collecting_on(self, new: Held) -> Links:
        installed = (*self.installed, Installed(new.prekey, new.id))
        return self._replace(incoming=(*self.incoming, new), installed=installed, verdict=None)

    def without_outgoing(self) -> Links:
        return self._replace(outgoing=None, successor=None)

    def ended(self) -> Links:
        return self.without_outgoing()._replace(incoming=())

    def judged(self, verdict: Reason | None, now: Moment) -> Links:
        """Any other verdict says only that the server does not know the peer, or these links."""
        if self.verdict in GONE and verdict not in GONE:
            return self
        if verdict not in (*ENDING, Reason.PEER_SUSPENDED):
            verdict = None
        if verdict == self.verdict:
            return self
        links = self.ended() if verdict in ENDING else self
        in_use = self.in_use and verdict is not Reason.PEER_REVOKED
        return links._replace(verdict=verdict, judged_at=now.running, in_use=in_use)

    def reconciled(self, finding: Finding, now: Moment) -> Links:
        links = self.judged(finding.verdict, now)
        if finding.verdict:
            return links
        old, new = (
            each._replace(fetched=each.id in finding.fetched)
            if each
            and each.prekey >= finding.floor
            and each.id in finding.fetched + finding.unfetched
            else None
            for each in (links.outgoing, links.successor)
        )
        return links._replace(outgoing=old, successor=new, lifetime=finding.lifetime)

    def aged(self, now: Moment, certain: float, oldest_prekey: int) -> Links:
        old, new, *incoming = (
            each and each.aged(now, certain)
            for each in (self.outgoing, self.successor, *self.incoming)
        )
        return self._replace(
            outgoing=old,
            successor=new,
            incoming=tuple(filter(None, incoming)),
            installed=tuple(each for each in self.installed if each.prekey >= oldest_prekey),
        )

    def expiries(self, now: Moment) -> tuple[float | None, float | None]:
        """When keys to the peer, and from it, would run out with no server."""
        ends = [
            [now.server + each.left(now) for each in links if each and each.left(now) > 0]
            for links in ((self.outgoing, self.successor), self.incoming)
        ]
        if (new := self.successor) and not new.fetched and len(ends[0]) == 2:
            del ends[0][1]
        return max(ends[0], default=None), max(ends[1], default=None)
