"""The envelope around every request and answer.

It hides the message, lets the server drop a stranger without reading its store, and tells the
device the server's time. It is sealed afresh for each sending, so unlike the message inside it, an
answer cannot be replayed later.
"""

import hmac
from enum import StrEnum
from typing import NamedTuple

from ska.errors import AuthenticationFailed, Malformed
from ska.protocol import labels
from ska.protocol.crypto.secret import Random, Secret
from ska.protocol.crypto.symmetric import derive, digest, mac, seal, unseal
from ska.protocol.encoding import join, split
from ska.protocol.structures import Id, pack, unpack

VERSION = 2
PATH = f"/v{VERSION}/messages"
WATCH_SECONDS = 50
WATCH = b""
"""The message of a request that only waits for news."""


class Pass(NamedTuple):
    """Sealed, this is all that the server needs to open a device's envelopes."""

    device_id: Id
    prekey_number: int
    door_key: Secret

    def seal(self, pass_key: Secret, random: Random) -> bytes:
        return seal(pass_key, labels.PASS, pack(self), b"", random)

    @classmethod
    def open(cls, pass_key: Secret, sealed: bytes) -> Pass:
        return unpack(cls, unseal(pass_key, labels.PASS, sealed, b""))


class Stamp(NamedTuple):
    """The store's latest decision, which a device carries as a witness and cannot forge."""

    decision: Id
    epoch: int
    dismissal: Id
    """The latest decision that revoked an admin."""

    def encode(self, stamp_key: Secret) -> bytes:
        return join(pack(self), mac(stamp_key, pack(self)))

    @classmethod
    def read(cls, stamp_key: Secret, data: bytes) -> Stamp | None:
        """Return None for no stamp, or one that this server did not make."""
        try:
            packed, tag = split(data, 2)
        except Malformed:
            return None
        return unpack(cls, packed) if hmac.compare_digest(tag, mac(stamp_key, packed)) else None


class Status(StrEnum):
    ANSWERED = "answered"
    CHANGED = "changed"
    QUIET = "quiet"
    UNKNOWN = "unknown"
    """The server has no record under which the message verifies."""
    SUPERSEDED = "superseded"
    """The same, and its record has a later prekey than the pass."""
    REVOKED = "revoked"

    @classmethod
    def _missing_(cls, value: object) -> Status:
        raise Malformed


class Letter(NamedTuple):
    stamp: bytes
    message: bytes


class Receipt(NamedTuple):
    status: Status
    time_ms: int
    stamp: bytes
    answer: bytes


def door_key(mac_key: Secret) -> Secret:
    """It changes with the MAC key, and so with each exchange."""
    return derive(mac_key, labels.DOOR_KEY)


def create_request(sealed_pass: bytes, key: Secret, letter: Letter, random: Random) -> bytes:
    """A device that has no pass yet gives its id in its place."""
    return join(sealed_pass, seal(key, labels.LETTER, pack(letter), sealed_pass, random))


def unverified_pass(request: bytes) -> bytes:
    return _halves(request)[0]


def open_request(key: Secret, request: bytes) -> Letter:
    sealed_pass, sealed = _halves(request)
    try:
        return unpack(Letter, unseal(key, labels.LETTER, sealed, sealed_pass))
    except Malformed:
        raise AuthenticationFailed from None


def create_answer(key: Secret, request: bytes, receipt: Receipt, random: Random) -> bytes:
    return seal(key, labels.RECEIPT, pack(receipt), digest(labels.ENVELOPE_DIGEST, request), random)


def open_answer(key: Secret, request: bytes, answer: bytes) -> Receipt:
    associated = digest(labels.ENVELOPE_DIGEST, request)
    return unpack(Receipt, unseal(key, labels.RECEIPT, answer, associated))


def _halves(request: bytes) -> list[bytes]:
    # Two fields are read, and no more, so that a stranger's bytes cost no time.
    end = 4 + int.from_bytes(request[:4])
    if int.from_bytes(request[end : end + 4]) != len(request) - end - 4:
        raise AuthenticationFailed
    return [request[4:end], request[end + 4 :]]
