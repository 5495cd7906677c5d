"""Network emulation in private namespaces. Needs only the standard library and iproute2."""

from bench.net.conditions import Conditions
from bench.net.link import Link
from bench.net.namespace import Namespace, Unavailable

__all__ = ["Conditions", "Link", "Namespace", "Unavailable"]
