"""The operation `sync`, by which device and server reconcile what they hold."""

from typing import NamedTuple

from ska.protocol.reasons import Reason
from ska.protocol.route import Route
from ska.protocol.structures import Name


class Stated(NamedTuple):
    id: int
    expires: int
    fetched: bool


class Output(NamedTuple):
    """The health of something that an agent keeps keyed."""

    kind: str
    name: str
    state: str
    problem: str


class Statement(NamedTuple):
    """All the links that a device holds with one peer."""

    peer: Name
    pinned: bytes
    outgoing: tuple[Stated, ...]
    incoming: tuple[Stated, ...]
    outputs: tuple[Output, ...] | None
    """None if they have not changed."""


class Sync(NamedTuple):
    version: str
    wall_clock: int
    statements: tuple[Statement, ...]
    walked: bytes
    """The `walk` of an earlier result, once every peer has been stated since."""
    route: bytes
    """The digest of the latest that the device has."""


class Finding(NamedTuple):
    """The answer to a statement. Without a verdict, an outgoing link in neither list is lost."""

    peer: Name
    verdict: Reason | None
    floor: int = 0
    """No key may be issued on a link to a prekey below this."""
    fetched: tuple[int, ...] = ()
    unfetched: tuple[int, ...] = ()
    to_fetch: tuple[int, ...] = ()
    lifetime: int = 0
    """Of a link with this peer."""


class Synced(NamedTuple):
    findings: tuple[Finding, ...]
    changed: tuple[Name, ...]
    """The peers to state next."""
    walk: bytes
    """Unless this is empty, the server needs a statement about every peer."""
    oldest_prekey: int
    """No offer to an earlier prekey is waiting."""
    route: Route | None
    """None if the device has it."""
    charter: int
    """The number of the authority's latest, or 0."""
