"""The preshared keys of one WireGuard interface."""

import ipaddress
import logging
import time
from collections.abc import Mapping
from contextlib import suppress

from ska.agent.links import uptime
from ska.agent.outputs import wg
from ska.agent.outputs.output import Key, Output, Slot, Survey
from ska.agent.outputs.settings import Peer, WireGuard
from ska.common.logs import log
from ska.errors import ConfigError

_IDLE_READ_EVERY = 5
"""In units of `Timing.retry`."""


class WireGuardOutput(Output[WireGuard]):
    def __init__(self, settings: WireGuard) -> None:
        super().__init__(settings)
        self._traffic: list[str] = []
        self._rests_until = 0.0
        self._written: dict[bytes, tuple[int, int]] = {}
        """The last handshake before each write, and the write's time, both by the wall clock."""

    def check(self) -> None:
        settings, interface = self.settings, self._read()
        for peer in settings.peers:
            _check_outside(peer, interface, settings.name)
        listed = {peer.public_key for peer in settings.peers}
        for public_key, state in interface.peers.items():
            if settings.all_but is None and public_key not in listed and state.key is None:
                fields = {"interface": settings.name, "public_key": wg.spell(public_key)}
                log("an unlisted peer has no preshared key", logging.WARNING, **fields)

    def is_at_rest(self) -> bool:
        """An interface that has passed no packet has leaked none, so `wg` is run less often."""
        return uptime() < self._rests_until and wg.traffic(self.settings.name) == self._traffic

    def survey(self) -> Survey:
        self._traffic = wg.traffic(self.settings.name)
        self._rests_until = uptime() + _IDLE_READ_EVERY * self.settings.timing.retry
        interface = self._read()
        slots = {
            peer: Slot(state.key, self._has_shaken_hands(peer, state), _host(state.endpoint))
            for peer, state in interface.peers.items()
        }
        return Survey(slots, "", interface.private_key, interface.fwmark)

    def install(self, keys: Mapping[bytes, Key]) -> None:
        # `wg set` would create a peer that has gone since the survey.
        present, began = self._read().peers, int(time.time())
        secrets = {peer: key.secret for peer, key in keys.items() if peer in present}
        # A session made without a preshared key is not quantum-safe.
        cut = {peer for peer in secrets if keys[peer].cut or present[peer].key is None}
        wg.install(self.settings.name, secrets, cut)
        self._written |= {peer: (present[peer].handshake_at, began) for peer in secrets}

    def close(self) -> None:
        listed, spared = {peer.public_key for peer in self.settings.peers}, self.settings.all_but
        wg.close(
            self.settings.name, lambda key: key in listed if spared is None else key not in spared
        )

    def _read(self) -> wg.Interface:
        interface = wg.read(self.settings.name)
        if interface.private_key is None:
            raise ConfigError(f"{self.settings.name} has no private key; set one with `wg set`")
        return interface

    def _has_shaken_hands(self, peer: bytes, state: wg.PeerState) -> bool:
        # `wg` gives whole seconds, so a handshake just before the write is told apart by value.
        latest = state.handshake_at
        before, written_at = self._written.get(peer, (latest, 0))
        return latest != before and latest >= written_at


def _host(endpoint: str | None) -> str | None:
    return endpoint and endpoint.rpartition(":")[0].strip("[]")


def _check_outside(peer: Peer, interface: wg.Interface, name: str) -> None:
    """Inside its own tunnel, a refresh could never start, nor mend a mismatch."""
    state = interface.peers.get(peer.public_key)
    if not (peer.address and state) or peer.address.host == _host(state.endpoint):
        return
    with suppress(ValueError):
        address = ipaddress.ip_address(peer.address.host)
        networks = map(ipaddress.ip_network, state.allowed_ips)
        if any(network.prefixlen and address in network for network in networks):
            raise ConfigError(
                f"the address {address} of {peer.name} is inside the tunnel {name}; "
                "give the address that its WireGuard endpoint has"
            )
