"""Putting a message in its envelope, and noting what the answer's envelope says."""

import os

from ska.common.clock import Clock
from ska.device.home.contact import Contact
from ska.device.home.state import State
from ska.device.transport import Transport
from ska.errors import Malformed, Refused
from ska.protocol import envelope
from ska.protocol.crypto.secret import Secret
from ska.protocol.envelope import Letter, Receipt, Status
from ska.protocol.reasons import Reason
from ska.protocol.scheme import Terms

_REASONS = {
    Status.UNKNOWN: Reason.UNRECOGNISED,
    Status.SUPERSEDED: Reason.STALE,
    Status.REVOKED: Reason.REVOKED,
}
_WATCH_PATIENCE = envelope.WATCH_SECONDS + 10
_END_OF_TIME_MS = 253_402_300_800_000 // 2  # Well before the year 10000, which no date can show.


def send(
    transport: Transport, state: State, mac_key: Secret, message: bytes, patience: float
) -> Receipt:
    key = envelope.door_key(mac_key)
    sealed_pass = state.recovery.sealed_pass or Terms.decode(state.terms).device_id
    letter = Letter(state.contact.stamp, message)
    request = envelope.create_request(sealed_pass, key, letter, os.urandom)
    receipt = envelope.open_answer(key, request, transport.exchange(request, patience))
    if receipt.time_ms > _END_OF_TIME_MS:
        raise Malformed
    return receipt


def heard(contact: Contact, receipt: Receipt, clock: Clock) -> Contact:
    now = contact.now(clock)._replace(server=receipt.time_ms / 1000)
    return contact._replace(seen=now, heard=now, stamp=receipt.stamp)


def answer(receipt: Receipt) -> bytes:
    if receipt.status in _REASONS:
        raise Refused(_REASONS[receipt.status])
    return receipt.answer


def watch(transport: Transport, state: State) -> bool:
    assert state.chain  # noqa: S101
    return (
        send(transport, state, state.chain.mac_key, envelope.WATCH, _WATCH_PATIENCE).status
        is not Status.QUIET
    )
