"""What `agent.toml` says of one interface."""

from typing import NamedTuple

from ska.agent.outputs.wireguard.refresh import Timing
from ska.common.addresses import Address


class Peer(NamedTuple):
    name: str
    public_key: bytes
    address: Address | None


class WireGuard(NamedTuple):
    interface: str
    port: int
    timing: Timing
    peers: tuple[Peer, ...]
