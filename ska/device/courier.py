"""Putting a message in its envelope, taking it to the server, and noting what comes back."""

import os
import threading
from functools import partial
from typing import TYPE_CHECKING

from ska.device.home.folder import Home
from ska.device.home.state import State
from ska.device.transport import Transport
from ska.errors import Malformed, Refused
from ska.protocol import envelope
from ska.protocol.crypto.secret import Secret
from ska.protocol.envelope import Letter, Receipt, Status
from ska.protocol.reasons import Reason
from ska.protocol.route import SYSTEM_CAS, Route
from ska.protocol.scheme import Terms

if TYPE_CHECKING:
    from ska.common.files import StrPath
    from ska.device.transport.network import Network

_REASONS = {
    Status.UNKNOWN: Reason.UNRECOGNISED,
    Status.SUPERSEDED: Reason.STALE,
    Status.REVOKED: Reason.REVOKED,
}
_WATCH_PATIENCE = envelope.WATCH_SECONDS + 10
_END_OF_TIME_MS = 253_402_300_800_000 // 2  # Well before the year 10000, which no date can show.


class Detour:
    """A URL that the user has typed, for a device whose own lead nowhere."""

    def __init__(self, url: str, proxy_ca: StrPath | None) -> None:
        from ska.common import addresses, pki

        self._urls = (str(addresses.read_server_url(url)),)
        self._proxy_ca = pki.read_proxy_ca(proxy_ca) if proxy_ca else None

    def routes(self, known: tuple[Route, ...]) -> tuple[Route, ...]:
        """The server may have gone behind a proxy since, so the system's CAs count too."""
        routes = [each._replace(urls=self._urls) for each in known]
        if self._proxy_ca:
            return (routes[0]._replace(proxy_ca=self._proxy_ca),)
        return (*routes, routes[0]._replace(proxy_ca=SYSTEM_CAS))


class Courier:
    """Without a `transport`, it follows the routes in the state that it is given.

    One thread may watch while another sends.
    """

    def __init__(self, home: Home, transport: Transport | None) -> None:
        self.detour: Detour | None = None
        """While it is set, calls try no other URL."""
        self._home, self._transport = home, transport
        self._network: Network | None = None
        self._made_for: object = None
        self._lock = threading.Lock()

    def close(self) -> None:
        if way := self._transport or self._network:
            way.close()
        self._network = None

    def send(
        self, state: State, mac_key: Secret, message: bytes, patience: float
    ) -> tuple[Receipt, State]:
        """Return the receipt, and the state with what it shows of the time and the routes."""
        key = envelope.door_key(mac_key)
        sealed_pass = state.recovery.sealed_pass or Terms.decode(state.terms).device_id
        letter = Letter(state.contact.stamp, message)
        request = envelope.create_request(sealed_pass, key, letter, os.urandom)
        read = partial(envelope.open_answer, key, request)
        if self._transport:
            receipt = read(self._transport.exchange(request, patience))
        else:
            watching = message == envelope.WATCH
            network = self._connect(state, None if watching else self.detour)
            receipt, taken = network.deliver(request, patience, read, watching=watching)
            # An earlier route goes only when the latest has brought an authentic answer.
            latest = state.routes[0]
            state = state._replace(routes=(latest,) if taken == latest else (latest, taken))
        if receipt.time_ms > _END_OF_TIME_MS:
            raise Malformed
        now = state.contact.now(self._home.clock)._replace(server=receipt.time_ms / 1000)
        contact = state.contact._replace(seen=now, heard=now, stamp=receipt.stamp)
        return receipt, state._replace(contact=contact)

    def watch(self, state: State) -> bool:
        assert state.chain  # noqa: S101
        receipt, _ = self.send(state, state.chain.mac_key, envelope.WATCH, _WATCH_PATIENCE)
        return receipt.status is not Status.QUIET

    def _connect(self, state: State, detour: Detour | None) -> Network:
        from ska.device.transport.network import Network  # Slow to import, and seldom needed.

        routes = detour.routes(state.routes) if detour else state.routes
        with self._lock:
            network = self._network
            # A replacement that enrols in this home brings another certificate.
            if not network or self._made_for != (routes, state.credential_check):
                self.close()
                network = self._network = Network(routes, self._home.credential)
                self._made_for = routes, state.credential_check
            return network


def answer(receipt: Receipt) -> bytes:
    if receipt.status in _REASONS:
        raise Refused(_REASONS[receipt.status])
    return receipt.answer
