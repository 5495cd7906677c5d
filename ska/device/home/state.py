"""What `device.json` holds."""

from typing import Annotated, NamedTuple

from ska.device.home.contact import Contact, Moment
from ska.device.home.links import LinkId
from ska.errors import Malformed
from ska.protocol.chain import Chain
from ska.protocol.crypto.secret import KEY_BYTES, Secret
from ska.protocol.route import Route
from ska.protocol.structures import Name

ENROL = "enrol"
REJOIN = "rejoin"


def _check_routes(routes: tuple[Route, ...]) -> tuple[Route, ...]:
    if not routes:
        raise Malformed
    return routes


def _check_seeds(seeds: tuple[Secret, ...]) -> tuple[Secret, ...]:
    if set(map(len, seeds)) != {KEY_BYTES}:
        raise Malformed
    return seeds


class OwnPrekey(NamedTuple):
    number: int
    keys: tuple[Secret, ...]
    replaced_at: float | None = None
    """In running time."""


class Pending(NamedTuple):
    """A request that was saved before it was sent, and what its reply will need."""

    operation: str
    request: bytes
    peer: Name = "server"
    context: bytes = b""
    secrets: tuple[Secret, ...] = ()
    prekey: OwnPrekey | None = None


class Recovery(NamedTuple):
    sealed_pass: bytes
    ticket: bytes = b""
    secret: Secret = Secret(b"")


class Waiting(NamedTuple):
    issuer: Name
    link_id: LinkId


class Agenda(NamedTuple):
    """What the next sync must do. It is saved with each reply, so a crash forgets none of it."""

    changed: tuple[Name, ...] = ()
    walk: bytes = b""
    walked_to: str = ""
    """The last name that the walk has stated."""
    offers: tuple[Waiting, ...] = ()
    rekey: bool = False
    swept: float = 0
    """The running time of the last look for links to erase."""

    def stating(self, *peers: str) -> Agenda:
        return self._replace(changed=tuple(dict.fromkeys((*self.changed, *peers))))


class Trust(NamedTuple):
    charter: bytes = b""
    """Packed. Once there is one, the server's word on who is who counts no more."""
    confirmed: bool = False
    """Whether it came in the invite or was compared by hand, and so may replace a pin."""
    signing: Secret = Secret(b"")
    """The key with which an admin or inviter signs warrants."""
    checked: int = 0
    """The number of the charter under which this home's own card was last fetched."""
    offered: int = 0
    problem: str = ""
    signing_warrant: bytes = b""
    """For a server that has lost it."""


class State(NamedTuple):
    name: Name
    terms: bytes
    routes: Annotated[tuple[Route, ...], _check_routes]
    """The latest, and until that has answered, the last that did."""
    credential_check: str
    fingerprint: bytes
    identity: bytes
    """Empty in a home from 0.1, until it has its papers."""
    signature_keys: Annotated[tuple[Secret, ...], _check_seeds]
    prekeys: tuple[OwnPrekey, ...]
    """The oldest first. A stale home has none."""
    prekey_number: int
    """The number of the latest prekey."""
    recovery: Recovery
    chain: Chain | None = None
    """None until the enrolment is settled."""
    keyed: Moment = Moment()
    link_lifetime: int = 0
    pending: Pending | None = None
    application: Pending | None = None
    """A request to rejoin, which waits for the operator while the old chain is still tried."""
    contact: Contact = Contact()
    agenda: Agenda = Agenda()
    trust: Trust = Trust()

    def __repr__(self) -> str:
        return f"<State of {self.name}>"

    @property
    def oldest_prekey(self) -> int:
        return self.prekeys[0].number if self.prekeys else self.prekey_number + 1
