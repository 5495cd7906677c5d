"""What the agent's parts need to know about the device's links."""

from ska.device import Device
from ska.protocol.reasons import Reason
from ska.protocol.tree import Link

WAIT_SECONDS = 8
"""For the key server or a lock. It is less than the ten that common ETSI 014 clients wait."""

PEER_REFUSALS = (
    Reason.UNKNOWN_PEER,
    Reason.IDENTITY,
    Reason.STRENGTH,
    Reason.PEER_REVOKED,
    Reason.PEER_REPLACED,
    Reason.CARD,
    Reason.UNSIGNED,
    Reason.PEER_SUSPENDED,
    Reason.DENIED,
)
"""The reasons that are about the peer that a call names, and not about this device."""


def outgoing_link(device: Device, peer: str) -> Link | None:
    return device.link(peer)
