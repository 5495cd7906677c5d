"""Network emulation in private namespaces. Needs only the standard library and iproute2."""

from bench.net.conditions import Conditions
from bench.net.namespace import Namespace, Unavailable
from bench.net.path import NetworkPath

__all__ = ["Conditions", "Namespace", "NetworkPath", "Unavailable"]
