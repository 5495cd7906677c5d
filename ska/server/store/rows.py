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


class MetaRow(NamedTuple):
    format: int
    deployment: bytes
    request_limit: int
    """The longest request of any scheme that has had an invite."""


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
    """A device, or the invite that will become one."""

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

    def __repr__(self) -> str:
        return f"<DeviceRow {self.name}>"

    @property
    def groups(self) -> frozenset[str]:
        return frozenset(self.group_names.split())

    def read_terms(self) -> Terms:
        return Terms.decode(self.terms)


class IdentityRow(NamedTuple):
    device: bytes
    identity: bytes


class LinkRow(NamedTuple):
    """An offer that waits for its collector, or the server's own end of a link."""

    issuer: bytes
    collector: bytes
    id: int
    expires: int
    generation: int = 0
    secrets: bytes = b""


class EventRow(NamedTuple):
    id: int
    at: int
    event: str
    device: str
    detail: str
    hour: int | None = None
    """Set if repeats within this hour share the row."""
    times: int = 1
