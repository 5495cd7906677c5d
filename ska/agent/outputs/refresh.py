"""Refreshing one tunnel's preshared key: datagrams and times in, actions out.

Roles are fixed, so ends that start together cannot collide. Each end only ever says what state
it is in, so any datagram may be lost, repeated or late. Three invariants carry the design:

1. `End.key` is 32 random bytes, or a key that the peer has proved it holds.
2. A session key is issued or collected only for a message that echoes this end's nonce, and
   that nonce is then replaced.
3. The collector never installs a key older than one it has installed, so an issuer that has
   seen the receipt for its latest announcement holds the collector's key.
"""

import hmac
import math
import struct
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import NamedTuple

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from ska.errors import AuthenticationFailed, InputError
from ska.protocol import keyid
from ska.protocol.crypto.secret import KEY_BYTES, Random, Secret
from ska.protocol.crypto.symmetric import MAC_BYTES, combine, derive, mac
from ska.protocol.encoding import join
from ska.protocol.tree import SessionKey

VERSION = b"\x01"
SESSION_KEY_BYTES = 127
"""A length that ETSI 014 and SKIP refuse, so that no consumer can take a tunnel's keys."""
NONCE_BYTES = 16
HEADER_BYTES = 1 + 16
CHALLENGE_SECONDS = 30

_GATE = b"ska/v1 wireguard gate"
_ROUTE = b"ska/v1 wireguard route"
_ROUND = b"ska/v1 wireguard round"
_PSK = b"ska/v1 wireguard psk"
_PLEDGE = b"ska/v1 wireguard offer"
_RECEIPT = b"ska/v1 wireguard receipt"

_BODY = struct.Struct("16s16s?16s32s")
DATAGRAM_BYTES = HEADER_BYTES + _BODY.size + MAC_BYTES


class Party(NamedTuple):
    name: str
    public_key: bytes


class Timing(NamedTuple):
    period: float
    max_age: float

    @property
    def retry(self) -> float:
        """Between datagrams while a key is due, and the least time between two keys."""
        return min(2, self.period / 4)

    @property
    def heartbeat(self) -> float:
        """Between datagrams otherwise. It is how an end behind NAT learns of a restart."""
        return min(20, self.period)

    @property
    def pause(self) -> float:
        """After a failure. It bounds the calls that one peer can cause."""
        return min(5, self.period)

    @property
    def lead(self) -> float:
        """How early a key may be refreshed, to go with others."""
        return self.period / 8


class Message(NamedTuple):
    nonce: bytes
    echo: bytes = bytes(NONCE_BYTES)
    due: bool = False
    key_id: bytes = bytes(16)
    proof: bytes = bytes(KEY_BYTES)


class Send(NamedTuple):
    datagram: bytes


class Issue(NamedTuple):
    """Issue a session key, and pass the outcome to `End.finish`."""


class Collect(NamedTuple):
    """Collect this session key, and pass the outcome to `End.finish`."""

    key_id: str


Action = Send | Issue | Collect | None


class _Round(NamedTuple):
    """All that comes from one session key."""

    challenge: bytes
    key_id: bytes
    began: float
    psk: Secret
    pledge: bytes
    receipt: bytes


def begin(
    own: Party,
    private_key: Secret,
    peer: Party,
    timing: Timing,
    random: Random,
    now: float,
    label: str = "",
) -> End:
    """Return this end, closed. Raise `ValueError` if the peer's key is of low order.

    `label` is the output's kind and name. WireGuard has none, as its keys are its own.
    """
    private = X25519PrivateKey.from_private_bytes(private_key.reveal())
    shared = Secret(private.exchange(X25519PublicKey.from_public_bytes(peer.public_key)))
    issuer, collector = sorted((own, peer), key=lambda party: party.public_key)
    context = join(
        issuer.name.encode(),
        issuer.public_key,
        collector.name.encode(),
        collector.public_key,
        *([label.encode()] if label else []),
    )
    role = Issuer if own is issuer else Collector
    return role(context, combine(_GATE, context, shared), timing, random, now)


def gather(ends: Iterable[End], timing: Timing, now: float) -> bool:
    """Just before an end falls due, make due with it all that soon would. Say if any were.

    Their keys can then share one write, and they stay together from then on. They must go before
    their peers' own timers, which know nothing of this.
    """
    left = {end: end.time_left(now) for end in ends}
    soon = [end for end, seconds in left.items() if 0 < seconds <= timing.lead]
    if len(soon) < 2 or min(map(left.__getitem__, soon)) > timing.retry:
        return False
    for end in soon:
        end.hasten()
    return True


class End(ABC):
    _ROLES: tuple[bytes, bytes]
    """This end's, then the peer's."""

    def __init__(
        self, context: bytes, gate: Secret, timing: Timing, random: Random, now: float
    ) -> None:
        self.key = Secret(random(KEY_BYTES))
        """What the output must hold."""
        self.keyed_at: float | None = None
        """None while `key` is random."""
        self.key_id = ""
        """That of the session key behind `key`, if there is one."""
        self.barred = False
        self._sent_header, self.header = (
            (VERSION + derive(gate, _ROUTE, role).reveal())[:HEADER_BYTES] for role in self._ROLES
        )
        self._context = context
        self._gate = gate
        self.timing = timing
        self._random = random
        self._nonce = random(NONCE_BYTES)
        self._nonce_at = now
        self._round: _Round | None = None
        self._taking: tuple[Message, float] | None = None
        self._quiet_until = now
        self._hastened = False
        self._spoke_at = now - timing.heartbeat

    def tick(self, now: float) -> Send | None:
        self._age(now)
        interval = self.timing.retry if self._due(now) else self.timing.heartbeat
        if self.barred or self._taking or now < self._spoke_at + interval:
            return None
        self._spoke_at = now
        return self._state(now)

    def receive(self, datagram: bytes, now: float) -> Action:
        """Raise `AuthenticationFailed`, and change nothing, unless the peer made `datagram`."""
        signed, tag = datagram[:-MAC_BYTES], datagram[-MAC_BYTES:]
        if len(datagram) != DATAGRAM_BYTES or not signed.startswith(self.header):
            raise AuthenticationFailed
        if not hmac.compare_digest(tag, mac(self._gate, signed)):
            raise AuthenticationFailed
        self._age(now)
        if self.barred or self._taking:
            return None
        return self._receive(Message(*_BODY.unpack_from(signed, HEADER_BYTES)), now)

    def finish(self, key: SessionKey | None, now: float) -> Send | None:
        """End an `Issue` or a `Collect`. `key` is None if it failed."""
        taking, self._taking = self._taking, None
        if taking is None or self.barred:
            return None
        answer = None
        if key and len(key.reveal()) == SESSION_KEY_BYTES:
            answer = self._finish(key, *taking, now)
        if answer is None:
            self._quiet_until = now + self.timing.pause
        return answer

    def time_left(self, now: float) -> float:
        """Until it wants a new key."""
        if self.keyed_at is None or self._hastened:
            return 0
        return self.keyed_at + self.timing.period - now

    def hasten(self) -> None:
        """Ask for a new key at the next tick."""
        self._hastened, self._spoke_at = True, -math.inf

    def bar(self, barred: bool) -> None:
        """Stay closed for as long as the key server refuses the pair."""
        if barred and not self.barred:
            self._close()
            self._round = None
        self.barred = barred

    @abstractmethod
    def _state(self, now: float) -> Send: ...

    @abstractmethod
    def _receive(self, message: Message, now: float) -> Action: ...

    @abstractmethod
    def _finish(self, key: SessionKey, cause: Message, began: float, now: float) -> Send | None: ...

    def _due(self, now: float) -> bool:
        return self.time_left(now) <= 0

    def _age(self, now: float) -> None:
        if self.keyed_at is not None and self._too_old(self.keyed_at, now):
            self._close()
        if now >= self._nonce_at + CHALLENGE_SECONDS:
            self._replace_nonce(now)

    def _too_old(self, began: float, now: float) -> bool:
        return now >= began + self.timing.max_age

    def _close(self) -> None:
        self.key, self.keyed_at, self.key_id = Secret(self._random(KEY_BYTES)), None, ""

    def _install(self, agreed: _Round) -> None:
        self.key, self.keyed_at, self.key_id = agreed.psk, agreed.began, agreed.key_id.hex()
        self._hastened = False

    def _replace_nonce(self, now: float) -> None:
        self._nonce, self._nonce_at = self._random(NONCE_BYTES), now

    def _take(self, cause: Message, now: float) -> None:
        self._replace_nonce(now)
        self._taking = cause, now
        self._quiet_until = now + self.timing.retry

    def _derive(self, key: SessionKey, challenge: bytes, began: float) -> _Round:
        key_id = keyid.read_hex(key.id)
        context = join(self._context, challenge, key_id)
        secret = combine(_ROUND, context, Secret(key.reveal()), self._gate)
        proofs = (derive(secret, label).reveal() for label in (_PLEDGE, _RECEIPT))
        return _Round(challenge, key_id, began, derive(secret, _PSK), *proofs)

    def _send(self, message: Message) -> Send:
        signed = self._sent_header + _BODY.pack(*message)
        return Send(signed + mac(self._gate, signed))


class Issuer(End):
    """The end with the lower public key. `_round` is what it announced, until the receipt."""

    _ROLES = b"issuer", b"collector"

    def _due(self, now: float) -> bool:
        # The collector may have installed a key whose receipt was lost.
        return self._round is not None or super()._due(now)

    def _state(self, now: float) -> Send:
        if announced := self._round:
            return self._send(
                Message(self._nonce, announced.challenge, False, announced.key_id, announced.pledge)
            )
        return self._send(Message(self._nonce))

    def _receive(self, message: Message, now: float) -> Action:
        announced = self._round
        live = announced and not self._too_old(announced.began, now)
        if announced and live and hmac.compare_digest(message.proof, announced.receipt):  # I1
            self._install(announced)
            self._round = None
            self._replace_nonce(now)
            return None
        if message.echo != self._nonce or (
            announced and message.nonce == announced.challenge
        ):  # I2
            return self._state(now)
        if (message.due or self._due(now)) and now >= self._quiet_until:  # I3
            self._take(message, now)
            return Issue()
        return None

    def _finish(self, key: SessionKey, cause: Message, began: float, now: float) -> Send:
        self._round = self._derive(key, cause.nonce, began)  # I4
        return self._state(now)


class Collector(End):
    """The other end. Its nonce is the challenge, and `_round` is what it last installed."""

    _ROLES = b"collector", b"issuer"

    def _state(self, now: float, echo: bytes = bytes(NONCE_BYTES)) -> Send:
        message = Message(self._nonce, echo, self._due(now))
        if self._round and self.keyed_at is not None:
            message = message._replace(key_id=self._round.key_id, proof=self._round.receipt)
        return self._send(message)

    def _receive(self, message: Message, now: float) -> Action:
        if message.echo != self._nonce:  # C1
            return self._state(now, message.nonce)
        try:
            length = keyid.parse(message.key_id.hex()).length
        except InputError:
            return None
        # Any other length would let the peer's address burn a key meant for a consumer.
        if length != SESSION_KEY_BYTES or now < self._quiet_until:
            return None
        self._take(message, now)  # C2
        return Collect(message.key_id.hex())

    def _finish(self, key: SessionKey, cause: Message, began: float, now: float) -> Send | None:
        announced = self._derive(key, cause.echo, began)
        if not hmac.compare_digest(cause.proof, announced.pledge) or self._too_old(began, now):
            return None
        self._install(announced)  # C3
        self._round = announced
        return self._state(now, cause.nonce)
