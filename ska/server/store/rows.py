"""One type for the rows of each table, with a field for each column but the tag.

Each `secrets` column is sealed under the storage key of its row's `generation`.
"""

from typing import NamedTuple

from ska.protocol.scheme import Terms

INVITED = "invited"
ACTIVE = "active"
SUSPENDED = "suspended"
REVOKED = "revoked"

THE_SERVER = b""
"""The collector of a link from a device to the server."""
NO_DECISION = bytes(16)


class MetaRow(NamedTuple):
    format: int
    deployment: bytes
    request_limit: int
    """The longest request of any scheme that has had an invite."""
    keystone: bytes
    era: bytes = b"first"
    """Changes when the store's links can no longer be relied on."""
    decision: bytes = NO_DECISION
    """The id of the latest."""
    epoch: int = 0
    """Grows with each confirmation that answers for what the store may have lost."""
    halted: int = 0
    """Unless 0, one more than the highest epoch in which a lost decision was shown."""
    dismissal: bytes = NO_DECISION
    """The latest decision that revoked an admin."""
    local_epoch: int = 0
    """The epoch of the last confirmation at the directory itself."""
    distrusted: int = 0
    """Set in a halt if an admin's revocation is lost. That admin must not end the halt."""


class StorageKeyRow(NamedTuple):
    generation: int
    handle: str
    protected: bytes
    retired: int | None


class WrapKeyRow(NamedTuple):
    id: bytes
    kem: str
    handle: str
    retired: int | None
    """No invite that was made after this time names the key."""
    public: bytes


class DeviceRow(NamedTuple):
    """A device, the invite that will become one, or a token."""

    id: bytes
    name: str
    status: str
    group_names: str
    terms: bytes
    invited: int
    invite_expires: int
    keyed: int | None = None
    """Grows with each exchange whatever the clock does: a restore orders chains by it."""
    seen: int | None = None
    counter: int = 0
    generation: int = 0
    secrets: bytes = b""
    """Empty once a damaged row is revoked."""
    fingerprint: bytes = b""
    last_request: bytes = b""
    """The digest of the request that `last_reply` answers."""
    last_reply: bytes = b""
    prekey: int = 0
    """The number of the latest."""
    floor: int = 0
    """Links to a prekey below this must be renewed."""
    era: bytes = b""
    """Unless this is the store's, the device must state all its links."""
    walk: bytes = b""
    """Set while it is doing so."""
    version: str = ""
    synced: int | None = None
    wall_clock: int | None = None
    """The device's own time at `synced`."""
    ended: int | None = None
    """When upkeep first saw it revoked, and erased its keys."""
    role: str = "device"
    prefix: str = ""
    standby: int = 0
    """1 in an invite that will replace the holder of its name."""
    uses: int | None = None
    """What is left of a token's."""
    silence: int | None = None
    """For how many seconds it may be silent before it expires."""
    inviter: bytes = b""
    warrants: bytes = b""
    """The ids of those in its card, as a list."""
    signing: bytes = b""
    """The id of the warrant under which it invites, as a list."""

    def __repr__(self) -> str:
        return f"<DeviceRow {self.name}>"

    @property
    def groups(self) -> frozenset[str]:
        return frozenset(self.group_names.split())

    def has_lapsed(self, now: int) -> bool:
        if self.status == INVITED:
            return self.invite_expires <= now
        return (
            self.status == ACTIVE
            and bool(self.silence)
            and (self.seen or 0) + (self.silence or 0) < now
        )

    def read_terms(self) -> Terms:
        return Terms.decode(self.terms)


class IdentityRow(NamedTuple):
    device: bytes
    identity: bytes
    prekey: bytes = b""
    """Signed; empty for prekey 0."""
    attestation: bytes = b""


HELD, LOST = 1, 2
"""A link's `fetched`, which is 0 while its offer waits: whether the collector still has it."""


class LinkRow(NamedTuple):
    """An offer that waits, a link that its collector holds or has lost, or the server's own."""

    issuer: bytes
    collector: bytes
    id: int
    expires: int
    generation: int = 0
    secrets: bytes = b""
    """Empty once an offer is fetched."""
    fetched: int = 0
    prekey: int = 0


class DecisionRow(NamedTuple):
    """Never pruned."""

    id: bytes
    at: int
    kind: str
    device: bytes
    name: str
    fingerprint: bytes


class RejoinRow(NamedTuple):
    """The record that a device would have if its request were confirmed."""

    device: bytes
    request: bytes
    name: str
    asked: int
    terms: bytes
    group_names: str
    ticket_prekey: int
    prekey: int
    floor: int
    identity: bytes
    signed_prekey: bytes
    reply: bytes
    role: str
    prefix: str
    silence: int | None
    signing: bytes
    """The warrant itself, and not its id."""
    card: bytes
    generation: int = 0
    secrets: bytes = b""


class CharterRow(NamedTuple):
    number: int
    signed: bytes


class WarrantRow(NamedTuple):
    id: bytes
    signer: bytes
    """The id of the authority's key; empty if an admin signed."""
    device: bytes
    """The one row that needs it; empty if several may."""
    signed: bytes


class RuleRow(NamedTuple):
    """The names are in order. A group's rule with itself holds its lifetime."""

    one: str
    other: str
    allowed: int
    lifetime: int
    revision: int


class ReportRow(NamedTuple):
    """What a device's agent last said of its outputs to one peer."""

    device: bytes
    peer: str
    at: int
    outputs: bytes


class ClaimRow(NamedTuple):
    """A key that a device's agent has announced."""

    subject: bytes
    device: bytes
    signed: bytes


class ReadingsRow(NamedTuple):
    id: int
    readings: bytes


class EventRow(NamedTuple):
    id: int
    at: int
    event: str
    device: str
    detail: str
    hour: int | None = None
    """Set if repeats within this hour share the row."""
    times: int = 1
    actor: str = ""
    origin: str = ""
