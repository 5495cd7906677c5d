"""What the commands need of the way to the server."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from ska.errors import ConfigError, InputError, Refused, SkaError, Unavailable
from ska.protocol.admin import Failure
from ska.protocol.encoding import printable
from ska.protocol.reasons import Reason
from ska.protocol.trust import Charter, Key


class Desk(Protocol):
    deployment: bytes
    batch: int
    """How many warrants fit in one request."""
    server_directory: Path | None

    def ask[T](self, request: object, result: type[T]) -> T:
        """Carry out one of `ska.protocol.admin`'s requests, or raise its failure."""

    def own_powers(self) -> tuple[Charter, Key] | None:
        """An admin's charter, and the key with which it signs warrants."""

    def inviting(self) -> AbstractContextManager[object]:
        """Keep another run from taking a file that is not recorded yet for a left-over."""


class NotDone(Unavailable):
    """The server has answered that it cannot do this now, and has changed nothing."""


_ERRORS: dict[str, type[SkaError]] = {"input": InputError, "config": ConfigError, "later": NotDone}


def to_failure(error: SkaError) -> Failure:
    kinds = (kind for kind, each in _ERRORS.items() if isinstance(error, each))
    kind = error.reason if isinstance(error, Refused) else next(kinds, "later")
    return Failure(kind, printable(str(error)))


def from_failure(failure: Failure) -> SkaError:
    if failure.kind in _ERRORS:
        return _ERRORS[failure.kind](failure.message)
    return Refused(Reason(failure.kind), failure.message)
