"""What the agent's parts need to know about the device's links."""

from ska.device import Device
from ska.device.home.folder import Home
from ska.protocol.reasons import Reason
from ska.protocol.tree import Link

WAIT_SECONDS = 8
"""For the key server or a lock. It is less than the ten that common ETSI 014 clients wait."""

PEER_REFUSALS = (Reason.UNKNOWN_PEER, Reason.IDENTITY, Reason.STRENGTH)
"""The reasons that are about the peer that a call names, and not about this device."""


def outgoing_link(device: Device, peer: str) -> Link | None:
    with Home(device.home, patience=WAIT_SECONDS).files() as files:
        return files.live_links(peer, device.clock.now()).outgoing
