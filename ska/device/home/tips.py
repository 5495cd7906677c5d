"""Which tree nodes go in the tip of `NAME.links`, so that taking a key leaves its body as it is.

Keys are mostly taken in order, on the outgoing link and the newest incoming one. Of each, the tip
holds a run of nodes from the next leaf on. A take that changes no other node changes only the tip.
"""

import struct
from typing import NamedTuple

from ska.device.home.links import Links, check_nodes
from ska.device.home.slots import TIP_BYTES
from ska.errors import Malformed
from ska.protocol.crypto.secret import Secret
from ska.protocol.tree import NODE_BYTES

# Where each run goes among its link's other nodes, and the length of the first run, in bytes.
_PLACES = struct.Struct(">IIH")
_MOST_NODES = (TIP_BYTES - _PLACES.size) // NODE_BYTES


class Parted(NamedTuple):
    rest: Links
    """The links, less the nodes in the tip."""
    tip: bytes

    def __repr__(self) -> str:
        return "<Parted>"


def part(links: Links) -> Parted:
    both = _nodes(links)
    size = _MOST_NODES // max(sum(map(bool, both)), 1) * NODE_BYTES
    places = [_next_leaf(nodes) for nodes in both]
    runs = [nodes[at : at + size] for nodes, at in zip(both, places, strict=True)]
    rests = (nodes[:at] + nodes[at + size :] for nodes, at in zip(both, places, strict=True))
    return Parted(_holding(links, *rests), _PLACES.pack(*places, len(runs[0])) + b"".join(runs))


def part_like(links: Links, old: Parted) -> Parted | None:
    """Part `links` so that the rest is as before, if that can be done."""
    if not old.tip:
        return None
    *places, _ = _PLACES.unpack_from(old.tip)
    runs, rests = [], []
    for nodes, rest, at in zip(_nodes(links), _nodes(old.rest), places, strict=True):
        end = at + max(len(nodes) - len(rest), 0)
        runs.append(nodes[at:end])
        rests.append(nodes[:at] + nodes[end:])
    if _PLACES.size + sum(map(len, runs)) > TIP_BYTES or _holding(links, *rests) != old.rest:
        return None
    return Parted(old.rest, _PLACES.pack(*places, len(runs[0])) + b"".join(runs))


def unite(parted: Parted) -> Links:
    if not parted.tip:
        return parted.rest
    if len(parted.tip) < _PLACES.size:
        raise Malformed
    *places, length = _PLACES.unpack_from(parted.tip)
    runs = parted.tip[_PLACES.size :][:length], parted.tip[_PLACES.size + length :]
    whole = (
        check_nodes(Secret(rest[:at] + run + rest[at:])).reveal()
        for rest, at, run in zip(_nodes(parted.rest), places, runs, strict=True)
    )
    return _holding(parted.rest, *whole)


def _nodes(links: Links) -> tuple[bytes, bytes]:
    return (
        links.outgoing.nodes.reveal() if links.outgoing else b"",
        links.incoming[-1].nodes.reveal() if links.incoming else b"",
    )


def _holding(links: Links, outgoing: bytes, incoming: bytes) -> Links:
    newest = (each._replace(nodes=Secret(incoming)) for each in links.incoming[-1:])
    return links._replace(
        outgoing=links.outgoing and links.outgoing._replace(nodes=Secret(outgoing)),
        incoming=(*links.incoming[:-1], *newest),
    )


def _next_leaf(nodes: bytes) -> int:
    """Beyond the last leaf that was taken, each node is taller than the one before."""
    heights = nodes[3::NODE_BYTES]
    first = max(len(heights) - 1, 0)
    while first and heights[first - 1] < heights[first]:
        first -= 1
    return first * NODE_BYTES
