"""The I/O around `refresh`, for one interface.

One loop reads the interface and writes every key that differs from what its tunnel wants.
Installing, closing and mending an overwritten key are thus the same step.
"""

import asyncio
import ipaddress
import logging
import os
import socket
import time
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ska.agent.links import Prospects, uptime
from ska.agent.metrics import Metrics
from ska.agent.outputs.wireguard import refresh, tool
from ska.agent.outputs.wireguard.channel import Channel, Destination
from ska.agent.outputs.wireguard.refresh import Action, Collect, End, Issue, Party, Send
from ska.agent.outputs.wireguard.report import Row
from ska.agent.outputs.wireguard.settings import Peer, WireGuard
from ska.common.logs import log, logger
from ska.common.threads import in_thread
from ska.device import Device
from ska.errors import AuthenticationFailed, ConfigError, SkaError
from ska.protocol.crypto.secret import Secret

_RESOLVE_SECONDS = 60


@dataclass
class _Tunnel:
    peer: Peer
    end: End
    seen: tool.PeerState | None = None
    written: Secret | None = None
    closed: bool = True
    installed_at: float | None = None
    written_on: float = 0
    """By the wall clock, which is how WireGuard dates its handshakes."""
    handshake_before: int = 0
    cut: bool = False
    """Whether to discard the traffic keys with the next write."""
    held: tuple[bytes, Destination] | None = None
    """A datagram that must not leave before the key is in."""
    heard_at: float = float("-inf")
    failure: str = ""
    logged: str = ""


class Keeper:
    def __init__(
        self, settings: WireGuard, device: Device, prospects: Prospects, metrics: Metrics
    ) -> None:
        self.problem = ""
        """Why the interface cannot be kept, if it cannot."""
        self._settings = settings
        self._name = settings.interface
        self._device = device
        self._metrics = metrics
        self._tunnels: dict[str, _Tunnel] = {}
        self._routes: dict[bytes, _Tunnel] = {}
        self._resolved: dict[str, str] = {}
        self._private_key: Secret | None = None
        self._channel = Channel(self._receive)
        self._tasks: set[asyncio.Task[None]] = set()
        self._wake = asyncio.Event()
        self._prospects = prospects
        prospects.listeners.add(self._wake.set)
        self._stopping = False
        self._started_at = uptime()

    async def start(self) -> None:
        """Close every tunnel, then open the port. Raise if either cannot be done."""
        interface = await self._reconcile()
        for peer in self._settings.peers:
            _check_outside(peer, interface, self._name)
        listed = {peer.public_key for peer in self._settings.peers}
        for public_key, state in interface.peers.items():
            if public_key not in listed and state.key is None:
                fields = {"interface": self._name, "public_key": tool.spell(public_key)}
                log("an unlisted peer has no preshared key", logging.WARNING, **fields)
        self._channel.open(self._settings.port)
        self._channel.mark(interface.fwmark)
        for peer in self._settings.peers:
            if peer.address:
                self._spawn(self._resolve(peer.name, peer.address.host))

    async def run(self) -> None:
        """Return after `stop`, with no write under way."""
        while not self._stopping:
            for tunnel in self._tunnels.values():
                refused = tunnel.peer.name in self._prospects.refusals
                if tunnel.end.barred != refused:
                    tunnel.end.bar(refused)
                    tunnel.cut, tunnel.failure = tunnel.cut or refused, ""
                self._act(tunnel, tunnel.end.tick(uptime()), None)
            self._wake.clear()
            try:
                self._channel.mark((await self._reconcile()).fwmark)
                self.problem = ""
            except SkaError as error:
                if self.problem != str(error):
                    log(str(error), logging.ERROR)
                self.problem = str(error)
            self._log_problems()
            with suppress(TimeoutError):
                async with asyncio.timeout(self._settings.timing.retry / 2):
                    await self._wake.wait()

    def stop(self) -> None:
        self._stopping = True
        self._channel.close()
        self._wake.set()

    def rows(self) -> list[Row]:
        return [
            Row(
                self._name,
                tunnel.peer.name,
                tool.spell(tunnel.peer.public_key),
                self._settings.timing.period,
                tunnel.installed_at,
                tunnel.closed,
                _has_shaken_hands(tunnel),
                self.problem or self._problem(tunnel),
            )
            for tunnel in self._tunnels.values()
        ]

    async def _reconcile(self) -> tool.Interface:
        try:
            interface = await in_thread(tool.read, self._name)
        except SkaError:
            for tunnel in self._tunnels.values():
                tunnel.seen = None
            raise
        if interface.private_key is None:
            raise ConfigError(f"{self._name} has no private key; set one with `wg set`")
        if interface.private_key != self._private_key:
            self._begin(interface.public_key, interface.private_key)
        changes = []
        keys, cut = {}, set()
        for tunnel in self._tunnels.values():
            seen = tunnel.seen = interface.peers.get(tunnel.peer.public_key)
            # `wg set` would create a peer that is not there.
            if not seen:
                continue
            # A command that failed may have written the key all the same.
            if seen.key != tunnel.end.key or tunnel.written != tunnel.end.key or tunnel.cut:
                keys[tunnel.peer.public_key] = tunnel.end.key
                # A session made without a preshared key is not quantum-safe.
                tunnel.cut |= seen.key is None
                if tunnel.cut:
                    cut.add(tunnel.peer.public_key)
                changes.append((tunnel, seen, tunnel.end.keyed_at is None))
        if keys:
            began = time.time()
            await in_thread(tool.install, self._name, keys, cut)
            for tunnel, seen, closed in changes:
                tunnel.cut &= tunnel.peer.public_key not in cut
                self._note_write(tunnel, keys[tunnel.peer.public_key], closed, began, seen)
        for tunnel in self._tunnels.values():
            if tunnel.held and tunnel.written == tunnel.end.key:
                self._channel.send(*tunnel.held)
                tunnel.held = None
        return interface

    def _begin(self, public_key: bytes, private_key: Secret) -> None:
        own, timing = Party(self._device.name, public_key), self._settings.timing
        for peer in self._settings.peers:
            theirs = Party(peer.name, peer.public_key)
            end = refresh.begin(own, private_key, theirs, timing, os.urandom, uptime())
            self._tunnels[peer.name] = _Tunnel(peer, end)
        self._routes = {tunnel.end.header: tunnel for tunnel in self._tunnels.values()}
        self._private_key = private_key

    def _note_write(
        self, tunnel: _Tunnel, key: Secret, closed: bool, began: float, seen: tool.PeerState
    ) -> None:
        if key == tunnel.written:
            event, level = "restored", logging.WARNING
        elif closed:
            event, level = "closed", logging.INFO if tunnel.closed else logging.WARNING
        else:
            event, level, tunnel.installed_at = "installed", logging.INFO, uptime()
            tunnel.written_on = began
        tunnel.written, tunnel.closed, tunnel.handshake_before = key, closed, seen.handshake_at
        self._metrics.writes.labels(self._name, event).inc()
        log("preshared key", level, event=event, interface=self._name, peer=tunnel.peer.name)

    def _receive(self, datagram: bytes, source: Destination) -> None:
        try:
            tunnel = self._routes[datagram[: refresh.HEADER_BYTES]]
            action = tunnel.end.receive(datagram, uptime()) if tunnel.seen else None
        except (KeyError, AuthenticationFailed):
            self._metrics.strays.labels(self._name).inc()
            return
        tunnel.heard_at = uptime()
        self._act(tunnel, action, source)

    def _act(self, tunnel: _Tunnel, action: Action, source: Destination | None) -> None:
        """An answer goes to the source, so no address is learnt, and none can be poisoned."""
        unwritten = tunnel.written != tunnel.end.key
        if isinstance(action, Issue | Collect):
            self._spawn(self._take(tunnel, action, source))
        elif isinstance(action, Send) and tunnel.seen and (to := source or self._address(tunnel)):
            if unwritten:
                tunnel.held = action.datagram, to
            else:
                self._channel.send(action.datagram, to)
        if unwritten and tunnel.seen:
            self._wake.set()

    async def _take(
        self, tunnel: _Tunnel, action: Issue | Collect, source: Destination | None
    ) -> None:
        device, peer, key = self._device, tunnel.peer.name, None
        try:
            if isinstance(action, Collect):
                key = await in_thread(device.collect, peer, action.key_id)
            else:
                bits = 8 * refresh.SESSION_KEY_BYTES
                (key,) = await in_thread(device.sessions, peer, 1, bits=bits, renew=False)
            tunnel.failure = ""
        except SkaError as error:
            tunnel.failure = str(error)
        except Exception:
            logger.exception("taking a key failed")
        self._act(tunnel, tunnel.end.finish(key, uptime()), source)

    def _address(self, tunnel: _Tunnel) -> Destination | None:
        if address := tunnel.peer.address:
            host = self._resolved.get(tunnel.peer.name)
            return self._channel.destination(host, address.port) if host else None
        if tunnel.seen and tunnel.seen.endpoint:
            return self._channel.destination(_host(tunnel.seen.endpoint), self._settings.port)
        return None

    async def _resolve(self, peer: str, host: str) -> None:
        with suppress(ValueError):
            self._resolved[peer] = str(ipaddress.ip_address(host))
            return
        while True:
            with suppress(OSError, UnicodeError):
                found = await in_thread(socket.getaddrinfo, host, None, type=socket.SOCK_DGRAM)
                self._resolved[peer] = str(found[0][4][0])
            known = peer in self._resolved
            await asyncio.sleep(_RESOLVE_SECONDS if known else self._settings.timing.pause)

    def _problem(self, tunnel: _Tunnel) -> str:
        timing, now = self._settings.timing, uptime()
        if tunnel.seen is None:
            return f"{self._name} has no peer with this public key; compare it with `wg show`"
        prospects, peer = self._prospects, tunnel.peer.name
        keyed_at = tunnel.end.keyed_at
        late = now > (self._started_at if keyed_at is None else keyed_at + timing.period) + 2
        if cause := prospects.refusals.get(peer) or tunnel.failure:
            return cause
        if (late or keyed_at is None) and (cause := prospects.obstacle(peer)):
            return cause
        if now - tunnel.heard_at > 2 * timing.heartbeat and now - self._started_at > timing.pause:
            return (
                "no word from its agent; check that it runs, that each end lists the other's name "
                f"and public key, and that UDP port {self._settings.port} is open"
            )
        if late:
            return (
                prospects.outage or f"its agent has agreed no key yet; see `ska status` on {peer}"
            )
        return ""

    def _log_problems(self) -> None:
        for tunnel in self._tunnels.values():
            problem = "" if self.problem else self._problem(tunnel)
            if problem and problem != tunnel.logged:
                log(problem, logging.WARNING, interface=self._name, peer=tunnel.peer.name)
            tunnel.logged = problem

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


def _has_shaken_hands(tunnel: _Tunnel) -> bool:
    if tunnel.closed or not tunnel.seen or tunnel.installed_at is None:
        return False
    # `wg` gives whole seconds, so a handshake from just before the write is told apart by value.
    latest = tunnel.seen.handshake_at
    return latest != tunnel.handshake_before and latest >= int(tunnel.written_on)


def _host(endpoint: str) -> str:
    return endpoint.rpartition(":")[0].strip("[]")


def _check_outside(peer: Peer, interface: tool.Interface, name: str) -> None:
    """Inside its own tunnel, a refresh could never start, nor mend a mismatch."""
    state = interface.peers.get(peer.public_key)
    if not (peer.address and state) or peer.address.host == _host(state.endpoint or ""):
        return
    with suppress(ValueError):
        address = ipaddress.ip_address(peer.address.host)
        networks = map(ipaddress.ip_network, state.allowed_ips)
        if any(network.prefixlen and address in network for network in networks):
            raise ConfigError(
                f"the address {address} of {peer.name} is inside the tunnel {name}; "
                "give the address that its WireGuard endpoint has"
            )
