"""What a keeper knows of one peer of its output, and what it says when that has no key."""

import asyncio
import ipaddress
import math
import os
import socket
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ska.agent.directory import Directory
from ska.agent.links import Prospects, uptime
from ska.agent.outputs import wg
from ska.agent.outputs.channel import Way
from ska.agent.outputs.output import Key, Slot
from ska.agent.outputs.refresh import End, Issuer, Party
from ska.agent.outputs.settings import Peer, Settings, WireGuard
from ska.common.threads import in_thread
from ska.protocol.crypto.secret import KEY_BYTES, Secret

_RESOLVE_SECONDS = 60
_RESOLVE_AGAIN_SECONDS = 5
_LATE_SECONDS = 2


class Basis(NamedTuple):
    """All that an `End` rests on. If any of it changes, the tunnel starts again, closed."""

    own: Party
    private_key: Secret
    peer: Party
    label: str


class Resolver:
    """A host's addresses in turn, as only some may be reachable. It never waits for the DNS."""

    def __init__(self) -> None:
        self.failed = False
        self._host = ""
        self._addresses: list[str] = []
        self._again_at = 0.0

    def next_address(self, host: str) -> str | None:
        with suppress(ValueError):
            self.failed = False
            return str(ipaddress.ip_address(host))
        if host != self._host:
            self._host, self._addresses, self._again_at = host, [], 0
        if uptime() >= self._again_at:
            self._again_at = math.inf
            asking = in_thread(socket.getaddrinfo, host, None, type=socket.SOCK_DGRAM)
            asking.add_done_callback(self._learn)
        self.failed = not self._addresses
        self._addresses = self._addresses[1:] + self._addresses[:1]
        return next(iter(self._addresses), None)

    def _learn(self, asked: asyncio.Future[Any]) -> None:
        with suppress(OSError, UnicodeError, asyncio.CancelledError):
            self._addresses = [each[4][0] for each in asked.result()]
        pause = _RESOLVE_SECONDS if self._addresses else _RESOLVE_AGAIN_SECONDS
        self._again_at = uptime() + pause


@dataclass
class Tunnel:
    peer: Peer
    """It has no name while no device claims its key."""
    basis: Basis | None = None
    end: End | None = None
    slot: Slot | None = None
    written: Secret | None = None
    closed: bool = True
    installed_at: float | None = None
    cut: bool = False
    """Whether to end the sessions with the next write."""
    held: tuple[bytes, Way] | None = None
    """A datagram that must not leave before the key is in."""
    heard_at: float = -math.inf
    failure: str = ""
    logged: str = ""
    resolver: Resolver = field(default_factory=Resolver)
    _began: float = field(default_factory=uptime)
    _random: Secret = field(default_factory=lambda: Secret(os.urandom(KEY_BYTES)))

    @property
    def key(self) -> Secret:
        return self.end.key if self.end else self._random

    @property
    def is_unwritten(self) -> bool:
        # By identity, which is cheap enough to ask of every tunnel each second.
        return self.written is not self.key

    @property
    def who(self) -> str:
        return self.peer.name or wg.spell(self.peer.public_key)

    def wanted(self) -> Key:
        key_id = self.end.key_id if self.end else ""
        return Key(self.key, key_id, self.cut, isinstance(self.end, Issuer))

    def bar(self, refused: bool) -> None:
        if self.end and self.end.barred != refused:
            self.end.bar(refused)
            self.cut, self.failure = self.cut or refused, ""

    def problem(self, settings: Settings, prospects: Prospects, directory: Directory) -> str:
        """The nearest cause first, so that the network is blamed only if nothing else is wrong."""
        name, timing, now = self.peer.name, settings.timing, uptime()
        keyed_at = self.end and self.end.keyed_at
        late = now > (keyed_at + timing.period if keyed_at else self._began) + _LATE_SECONDS
        if cause := prospects.refusals.get(name):
            return cause
        if not self.slot:
            lacking = f"{settings.name} has no peer with this public key; compare it with `wg show`"
            return lacking if isinstance(settings, WireGuard) else ""
        for key in (self.peer.public_key, self.basis.own.public_key if self.basis else b""):
            if key in directory.alarms:
                return directory.alarms[key]
        if cause := self.slot.problem or self.failure:
            return cause
        if (late or not keyed_at) and (cause := prospects.obstacle(name)):
            return cause
        if not self.end:
            unclaimed = (
                f"the agent of {name} has announced no key; check that it runs with this output"
                if name
                else "no device claims this key; run its agent, or list the key under except"
            )
            return directory.problem or unclaimed
        if now - self.heard_at > 2 * timing.heartbeat and now - self._began > timing.pause:
            if self.peer.address and self.resolver.failed:
                return f"cannot resolve {self.peer.address.host}; check the address and the DNS"
            port = self.peer.address.port if self.peer.address else settings.port
            return (
                f"no word from its agent; see `ska status` on {name}, and check that both ends "
                "name each other alike, that one has the other's address, "
                f"and that UDP port {port} is open"
            )
        if late:
            return prospects.outage or f"its agent has agreed no key; see `ska status` on {name}"
        return ""
