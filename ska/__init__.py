"""Quantum-safe symmetric key agreement."""

from typing import TYPE_CHECKING

from ska.errors import SkaError

if TYPE_CHECKING:
    from ska.device import Device
    from ska.device.admin import Admin

__all__ = ["Admin", "Device", "SkaError"]
__version__ = "0.2.0"

if not TYPE_CHECKING:

    def __getattr__(name):
        # Late, so that a command pays only for the code that it runs.
        if name == "Device":
            from ska.device import Device

            return Device
        if name == "Admin":
            from ska.device.admin import Admin

            return Admin
        raise AttributeError(f"module 'ska' has no attribute {name!r}")
