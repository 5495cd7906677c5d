"""The operation `admin`. The role is that of the caller's row, in the transaction that commits."""

from collections.abc import Callable

from ska.common.operator import desk
from ska.errors import Malformed, SkaError
from ska.protocol import admin
from ska.protocol.operations import Administer
from ska.protocol.structures import pack, unpack
from ska.server.admin import requests
from ska.server.admin.rights import Actor
from ska.server.directory import Directory
from ska.server.store.database import StoreUnavailable
from ska.server.store.records import Records
from ska.server.store.rows import DeviceRow
from ska.server.store.tables import DamagedRecord


class Errand:
    def __init__(self, directory: Directory, caller: DeviceRow, call: Administer) -> None:
        """A request that only reads is answered here, so that it holds up no writer."""
        if call.request not in admin.REQUESTS:
            raise Malformed
        request, actor = unpack(admin.REQUESTS[call.request][0], call.arguments), Actor(caller)
        self.changes = admin.changes(request)
        self._outcome = b""
        if self.changes:
            self._change = requests.plan(directory, actor, request)
        else:
            self._outcome = _outcome(lambda: requests.read(directory, actor, request))

    def finish(self, records: Records) -> bytes:
        def change() -> object:
            with records.attempt():
                return self._change(records)

        return self._outcome or _outcome(change)


def _outcome(work: Callable[[], object]) -> bytes:
    try:
        return pack(admin.Outcome(None, pack(work())))
    except SkaError as error:
        if isinstance(error, StoreUnavailable) and not isinstance(error, DamagedRecord):
            raise
        return pack(admin.Outcome(desk.to_failure(error), b""))
