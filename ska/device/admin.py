"""The library's `Admin`: the operator's commands, as calls of a device that has a role."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from ska.common import files
from ska.common.clock import SYSTEM, Clock
from ska.common.files import StrPath
from ska.common.operator import desk
from ska.common.operator.commands import Operator
from ska.device.api import DEFAULT_TIMEOUT, REKEY_SECONDS
from ska.device.calls import Caller
from ska.device.home.contact import sync_period
from ska.device.home.folder import Home
from ska.device.syncing import Syncer
from ska.device.transport import Transport
from ska.errors import ProtocolError, Refused, Unavailable
from ska.protocol import admin
from ska.protocol.observer import NOBODY
from ska.protocol.operations import Administer
from ska.protocol.structures import pack, unpack
from ska.protocol.trust import Charter, Key


class _Remote:
    batch = 12
    server_directory: Path | None = None

    def __init__(self, caller: Caller, timeout: float) -> None:
        self.caller = caller
        self.deployment = caller.terms.deployment
        self._timeout = timeout

    def ask[T](self, request: object, result: type[T]) -> T:
        with self.caller.turn(self._timeout):
            self.caller.catch_up()
            answer = self.caller.call(Administer(admin.NAMES[type(request)], pack(request)))
            self._keep_up()
        outcome = unpack(admin.Outcome, answer)
        if outcome.failure:
            raise desk.from_failure(outcome.failure)
        return unpack(result, outcome.result)

    def _keep_up(self) -> None:
        """An admin's home may never ask for a key, and must still rekey and learn new URLs.

        This follows the command, so that it holds up no revocation. A failure shows in the status.
        """
        state = self.caller.state
        if not state.contact.synced.is_within(sync_period(state.link_lifetime), self.caller.now()):
            with suppress(Unavailable, ProtocolError, Refused):
                Syncer(self.caller, {}).run((), REKEY_SECONDS, may_rejoin=False)

    def own_powers(self) -> tuple[Charter, Key] | None:
        own = self.caller.state.trust
        return (unpack(Charter, own.charter), Key(own.signing)) if own.signing else None

    @contextmanager
    def inviting(self) -> Iterator[None]:
        files.make_directory(folder := Path(self.caller.home.path, "inviting"))
        files.give_to_owner(folder)
        with files.Locked(folder, self._timeout):
            yield


class Admin(Operator):
    """The server decides what this home's role allows."""

    def __init__(self, remote: _Remote, authority: StrPath | None, passphrase: str | None) -> None:
        super().__init__(remote, authority, passphrase)
        self.name = remote.caller.state.name
        self._caller = remote.caller

    @classmethod
    def open(
        cls,
        home: StrPath,
        *,
        authority: StrPath | None = None,
        passphrase: str | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        clock: Clock = SYSTEM,
        transport: Transport | None = None,
    ) -> Self:
        """The authority's key is needed only to replace a device, or to give an inviting role."""
        opened = Home(home, clock, timeout)
        opened.name()
        return cls(_Remote(Caller(opened, NOBODY, transport), timeout), authority, passphrase)

    def close(self) -> None:
        self._caller.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
