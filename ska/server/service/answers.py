"""One envelope in, one envelope out."""

from typing import NamedTuple

from ska.errors import AuthenticationFailed, Refused
from ska.protocol import calls, envelope, messages
from ska.protocol.envelope import Status
from ska.protocol.messages import Kind
from ska.protocol.observer import NOBODY, Observer
from ska.server.directory import Directory
from ska.server.service.dispatch import Answer, Dispatcher, Request
from ska.server.service.door import Door, Visit
from ska.server.service.granting import Granter
from ska.server.service.rejoining import Rejoiner
from ska.server.service.throttle import EXCHANGE_WEIGHT, Throttle
from ska.server.store import audit
from ska.server.store.rows import REVOKED, MetaRow


class Admitted(NamedTuple):
    """An authentic request that may take long."""

    visit: Visit
    meta: MetaRow
    request: Request | Rejoiner


class Quiet(NamedTuple):
    """A watch for which there is no news yet."""

    visit: Visit
    meta: MetaRow
    device: str


class Service:
    def __init__(self, directory: Directory, observer: Observer = NOBODY) -> None:
        self.door = Door(directory)
        self.throttle = Throttle(directory.config.max_call_rate, directory.clock)
        self._directory = directory
        self._granter = Granter(directory, observer)
        self._dispatcher = Dispatcher(directory, self._granter)

    def answer(self, request: bytes) -> Answer:
        """Raise `AuthenticationFailed`, `Busy` or `Unavailable` if there is nothing to say.

        It takes the request as one that came over mutual TLS. A watch is answered at once:
        waiting is for whoever holds the connection.
        """
        door = self.door
        begun = self.begin(
            (door.open_without_pass if door.lacks_pass(request) else door.open)(request)
        )
        if isinstance(begun, Quiet):
            return self.end_watch(begun, Status.QUIET)
        return self.finish(begun) if isinstance(begun, Admitted) else begun

    def begin(self, visit: Visit) -> Answer | Admitted | Quiet:
        """The quick half of `answer`, which is all that most requests need."""
        with audit.acting("", visit.origin):
            return self._begin(visit)

    def _begin(self, visit: Visit) -> Answer | Admitted | Quiet:
        meta, message = self.door.hear(visit), visit.letter.message
        if message == envelope.WATCH:
            self.throttle.admit(visit.sender, 1)
            return self._watch(visit, meta)
        header = messages.unverified_header(message)
        if header.device_id != visit.holder.device_id:
            raise AuthenticationFailed
        if header.kind is Kind.REJOIN:
            rejoiner = Rejoiner(self._directory, header, message)
            self.throttle.admit(visit.sender, EXCHANGE_WEIGHT)
            return Admitted(visit, meta, rejoiner)
        try:
            request = self._dispatcher.authenticate(message)
        except AuthenticationFailed:
            self.throttle.admit(visit.sender, EXCHANGE_WEIGHT)
            return self._unrecognised(visit, meta)
        self.throttle.admit((request.device.id, request.standing), request.weight)
        admitted = Admitted(visit, meta, request)
        return admitted if request.is_slow else self.finish(admitted)

    def finish(self, admitted: Admitted) -> Answer:
        visit, meta, request = admitted
        if isinstance(request, Rejoiner):
            with audit.acting(request.terms.name, visit.origin):
                answer = self._rejoin(visit, request)
        else:
            try:
                answer = self._dispatcher.serve(request, meta, visit.origin)
            except AuthenticationFailed:
                return self._unrecognised(visit, meta)
            if answer.operation in ("enrol", "admin"):
                # So that the device is a witness to its own decision.
                meta = self.door.hear(visit)
        return answer._replace(body=self.door.seal(visit, meta, Status.ANSWERED, answer.body))

    def end_watch(self, watch: Quiet, status: Status) -> Answer:
        """Read no store: the answer is only a hint, and the device's next watch looks afresh."""
        body = self.door.seal(watch.visit, watch.meta, status)
        return Answer(body, watch.device, "watch", status)

    def _rejoin(self, visit: Visit, rejoiner: Rejoiner) -> Answer:
        try:
            return Answer(rejoiner.answer(self._granter), rejoiner.terms.name, "rejoin", calls.OK)
        except Refused as refusal:
            body = messages.create_refusal(rejoiner.mac_key, visit.letter.message, refusal.reason)
            return Answer(body, rejoiner.terms.name, "rejoin", refusal.reason)

    def _watch(self, visit: Visit, meta: MetaRow) -> Answer | Quiet:
        with self._directory.store.reading() as records:
            device = records.devices.get(visit.holder.device_id)
            quiet = (
                device
                and (device.prekey, device.era) == (visit.holder.prekey_number, meta.era)
                and device.status != REVOKED
                and not records.notices.first(device.id, 1)
            )
        watch = Quiet(visit, meta, device.name if device else "")
        return watch if quiet else self.end_watch(watch, Status.CHANGED)

    def _unrecognised(self, visit: Visit, meta: MetaRow) -> Answer:
        """The pass is ours, so its holder may hear why its message is not."""
        holder, status = visit.holder, Status.UNKNOWN
        with self._directory.store.reading() as records:
            device = records.devices.get(holder.device_id)
            if records.decisions.has_revoked(holder.device_id):
                status = Status.REVOKED
            elif device and device.prekey > holder.prekey_number:
                status = Status.SUPERSEDED
        if device and status is Status.SUPERSEDED:
            with self._directory.store.writing() as records:
                records.audit.add_repeatable(self._directory.now(), "stale home", device.name)
        return Answer(
            self.door.seal(visit, meta, status), device.name if device else "", "call", status
        )
