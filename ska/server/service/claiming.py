"""The operation `claims`. The first claim to a key stands until it is withdrawn or revoked."""

import logging
from base64 import b64encode
from contextlib import suppress

from ska.common.logs import log
from ska.errors import AuthenticationFailed, Malformed, Refused
from ska.protocol import claims
from ska.protocol.claims import Claim, Claimed, Claims
from ska.protocol.identity import Identity
from ska.server.config import Config
from ska.server.service import peers
from ska.server.store.records import Records
from ska.server.store.rows import ClaimRow, DeviceRow


def answer(records: Records, config: Config, caller: DeviceRow, call: Claims, now: int) -> Claimed:
    offered = _check(records, caller, call)
    held = {claim.subject: claim for claim in call.held}
    for row, sound, _ in records.claims.survey("device = ?", caller.id):
        if not sound or held.get(row.subject) != claims.unverified(row.signed):
            records.claims.remove(row)
    unsigned, contested = [], []
    for subject, claim in held.items():
        if first := _row(records, subject):
            if first.device != caller.id:
                contested.append(claim)
                _raise_alarm(records, claim, claims.unverified(first.signed).name, now)
        elif claim in offered:
            records.claims.add(ClaimRow(subject, caller.id, offered[claim]))
        else:
            unsigned.append(claim)
    found: list[bytes] = []
    for known in call.sought:
        if len(found) < claims.MAX_FOUND and (theirs := _row(records, known.subject)):
            claim = claims.unverified(theirs.signed)
            # A caller learns nothing of a device that it may not link with.
            with suppress(Refused):
                if claim != known and peers.find(records, config, caller, claim.name, b"", now):
                    found.append(theirs.signed)
    return Claimed(tuple(unsigned), tuple(contested), tuple(found))


def _check(records: Records, caller: DeviceRow, call: Claims) -> dict[Claim, bytes]:
    too_many = max(len(call.held), len(call.signed)) > claims.MAX_HELD
    if too_many or len(call.sought) > claims.MAX_SOUGHT:
        raise Malformed
    if any(claim.name != caller.name or len(claim.key) != 32 for claim in call.held):
        raise Malformed
    if not call.signed:
        return {}
    identity = Identity.decode(records.devices.identity(caller).identity)
    deployment = caller.read_terms().deployment
    try:
        return {
            claims.verify(deployment, caller.name, identity, each): each for each in call.signed
        }
    except AuthenticationFailed:
        raise Malformed from None


def _row(records: Records, subject: bytes) -> ClaimRow | None:
    """A damaged row is dropped, and its device then claims again."""
    for row, sound, _ in records.claims.survey("subject = ?", subject):
        if sound:
            return row
        records.claims.remove(row)
    return None


def _raise_alarm(records: Records, claim: Claim, holder: str, now: int) -> None:
    detail = f"{b64encode(claim.key).decode()} is {holder}'s"
    log("a second device claims a key", logging.ERROR, device=claim.name, detail=detail)
    records.audit.add_repeatable(now, "claim contested", claim.name, detail)
