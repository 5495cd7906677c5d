"""What can go wrong. Every message is one line with cause and remedy, and holds no secret."""

from ska.protocol.reasons import Reason


class SkaError(Exception):
    """The base of every error that SKA raises on purpose."""


class InputError(SkaError):
    """A name, key id, invite or argument cannot be used."""


class ConfigError(SkaError):
    """The configuration or the installation needs mending."""


class StorageError(SkaError):
    """A home or a server directory is missing, damaged or cannot be written."""


class KeyUnavailable(SkaError):
    """A key id is wrong, expired or already collected."""


class Unavailable(SkaError):
    """The server, its vault or its store is out of reach. Nothing is lost: try again."""


class Refused(SkaError):
    """An authenticated no. `reason` equals the text that the specification gives it."""

    def __init__(self, reason: Reason, message: str = "") -> None:
        super().__init__(message or reason)
        self.reason = reason

    def __reduce__(self) -> tuple[type[Refused], tuple[Reason, str]]:
        return type(self), (self.reason, str(self))


class ProtocolError(SkaError):
    """The other party, or something on the way, misbehaved."""


class Malformed(ProtocolError):
    """Bytes do not have the form that the specification gives them."""

    def __init__(self, message: str = "a message is malformed; update SKA on both ends") -> None:
        super().__init__(message)


class OtherLiboqs(Malformed):
    """A key or ciphertext is not of the size that the installed liboqs gives its KEM."""


class AuthenticationFailed(ProtocolError):
    """A MAC, seal or signature does not verify."""

    def __init__(
        self, message: str = "a message failed authentication; check the network path and retry"
    ) -> None:
        super().__init__(message)


def root_cause(error: BaseException) -> BaseException:
    """Return the system's own error, where a library has wrapped one."""
    while not isinstance(error, OSError) and (inner := error.__cause__ or error.__context__):
        error = inner
    return error
