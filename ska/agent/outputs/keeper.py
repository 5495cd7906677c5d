"""The I/O around `refresh`, for one output of any kind.

One loop surveys the output and writes every key that differs from what its tunnel wants.
Installing, closing and mending an overwritten key are thus the same step. While the output is at
rest and no key waits, the loop only keeps the tunnels talking.
"""

import asyncio
import logging
import os
from collections.abc import Coroutine
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from ska.agent.directory import Directory
from ska.agent.kinds import WORDS
from ska.agent.links import Prospects, uptime
from ska.agent.metrics import Metrics
from ska.agent.outputs import refresh, wg
from ska.agent.outputs.channel import Channel, Way
from ska.agent.outputs.output import Key, Output, Survey
from ska.agent.outputs.refresh import Action, Collect, Issue, Party, Send
from ska.agent.outputs.report import Row
from ska.agent.outputs.settings import Peer, Settings, WireGuard
from ska.agent.outputs.tunnel import Basis, Tunnel
from ska.common.logs import log, logger
from ska.common.threads import in_thread
from ska.common.waiting import is_set_within
from ska.device import Device
from ska.errors import AuthenticationFailed, SkaError
from ska.protocol.claims import GATE, WIREGUARD, Claim
from ska.protocol.crypto.secret import Secret


class Surroundings(NamedTuple):
    """What all keepers share."""

    device: Device
    gate_key: Secret
    prospects: Prospects
    directory: Directory
    metrics: Metrics


class Keeper:
    def __init__(self, output: Output[Any], channel: Channel, around: Surroundings) -> None:
        self.output = output
        self._failure = ""
        self._channel, self._around = channel, around
        self._tunnels: dict[bytes, Tunnel] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._wake = asyncio.Event()
        self._stopping = False
        self._gathered_by = 0.0
        """Until when a write waits for the other keys that were asked for at the same time."""
        self._label = {WORDS[self.settings.kind][0]: self.settings.name}
        self._counts = around.metrics.outputs[self.settings.kind]
        self._stray = self._counts.strays.labels(self.settings.name).inc
        for event in ("installed", "closed", "restored"):
            self._counts.writes.labels(self.settings.name, event)
        channel.users[self] = self._stray
        around.prospects.listeners.add(self._wake.set)
        around.directory.listeners.add(self._wake.set)
        self._muster(None)

    @property
    def settings(self) -> Settings:
        return self.output.settings  # type: ignore[no-any-return]

    @property
    def problems(self) -> list[str]:
        """What is wrong at this end."""
        faults = (tunnel.slot.problem for tunnel in self._tunnels.values() if tunnel.slot)
        return [each for each in (self._failure, *faults) if each]

    def change(self, settings: Settings, channel: Channel) -> None:
        """Take new settings for the same place. Tunnels that they leave alone keep their keys."""
        self.output.settings = settings
        if channel is not self._channel:
            for tunnel in self._tunnels.values():
                if tunnel.end:
                    channel.routes[tunnel.end.header] = self._channel.routes.pop(tunnel.end.header)
            channel.users[self] = self._channel.users.pop(self)
            self._channel = channel
        self._wake.set()

    async def run(self) -> None:
        """Return after `stop`, with no write under way."""
        while not self._stopping:
            self._wake.clear()
            await self.reconcile()
            await self._rest()
            await asyncio.sleep(self._gathered_by - uptime())

    def stop(self) -> None:
        self._stopping = True
        for tunnel in self._tunnels.values():
            self._rebase(tunnel, None)
        self._channel.users.pop(self, None)
        self._around.prospects.listeners.discard(self._wake.set)
        self._around.directory.listeners.discard(self._wake.set)
        self._around.directory.need(self, (), ())
        self._wake.set()

    def rows(self) -> list[Row]:
        settings = self.settings
        return [
            Row(
                settings.kind,
                settings.name,
                tunnel.peer.name,
                wg.spell(tunnel.peer.public_key),
                settings.timing.period,
                tunnel.installed_at,
                tunnel.closed,
                bool(not tunnel.closed and tunnel.slot and tunnel.slot.in_use),
                self._failure or self._problem(tunnel),
            )
            for tunnel in self._tunnels.values()
        ]

    async def reconcile(self) -> None:
        try:
            survey = await in_thread(self.output.survey)
            if self._stopping:
                return
            self._muster(survey)
            for tunnel in self._tunnels.values():
                tunnel.bar(tunnel.peer.name in self._around.prospects.refusals)
            self._tick()
            await self._write()
            if survey.fwmark is not None:
                self._channel.mark(survey.fwmark)
            self._failure = ""
        except SkaError as error:
            for tunnel in self._tunnels.values():
                tunnel.slot = None
            if self._failure != str(error):
                log(str(error), logging.ERROR)
            self._failure = str(error)
            return
        for tunnel in self._tunnels.values():
            if (problem := self._problem(tunnel)) not in ("", tunnel.logged):
                log(problem, logging.WARNING, **self._label, peer=tunnel.who)
            tunnel.logged = problem

    async def _rest(self) -> None:
        while not await is_set_within(self._wake, self.settings.timing.retry / 2):
            if not self._can_rest():
                return
            self._tick()
            if any(tunnel.is_unwritten for tunnel in self._tunnels.values() if tunnel.slot):
                return

    def _can_rest(self) -> bool:
        try:
            return not self._failure and self.output.is_at_rest()
        except SkaError:
            return False  # The survey meets it too, and reports it.

    def _tick(self) -> None:
        now, timing = uptime(), self.settings.timing
        if refresh.gather((each.end for each in self._tunnels.values() if each.end), timing, now):
            self._gathered_by = now + timing.retry / 8
        for tunnel in self._tunnels.values():
            if tunnel.end and (action := tunnel.end.tick(now)):
                self._act(tunnel, action, None)

    def _muster(self, survey: Survey | None) -> None:
        """Bring the tunnels into line with the settings, the slots and the claims."""
        settings, directory = self.settings, self._around.directory
        roster = {peer.public_key: peer for peer in settings.peers}
        sought = []
        if isinstance(settings, WireGuard) and settings.all_but is not None and survey:
            for key in survey.slots.keys() - settings.all_but:
                name, old = (
                    directory.complete(Claim(WIREGUARD, "", key)).name,
                    self._tunnels.get(key),
                )
                roster[key] = Peer(name or (old.peer.name if old else ""), key, None)
                if not (name and old) or old.closed:
                    sought.append(Claim(WIREGUARD, "", key))
        for key in roster.keys() - self._tunnels.keys():
            self._tunnels[key] = Tunnel(roster[key])
        if not survey:
            return
        private = survey.private_key or self._around.gate_key
        public = X25519PrivateKey.from_private_bytes(private.reveal()).public_key()
        own = Party(self._around.device.name, public.public_bytes_raw())
        for key, tunnel in list(self._tunnels.items()):
            tunnel.slot, peer = survey.slots.get(key), roster.get(key)
            tunnel.peer = peer or tunnel.peer
            their_key, label = key, ""
            if peer and not survey.private_key:
                gate = Claim(GATE, peer.name, b"")
                their_key, label = directory.complete(gate).key, f"{settings.kind} {survey.label}"
                sought += [gate] * tunnel.closed
            known = peer and peer.name and their_key
            self._rebase(
                tunnel,
                Basis(own, private, Party(tunnel.peer.name, their_key), label) if known else None,
            )
            if tunnel.end:
                tunnel.end.timing = settings.timing
            # A peer that is ours no more is closed once, unless it has been given a key by hand.
            if not peer and (tunnel.closed or not tunnel.slot or tunnel.slot.key != tunnel.written):
                del self._tunnels[key]
        directory.need(self, [Claim(WIREGUARD if survey.private_key else GATE, *own)], sought)

    def _rebase(self, tunnel: Tunnel, basis: Basis | None) -> None:
        if basis == tunnel.basis:
            return
        if tunnel.end:
            self._channel.routes.pop(tunnel.end.header, None)
        tunnel.basis, tunnel.end = basis, None
        # Anyone can give an interface, or claim, a key of low order.
        with suppress(ValueError):
            if basis:
                own, private, theirs, label = basis
                timing = self.settings.timing
                tunnel.end = refresh.begin(
                    own, private, theirs, timing, os.urandom, uptime(), label
                )
                self._channel.routes[tunnel.end.header] = partial(self._receive, tunnel)

    async def _write(self) -> None:
        # A write that failed may have landed all the same, so `written` counts too.
        keys = {
            at: tunnel.wanted()
            for at, tunnel in self._tunnels.items()
            if tunnel.slot and (tunnel.cut or not tunnel.slot.key == tunnel.written == tunnel.key)
        }
        if keys:
            await in_thread(self.output.install, keys)
        for at, key in keys.items():
            self._note_write(self._tunnels[at], key)
        for tunnel in self._tunnels.values():
            if tunnel.held and not tunnel.is_unwritten:
                self._channel.send(*tunnel.held)
                tunnel.held = None

    def _note_write(self, tunnel: Tunnel, key: Key) -> None:
        if key.secret == tunnel.written:
            event, level = "restored", logging.WARNING
        elif not key.id:
            event, level = "closed", logging.INFO if tunnel.closed else logging.WARNING
        else:
            event, level, tunnel.installed_at = "installed", logging.INFO, uptime()
        tunnel.written, tunnel.closed, tunnel.cut = (
            key.secret,
            not key.id,
            tunnel.cut and not key.cut,
        )
        tunnel.slot = tunnel.slot and tunnel.slot._replace(key=key.secret, in_use=False)
        self._counts.writes.labels(self.settings.name, event).inc()
        log("preshared key", level, event=event, **self._label, peer=tunnel.who)

    def _receive(self, tunnel: Tunnel, datagram: bytes, source: Way) -> None:
        try:
            action = tunnel.end.receive(datagram, uptime()) if tunnel.end and tunnel.slot else None
        except AuthenticationFailed:
            self._stray()
            return
        tunnel.heard_at = uptime()
        self._act(tunnel, action, source)

    def _act(self, tunnel: Tunnel, action: Action, source: Way | None) -> None:
        """An answer goes to the source, so no address is learnt, and none can be poisoned."""
        unwritten = tunnel.is_unwritten
        if isinstance(action, Issue | Collect):
            self._spawn(self._take(tunnel, action, source))
        elif isinstance(action, Send) and tunnel.slot and (to := source or self._way(tunnel)):
            if unwritten:
                tunnel.held = action.datagram, to
            else:
                self._channel.send(action.datagram, to)
        if unwritten and source and tunnel.slot:
            self._wake.set()

    async def _take(self, tunnel: Tunnel, action: Issue | Collect, source: Way | None) -> None:
        device, peer, end, key = self._around.device, tunnel.peer.name, tunnel.end, None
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
        if end and end is tunnel.end:
            self._act(tunnel, end.finish(key, uptime()), source)

    def _way(self, tunnel: Tunnel) -> Way | None:
        if address := tunnel.peer.address:
            host = tunnel.resolver.next_address(address.host)
            return self._channel.way(host, address.port) if host else None
        if tunnel.slot and tunnel.slot.host:
            return self._channel.way(tunnel.slot.host, self.settings.port)
        return None

    def _problem(self, tunnel: Tunnel) -> str:
        return tunnel.problem(self.settings, self._around.prospects, self._around.directory)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
