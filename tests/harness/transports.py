"""Choosing or watching the way that a device's requests take to real nodes."""

from contextlib import closing

from ska.device.transport.network import Network
from ska.protocol.route import Route
from ska.server.directory import CA, PROBE


class Direct(Network):
    """A transport to `urls`, with the certificates in a server's directory."""

    def __init__(self, path, *urls):
        super().__init__([Route(urls, (path / CA).read_bytes())], str(path / PROBE))

    def exchange(self, request, patience):
        return self.deliver(request, patience, bytes)[0]


def to_node(site, node=0):
    """A transport that reaches one node and no other."""
    return Direct(site.path, site.urls[node])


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
