"""The operator's requests, from the server's own directory."""

from contextlib import AbstractContextManager, suppress
from pathlib import Path

from ska.common import files
from ska.errors import Unavailable
from ska.protocol import admin
from ska.server.admin import requests
from ska.server.admin.rights import Actor
from ska.server.directory import Directory
from ska.server.store.records import Records

_INVITING = "inviting"


class Local:
    batch = 500
    """Calls wait while so many invites are recorded."""

    def __init__(self, directory: Directory) -> None:
        self.deployment = directory.deployment
        self.server_directory: Path | None = directory.path
        self._directory = directory

    def ask[T](self, request: object, result: type[T]) -> T:
        directory, store = self._directory, self._directory.store
        answer: object
        if not admin.changes(request):
            answer = requests.read(directory, Actor(), request)
        else:
            # Calls go on while the vault is away, so a revocation must not wait for it.
            if not (revokes := isinstance(request, admin.Revoke | admin.RevokeToken)):
                store.unlock()
            answer = store.decide(requests.plan(directory, Actor(), request))
            if revokes:
                with suppress(Unavailable):
                    store.unlock()
                    store.decide(Records.erase_revoked)
        assert isinstance(answer, result)  # noqa: S101
        return answer

    def own_powers(self) -> None:
        return None

    def inviting(self) -> AbstractContextManager[object]:
        files.make_directory(folder := self._directory.path / _INVITING)
        files.give_to_owner(folder)
        return files.Locked(folder)
