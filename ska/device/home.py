"""A device's private directory.

    state/tls.pem       the client certificate and its key
    state/device.json   format, identity, chain, and the call or enrolment under way
    state/NAME.links    the links with one peer, or with the server
    state/NAME.pin      one peer's identity keys
    state/journal       a change to several files, until all of them are replaced

There are two locks, taken in this order. `calling` covers a whole exchange with the server.
`files` is brief, so keys on live links never wait for the network.
"""

import json
import os
from binascii import a2b_base64, b2a_base64
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from ska.errors import Malformed, StorageError
from ska.files import Locked, StrPath, failure
from ska.protocol.names import read_name
from ska.protocol.secret import Secret
from ska.protocol.tree import HEIGHT, MAX_SKEW, NODE_BYTES, Link

FORMAT = 1
DEVICE = "device.json"
CREDENTIAL = "tls.pem"
_JOURNAL = "journal"
_LINKS = ".links"
_PIN = ".pin"

T = TypeVar("T")
Json = dict[str, Any]


def to_text(data: bytes | Secret) -> str:
    return b2a_base64(data.reveal() if isinstance(data, Secret) else data, newline=False).decode()


def to_bytes(text: str) -> bytes:
    return a2b_base64(text, strict_mode=True)


def to_secret(text: str) -> Secret:
    return Secret(to_bytes(text))


def to_number(value: int, end: int = 1 << 63) -> int:
    if not 0 <= value < end:
        raise Malformed
    return int(value)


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


def _journal_from_json(data: Json) -> Json:
    # A name with a path in it would have a command run as root write outside the home.
    changes = dict(data)
    for name in changes:
        read_name(os.path.splitext(name)[0].encode())
        if name != DEVICE and not name.endswith((_LINKS, _PIN)):
            raise Malformed
    return changes


def links_change(peer: str, links: Links) -> dict[str, Json]:
    return {peer + _LINKS: links.to_json()}


def pin_change(peer: str, identity: bytes) -> dict[str, Json]:
    return {peer + _PIN: {"identity": to_text(identity)}}


def encoded(changes: Mapping[str, Json]) -> dict[str, bytes]:
    return {name: json.dumps(data).encode() for name, data in changes.items()}


class Files(Locked):
    """The state of a home, under its lock. A change that a crash cut short is finished first."""

    def __enter__(self) -> "Files":
        try:
            if self.has(_JOURNAL):
                self._finish(self.load(_JOURNAL, _journal_from_json) or {})
        except BaseException:
            self.__exit__()
            raise
        return self

    def load(self, name: str, decode: Callable[[Json], T]) -> T | None:
        raw = self.read(name)
        try:
            return None if raw is None else decode(json.loads(raw))
        except (ValueError, LookupError, TypeError, OverflowError, RecursionError, Malformed):
            raise StorageError(
                f"{os.path.join(self.path, name)} is damaged; "
                "have this device revoked, and enrol it again in a new home"
            ) from None

    def save(self, changes: Mapping[str, Json]) -> None:
        """Replace the files, all or none."""
        if len(changes) > 1:
            self.write({_JOURNAL: dict(changes)})
            self._finish(changes)
        else:
            self.write(changes)

    def write(self, changes: Mapping[str, Json]) -> None:
        """Replace the files. A crash may leave any of them as they were."""
        self.replace(encoded(changes))

    def _finish(self, changes: Mapping[str, Json]) -> None:
        self.write(changes)
        self.remove(_JOURNAL)

    def links(self, peer: str) -> Links:
        return self.load(peer + _LINKS, Links.from_json) or NO_LINKS

    def live_links(self, peer: str, now: float) -> Links:
        """Purge what has expired, durably, so that no clock can bring it back."""
        links = self.links(peer)
        live = links.without_expired(now)
        if live is not links:
            self.save(links_change(peer, live))
        return live

    def pin(self, peer: str) -> bytes | None:
        return self.load(peer + _PIN, lambda data: to_bytes(data["identity"]))

    def linked(self) -> list[str]:
        return self._named(_LINKS)

    def pinned(self) -> list[str]:
        return self._named(_PIN)

    def _named(self, suffix: str) -> list[str]:
        return sorted(name.removesuffix(suffix) for name in self.names() if name.endswith(suffix))


class Home:
    def __init__(self, path: StrPath) -> None:
        self.path = os.path.abspath(path)
        self.state = os.path.join(self.path, "state")
        self.credential = os.path.join(self.state, CREDENTIAL)

    def files(self) -> Files:
        return Files(self.state)

    def calling(self, *, wait: bool = True) -> Locked:
        return Locked(self.path, wait=wait)

    def name(self) -> str:
        """Return the name of the enrolled device, having checked the home's format."""
        try:
            os.stat(self.state)
        except (FileNotFoundError, NotADirectoryError):
            found = None
        except OSError as error:
            raise failure("open", self.path, error) from None
        else:
            with self.files() as files:
                found = files.load(DEVICE, self._heading)
        if found is None:
            raise StorageError(
                f"no device is enrolled in {self.path}; run `ska enroll INVITE`, or check --home"
            )
        name, enrolling = found
        if enrolling:
            raise StorageError(
                f"the enrolment in {self.path} is unfinished; "
                "run `ska enroll` again with the same invite"
            )
        return name

    def check_format(self, data: Json) -> Json:
        if data["format"] != FORMAT:
            raise StorageError(
                f"the home {self.path} has format {data['format']!r} and this SKA reads {FORMAT}; "
                "update SKA"
            )
        return data

    def _heading(self, data: Json) -> tuple[str, bool]:
        return str(self.check_format(data)["name"]), data["chain"] is None
