"""What an operator can ask of the server, whether at its directory or by a call from afar."""

from enum import StrEnum
from typing import Any, NamedTuple

from ska.errors import Malformed
from ska.protocol.crypto.secret import Secret
from ska.protocol.route import Route
from ska.protocol.structures import Digest, Name
from ska.protocol.sync import Output


class Role(StrEnum):
    DEVICE = "device"
    VIEWER = "viewer"
    INVITER = "inviter"
    ADMIN = "admin"

    @classmethod
    def _missing_(cls, value: object) -> Role:
        raise Malformed

    @property
    def invites(self) -> bool:
        return self in (Role.INVITER, Role.ADMIN)


class Order(NamedTuple):
    """What an invite or a token will give. An empty field has its default, or is inherited."""

    scheme: str = ""
    groups: tuple[Name, ...] = ()
    role: Role | None = None
    prefix: str | None = None
    """The names that an admin or inviter may act on."""
    replace: bool = False
    uses: int = 0
    """Unless 0, this is for a token."""
    lifetime: int = 0
    silence: int = 0


class Wanted(NamedTuple):
    name: str
    """A token's prefix."""
    left_over: bytes
    """The id in an invite that is already in the file, if there is one."""


class Prepare(NamedTuple):
    """Changes nothing: the caller first saves each invite, and then has it recorded."""

    order: Order
    wanted: tuple[Wanted, ...]
    charter: int


class Draft(NamedTuple):
    terms: bytes
    credential: Secret
    secret: Secret
    sealed_pass: bytes
    expires: int
    role: Role
    prefix: str
    replaces: tuple[Digest, ...]
    sealed: bytes
    """All that the server will record. Empty if the file already holds this very invite."""
    file_is_useless: bool


class Prepared(NamedTuple):
    wrap_keys: bytes
    route: Route
    charters: tuple[bytes, ...]
    has_authority: bool
    own_warrant: bytes
    drafts: tuple[Draft, ...]


class Entry(NamedTuple):
    sealed: bytes
    warrants: tuple[bytes, ...]
    """The one for the voucher, and for an admin or inviter its own."""


class Record(NamedTuple):
    entries: tuple[Entry, ...]


class Revoke(NamedTuple):
    name: Name
    force: bool


class RevokeToken(NamedTuple):
    token: str
    """Its id, or its prefix."""


CONFIRMED_AT_ONCE = 400
"""With no names, this many at most, as calls wait meanwhile. The operator then asks again."""


class Confirm(NamedTuple):
    names: tuple[str, ...] | None


class SetMembers(NamedTuple):
    group: Name
    names: tuple[Name, ...]
    present: bool


class SetRule(NamedTuple):
    one: Name
    other: Name
    allowed: bool


class SetLifetime(NamedTuple):
    group: Name
    seconds: int
    """0 for the server's own."""


class Changed(NamedTuple):
    names: tuple[str, ...]
    """Empty if all was so already."""


class ListDevices(NamedTuple):
    after: str
    limit: int
    prefix: str
    status: str
    group: str


class DeviceInfo(NamedTuple):
    name: str
    status: str
    """invited, expired, active, suspended, revoked, damaged, or waiting to rejoin."""
    scheme: str = ""
    groups: list[str] = []  # noqa: RUF012
    fingerprint: str | None = None
    invited_at: int | None = None
    keyed_at: int | None = None
    seen_at: int | None = None
    role: str = Role.DEVICE
    version: str | None = None
    clock_offset: float | None = None
    """How many seconds its clock was ahead of the server's at its last sync."""
    note: str | None = None


class DevicePage(NamedTuple):
    devices: tuple[DeviceInfo, ...]
    last: str
    """Where the next page starts; empty at the end."""


class ListTokens(NamedTuple):
    after: str


class TokenInfo(NamedTuple):
    id: str
    prefix: str
    status: str
    """open, used up, expired or revoked."""
    uses_left: int
    groups: tuple[str, ...]
    expires_at: int
    silence: int | None


class TokenPage(NamedTuple):
    tokens: tuple[TokenInfo, ...]
    last: str


class ListGroups(NamedTuple):
    pass


class GroupInfo(NamedTuple):
    name: str
    members: int
    links_with: tuple[str, ...]
    link_lifetime: int


class Groups(NamedTuple):
    groups: tuple[GroupInfo, ...]


class ListReports(NamedTuple):
    after_device: bytes
    after_peer: str


class Report(NamedTuple):
    device_id: bytes
    device: str
    peer: str
    silent_for: int
    outputs: tuple[Output, ...]


class Reports(NamedTuple):
    reports: tuple[Report, ...]


class ListEvents(NamedTuple):
    after: int
    last: int | None
    device: str


class Event(NamedTuple):
    at: int
    event: str
    device: str
    detail: str
    times: int
    by: str
    origin: str


class EventPage(NamedTuple):
    ids: tuple[int, ...]
    events: tuple[Event, ...]


class Survey(NamedTuple):
    pass


class Standing(NamedTuple):
    now: int
    halted: bool
    charters: tuple[bytes, ...]


class PutCharter(NamedTuple):
    signed: bytes


class ListUnsigned(NamedTuple):
    """Lists enrolled devices with no card."""

    after: bytes


class Unsigned(NamedTuple):
    device_id: bytes
    name: Name
    fingerprint: Digest


class UnsignedPage(NamedTuple):
    devices: tuple[Unsigned, ...]
    last: bytes


class ListWarrants(NamedTuple):
    """Lists the authority's warrants that none of these keys has signed."""

    after: bytes
    key_ids: tuple[Digest, ...]


class Warrants(NamedTuple):
    signed: tuple[bytes, ...]
    last: bytes


class PutWarrants(NamedTuple):
    signed: tuple[bytes, ...]


class Failure(NamedTuple):
    kind: str
    message: str


class Outcome(NamedTuple):
    """The result of the operation `admin`."""

    failure: Failure | None
    result: bytes


REQUESTS: dict[str, tuple[type[Any], type[Any]]] = {
    "prepare": (Prepare, Prepared),
    "record": (Record, Changed),
    "revoke": (Revoke, Changed),
    "revoke token": (RevokeToken, Changed),
    "confirm": (Confirm, Changed),
    "set members": (SetMembers, Changed),
    "set rule": (SetRule, Changed),
    "set lifetime": (SetLifetime, Changed),
    "put charter": (PutCharter, Changed),
    "put warrants": (PutWarrants, Changed),
    "list devices": (ListDevices, DevicePage),
    "list tokens": (ListTokens, TokenPage),
    "list groups": (ListGroups, Groups),
    "list reports": (ListReports, Reports),
    "list events": (ListEvents, EventPage),
    "list unsigned": (ListUnsigned, UnsignedPage),
    "list warrants": (ListWarrants, Warrants),
    "survey": (Survey, Standing),
}
"""Each request's name on the wire, its type and its result's."""
NAMES = {kind: name for name, (kind, _) in REQUESTS.items()}


def changes(request: object) -> bool:
    return REQUESTS[NAMES[type(request)]][1] is Changed
