"""Who may link with whom."""

from ska.errors import Refused
from ska.protocol.reasons import Reason
from ska.server.config import Config
from ska.server.store.records import Records
from ska.server.store.rows import ACTIVE, SUSPENDED, DeviceRow


def find(
    records: Records, config: Config, caller: DeviceRow, name: str, pinned: bytes, now: int
) -> tuple[DeviceRow, int]:
    """Return the peer, which may be suspended, and the lifetime of a link with it.

    A caller learns nothing of a device outside its groups, unless it holds that one's fingerprint.
    """
    peer = records.devices.named(name)
    if peer and (
        peer.status not in (ACTIVE, SUSPENDED) or peer.id == caller.id or peer.has_lapsed(now)
    ):
        peer = None
    is_pinned = bool(peer and pinned == peer.fingerprint)
    if peer and pinned and not is_pinned and pinned in records.cards.replaced_by(peer):
        raise Refused(Reason.PEER_REPLACED)
    if pinned and not is_pinned and records.has_revoked_keys(name, pinned):
        raise Refused(Reason.PEER_REVOKED)
    if not peer:
        raise Refused(Reason.UNKNOWN_PEER)
    scheme = peer.read_terms().scheme
    allowed, lifetime = records.groups.between(caller.groups, peer.groups)
    if not (allowed and config.allows(scheme)):
        raise Denied(Reason.DENIED if is_pinned else Reason.UNKNOWN_PEER, peer)
    if pinned and not is_pinned:
        raise Refused(Reason.IDENTITY)
    if scheme.strength != caller.read_terms().scheme.strength:
        raise Refused(Reason.STRENGTH)
    return peer, min(lifetime or config.link_lifetime, config.link_lifetime)


class Denied(Refused):
    """The peer exists, and the caller has no right to link with it."""

    def __init__(self, reason: Reason, peer: DeviceRow) -> None:
        super().__init__(reason)
        self.peer = peer
