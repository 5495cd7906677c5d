"""Network emulation in private namespaces. Needs only the standard library and iproute2."""

from bench.net.conditions import Conditions
from bench.net.namespace import Namespace, Unavailable
from bench.net.path import CheckFailed, NetworkPath

__all__ = ["CheckFailed", "Conditions", "Namespace", "NetworkPath", "Unavailable"]
