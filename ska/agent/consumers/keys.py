"""Session keys for consumers: what ETSI 014 and SKIP may ask for."""

import copy
from collections.abc import Sequence
from typing import Self

from ska.agent.consumers.queues import MAX_PER_REQUEST, Queues, Threads
from ska.agent.consumers.requests import Rejected
from ska.agent.metrics import Metrics
from ska.agent.outputs.refresh import SESSION_KEY_BYTES
from ska.common.handshakes import SESSION_PSK_BYTES
from ska.device import Device
from ska.errors import InputError, KeyUnavailable
from ska.protocol import keyid, names
from ska.protocol.tree import SessionKey

__all__ = ["DEFAULT_BITS", "MAX_BITS", "MAX_PER_REQUEST", "MIN_BITS", "Keys", "read_peer"]

DEFAULT_BITS = 256
# A client that counts in bytes asks for 32, and must not get a 32-bit key.
MIN_BITS = 64
MAX_BITS = 8 * keyid.MAX_KEY_BYTES
_READERS = 8
_RESERVED_BYTES = SESSION_KEY_BYTES, SESSION_PSK_BYTES


class Keys:
    def __init__(self, device: Device, metrics: Metrics) -> None:
        self.name = device.name
        self._device = device
        self._issued, self._collected = map(metrics.keys.labels, ("issued", "collected"))
        self._queues = Queues()
        self._readers = Threads(_READERS)
        self._only: Sequence[str] = ()

    def limited_to(self, peers: Sequence[str]) -> Self:
        """The same keys, for a consumer that may name only `peers`, if there are any."""
        if not peers:
            return self
        limited = copy.copy(self)
        limited._only = peers
        return limited

    async def issue(self, peer: str, count: int, bits: int) -> list[SessionKey]:
        peer = self._allowed(peer)
        if not 1 <= count <= MAX_PER_REQUEST:
            raise InputError(f"number shall be from 1 to {MAX_PER_REQUEST}")
        _check_size(bits)

        def take(items: list[str]) -> list[SessionKey]:
            return self._device.sessions(peer, len(items), bits=bits, renew=False)

        keys = await self._queues.join((peer, bits), take, [""] * count)
        self._issued.inc(count)
        return keys

    async def collect(self, peer: str, key_ids: Sequence[str]) -> list[SessionKey]:
        peer = self._allowed(peer)
        if not 1 <= len(key_ids) <= MAX_PER_REQUEST:
            raise InputError(f"name from 1 to {MAX_PER_REQUEST} keys in one request")
        try:
            parsed = [keyid.parse(key_id) for key_id in key_ids]
        except InputError as error:
            raise KeyUnavailable(str(error)) from None
        if any(key_id.length in _RESERVED_BYTES for key_id in parsed):
            raise KeyUnavailable("keys of that size are reserved for outputs and TLS")
        queue = peer, frozenset(key_id.link for key_id in parsed)
        keys = await self._queues.join(
            queue, lambda ids: self._device.collect_many(peer, ids), key_ids
        )
        self._collected.inc(len(keys))
        return keys

    async def available(self, peer: str) -> int:
        """Count the keys left on the link to `peer`, opening one if need be."""
        peer = self._allowed(peer)

        def renew(_: list[str]) -> list[SessionKey]:
            self._device.renew(peer)
            return []

        link = await self._readers.run(self._device.link, peer)
        if not (link and link.unissued):
            await self._queues.join(peer, renew, [])
            link = await self._readers.run(self._device.link, peer)
        return link.unissued if link else 0

    async def peers(self) -> list[str]:
        if self._only:
            return list(self._only)
        # The key server lists no devices, so those never met are covered by a pattern.
        return [*(peer.name for peer in await self._readers.run(self._device.peers)), "*"]

    def _allowed(self, text: str) -> str:
        peer = read_peer(text)
        if self._only and peer not in self._only:
            raise Rejected(
                401,
                f"this consumer is limited to {', '.join(self._only)}; add it anew to change that",
            )
        return peer


def read_peer(text: str) -> str:
    try:
        return names.normalise(text)
    except InputError:
        # Errors are logged, so the text is not quoted: it may be a key, sent by mistake.
        raise InputError("the peer is not a device name; use one from `ska devices`") from None


def _check_size(bits: int) -> None:
    if bits % 8:
        raise InputError("size shall be a multiple of 8")
    if not MIN_BITS <= bits <= MAX_BITS:
        raise InputError(f"size shall be from {MIN_BITS} to {MAX_BITS}, in bits")
    if bits // 8 in _RESERVED_BYTES:
        raise InputError(f"size {bits} is reserved for outputs and TLS; ask for another")
