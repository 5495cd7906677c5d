"""Choosing or watching the way that a device's requests take to real nodes."""

from contextlib import closing

from ska.device.transport.https import Https
from ska.server.directory import CA, PROBE


def to_node(site, node=0):
    """A transport that reaches one node and no other."""
    return Https([site.urls[node]], (site.path / CA).read_text(), str(site.path / PROBE))


def post(site, request, node=0):
    with closing(to_node(site, node)) as way:
        return way.exchange(request, 60)


class Through:
    """A transport that has `carry(request)` get each answer."""

    def __init__(self, carry):
        self.carry = carry

    def exchange(self, request, patience):
        return self.carry(request)

    def close(self):
        pass
