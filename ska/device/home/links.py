"""What a `NAME.links` file holds."""

from typing import NamedTuple

from ska.common.documents import Json
from ska.device.home.values import to_number, to_secret, to_text
from ska.errors import Malformed
from ska.protocol.tree import HEIGHT, MAX_SKEW, NODE_BYTES, Link


class Links(NamedTuple):
    """All links with one peer."""

    outgoing: Link | None
    renew_at: float
    incoming: dict[int, Link]
    horizon: int
    """The latest expiry among dropped incoming links. None that ends by then is installed."""

    def without_expired(self, now: float) -> "Links":
        """Return `self` itself if nothing has expired."""
        links = self
        if self.outgoing and self.outgoing.expires <= now:
            links = links._replace(outgoing=None)
        if ended := [link.expires for link in self.incoming.values() if link.expires <= now]:
            live = {link.id: link for link in self.incoming.values() if link.expires > now}
            links = links._replace(incoming=live, horizon=max(self.horizon, *ended))
        return links

    def issuing_on(self, link: Link, start: float) -> "Links":
        """`start` is the link's beginning by this device's clock, which may not be the server's."""
        life = link.expires - max(start, link.created)
        return self._replace(outgoing=link, renew_at=start + life / 2)

    def is_due(self, now: float) -> bool:
        """Whether the outgoing link is past half-life, or the clock has gone far back."""
        link = self.outgoing
        return (
            not link or not 0 < self.renew_at - now < (link.expires - link.created) / 2 + MAX_SKEW
        )

    def to_json(self) -> Json:
        return {
            "outgoing": self.outgoing and _link_to_json(self.outgoing),
            "renew_at": self.renew_at,
            "incoming": [_link_to_json(link) for link in self.incoming.values()],
            "horizon": self.horizon,
        }

    @classmethod
    def from_json(cls, data: Json) -> "Links":
        outgoing = None if data["outgoing"] is None else _link_from_json(*data["outgoing"])
        incoming = {fields[0]: _link_from_json(*fields) for fields in data["incoming"]}
        return cls(outgoing, float(data["renew_at"]), incoming, int(data["horizon"]))


NO_LINKS = Links(None, 0, {}, 0)


def _link_to_json(link: Link) -> list[object]:
    return [link.id, link.created, link.expires, to_text(link.nodes)]


def _link_from_json(link_id: int, created: int, expires: int, text: str) -> Link:
    nodes = to_secret(text)
    if len(nodes) % NODE_BYTES or max(nodes.reveal()[3::NODE_BYTES], default=0) > HEIGHT:
        raise Malformed
    return Link(to_number(link_id, 1 << 32), to_number(created), to_number(expires), nodes)
