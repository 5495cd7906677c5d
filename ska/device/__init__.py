"""The device: enrol once, then issue and collect session keys."""

from ska.device.api import Device
from ska.protocol.tree import SessionKey

__all__ = ["Device", "SessionKey"]
