"""Every message: a header, a body and a MAC."""

import hmac
import struct
from enum import IntEnum
from typing import NamedTuple

from ska.errors import AuthenticationFailed, Refused
from ska.protocol import labels
from ska.protocol.crypto.secret import Secret
from ska.protocol.crypto.symmetric import MAC_BYTES, derive, digest, mac
from ska.protocol.encoding import read_text
from ska.protocol.reasons import Reason

_MAGIC = b"SKA\x01"
_HEADER = struct.Struct(">4sB16sq")


class Kind(IntEnum):
    ENROL = 1
    CALL = 2
    REKEY = 3
    REPLY = 4
    REFUSAL = 5
    REJOIN = 6


class Header(NamedTuple):
    kind: Kind
    device_id: bytes
    counter: int

    def encode(self) -> bytes:
        return _HEADER.pack(_MAGIC, *self)


def unverified_header(message: bytes) -> Header:
    """Read who claims to speak. A message that cannot be read is one that fails to verify."""
    if len(message) < _HEADER.size + MAC_BYTES:
        raise AuthenticationFailed
    magic, kind, device_id, counter = _HEADER.unpack_from(message)
    if magic != _MAGIC or not Kind.ENROL <= kind <= Kind.REJOIN or counter < 0:
        raise AuthenticationFailed
    return Header(Kind(kind), device_id, counter)


def invite_mac_key(invite_secret: Secret) -> Secret:
    return derive(invite_secret, labels.INVITE_MAC_KEY)


def request_digest(request: bytes) -> bytes:
    return digest(labels.REQUEST_DIGEST, request)


def create(mac_key: Secret, header: Header, body: bytes, answers: bytes = b"") -> bytes:
    """`answers` is the digest of the request, in a reply or a refusal."""
    message = header.encode() + body
    return message + mac(mac_key, answers, message)


def verify(mac_key: Secret, message: bytes, answers: bytes = b"") -> bytes:
    """Return the body of an authentic message."""
    signed, tag = message[:-MAC_BYTES], message[-MAC_BYTES:]
    if not mac_key or not hmac.compare_digest(tag, mac(mac_key, answers, signed)):
        raise AuthenticationFailed
    return signed[_HEADER.size :]


def unverified_body(message: bytes) -> bytes:
    return message[_HEADER.size : -MAC_BYTES]


def create_answer(mac_key: Secret, request: bytes, kind: Kind, body: bytes) -> bytes:
    header = unverified_header(request)._replace(kind=kind)
    return create(mac_key, header, body, request_digest(request))


def create_refusal(mac_key: Secret, request: bytes, reason: Reason) -> bytes:
    """Say why an authentic request cannot be served. Unlike a reply, it settles nothing."""
    return create_answer(mac_key, request, Kind.REFUSAL, reason.encode())


def consume_answer(mac_key: Secret, request: bytes, answer: bytes) -> bytes:
    """Return the body of the reply to `request`, or raise its refusal."""
    header = unverified_header(answer)
    body = verify(mac_key, answer, request_digest(request))
    if header.kind is Kind.REFUSAL:
        raise Refused(Reason(read_text(body)))
    if header != unverified_header(request)._replace(kind=Kind.REPLY):
        raise AuthenticationFailed
    return body
