"""The envelope's side of the server: opening it, hearing its stamp, and sealing the answer."""

import hmac
import logging
import os
from contextlib import suppress
from typing import NamedTuple

from ska.common.logs import log
from ska.errors import AuthenticationFailed, Malformed
from ska.protocol import envelope, labels
from ska.protocol.envelope import Letter, Pass, Receipt, Stamp, Status
from ska.protocol.scheme import ID_BYTES
from ska.server.directory import Directory
from ska.server.store.decisions import HALTED
from ska.server.store.records import Records
from ska.server.store.rows import MetaRow

OPENING_BYTES = 256


class Visit(NamedTuple):
    """An envelope that has opened."""

    request: bytes
    holder: Pass
    letter: Letter
    origin: str = ""
    """The address that it came from, for the audit log."""

    def __repr__(self) -> str:
        return "<Visit>"

    @property
    def sender(self) -> bytes:
        """What limits go by. It differs between a device and the thief of its spent invite."""
        return self.request[: 4 + int.from_bytes(self.request[:4])]


class Door:
    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._latest: tuple[Stamp, bytes] | None = None

    def open(self, request: bytes) -> Visit:
        """Read no store."""
        holder = self._open_pass(envelope.unverified_pass(request))
        return Visit(request, holder, envelope.open_request(holder.door_key, request))

    def check_opening(self, opening: bytes) -> None:
        """Raise unless a request's first `OPENING_BYTES` hold a valid pass. Read no store."""
        self._open_pass(opening[4 : 4 + int.from_bytes(opening[:4])])

    def _open_pass(self, sealed: bytes) -> Pass:
        try:
            return Pass.open(self._directory.key(labels.PASS_KEY), sealed)
        except Malformed:
            raise AuthenticationFailed from None

    def lacks_pass(self, request: bytes) -> bool:
        """Whether it has a device's id in place of one."""
        return len(envelope.unverified_pass(request)) == ID_BYTES

    def open_without_pass(self, request: bytes) -> Visit:
        """For invites and homes from 0.1. Only a client with a certificate may get this far."""
        with self._directory.store.reading() as records:
            if device := records.devices.get(envelope.unverified_pass(request)):
                for key in filter(None, records.devices.keys(device)[1:]):
                    holder = Pass(device.id, device.prekey, envelope.door_key(key))
                    with suppress(AuthenticationFailed):
                        return Visit(
                            request, holder, envelope.open_request(holder.door_key, request)
                        )
        raise AuthenticationFailed

    def hear(self, visit: Visit) -> MetaRow:
        """Halt if the stamp shows a decision that the store has lost."""
        with self._directory.store.reading() as records:
            meta = records.decisions.meta()
            if hmac.compare_digest(visit.letter.stamp, self._stamp(meta)):
                return meta
            stamp = Stamp.read(self._directory.key(labels.STAMP_KEY), visit.letter.stamp)
            if not (stamp and _is_news(records, meta, stamp)):
                return meta

        def halt(records: Records) -> MetaRow:
            meta = records.decisions.meta(lock=True)
            if _is_news(records, meta, stamp):
                if not meta.halted:
                    log(HALTED, logging.CRITICAL)
                    witness = records.devices.name_or_nothing(visit.holder.device_id)
                    records.audit.add(
                        self._directory.now(), "halted", witness, "the store went back"
                    )
                new = meta._replace(halted=max(meta.halted, stamp.epoch + 1))
                if _shows_lost_dismissal(records, meta, stamp):
                    new = new._replace(distrusted=1)
                records.decisions.change_meta(meta, meta := new)
            return meta

        return self._directory.store.decide(halt)

    def seal(self, visit: Visit, meta: MetaRow, status: Status, answer: bytes = b"") -> bytes:
        # A witness keeps its stamp until the halt is over, in case the store goes back again.
        stamp = visit.letter.stamp if meta.halted else self._stamp(meta)
        receipt = Receipt(status, max(int(1000 * self._directory.clock.now()), 0), stamp, answer)
        return envelope.create_answer(visit.holder.door_key, visit.request, receipt, os.urandom)

    def _stamp(self, meta: MetaRow) -> bytes:
        """Every answer carries it, and it changes only with a decision."""
        stamp, latest = Stamp(meta.decision, meta.epoch, meta.dismissal), self._latest
        if not latest or latest[0] != stamp:
            latest = self._latest = stamp, stamp.encode(self._directory.key(labels.STAMP_KEY))
        return latest[1]


def _is_news(records: Records, meta: MetaRow, stamp: Stamp) -> bool:
    """A stamp from before a confirmation is none, so that no device can halt a server at will."""
    if _shows_lost_dismissal(records, meta, stamp):
        return True
    if stamp.decision == meta.decision or stamp.epoch < max(meta.epoch, meta.halted):
        return False
    return not records.decisions.knows(stamp.decision)


def _shows_lost_dismissal(records: Records, meta: MetaRow, stamp: Stamp) -> bool:
    """Only a confirmation at the directory answers for this, or that admin could silence it."""
    if stamp.dismissal == meta.dismissal or meta.distrusted or stamp.epoch < meta.local_epoch:
        return False
    return not records.decisions.knows(stamp.dismissal)
