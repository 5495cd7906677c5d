"""What `agent.toml` says of each output. The agent's record keeps it, for closing after a kill."""

from typing import ClassVar, NamedTuple

from msgspec import Struct

from ska.agent.outputs.refresh import Timing
from ska.common.addresses import Address


class Peer(NamedTuple):
    name: str
    public_key: bytes
    """Empty but for WireGuard."""
    address: Address | None


class _Settings(Struct, frozen=True, tag_field="kind"):
    kind: ClassVar[str]
    name: str
    port: int
    timing: Timing
    peers: tuple[Peer, ...]

    @property
    def place(self) -> tuple[str, ...]:
        """Where the keys go. A reload that leaves this alone disturbs none of them."""
        return self.kind, self.name


class WireGuard(_Settings, frozen=True, tag="wireguard"):
    kind = "wireguard"
    all_but: frozenset[bytes] | None = None
    """With `peers = "all"`, the public keys to leave alone."""


class StrongSwan(_Settings, frozen=True, tag="strongswan"):
    kind = "strongswan"
    socket: str

    @property
    def place(self) -> tuple[str, ...]:
        return self.kind, self.name, self.socket


class File(_Settings, frozen=True, tag="file"):
    kind = "file"
    path: str
    run: tuple[str, ...]

    @property
    def place(self) -> tuple[str, ...]:
        return self.kind, self.name, self.path


Settings = WireGuard | StrongSwan | File
