"""Who may link with whom."""

from ska.errors import Refused
from ska.protocol.reasons import Reason
from ska.server.config import Config
from ska.server.store.records import Records
from ska.server.store.rows import ACTIVE, SUSPENDED, DeviceRow


def find(
    records: Records, config: Config, caller: DeviceRow, name: str, pinned: bytes
) -> DeviceRow:
    """Return the peer, which may be suspended.

    A caller learns nothing of a device outside its groups, unless it holds that one's fingerprint.
    """
    peer = records.devices.named(name)
    if peer and (peer.status not in (ACTIVE, SUSPENDED) or peer.id == caller.id):
        peer = None
    is_pinned = bool(peer and pinned == peer.fingerprint)
    if pinned and not is_pinned and records.has_revoked_keys(name, pinned):
        raise Refused(Reason.PEER_REVOKED)
    if not peer:
        raise Refused(Reason.UNKNOWN_PEER)
    scheme = peer.read_terms().scheme
    if not peer.groups & caller.groups or not config.allows(scheme):
        raise Denied(Reason.DENIED if is_pinned else Reason.UNKNOWN_PEER)
    if pinned and not is_pinned:
        raise Refused(Reason.IDENTITY)
    if scheme.strength != caller.read_terms().scheme.strength:
        raise Refused(Reason.STRENGTH)
    return peer


class Denied(Refused):
    """The peer exists, and the caller has no right to link with it."""
