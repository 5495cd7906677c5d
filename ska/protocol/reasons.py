"""Why a server says no."""

from enum import StrEnum


class Reason(StrEnum):
    SPENT = "spent"
    EXPIRED = "expired"
    REVOKED = "revoked"
    SUSPENDED = "suspended"
    SCHEME = "scheme"
    CLONED = "cloned"
    STALE = "stale"
    AHEAD = "ahead"
    MALFORMED = "malformed"
    LIBOQS = "liboqs"
    TERMS = "terms"
    UNKNOWN_PEER = "unknown peer"
    UNKNOWN_LINK = "unknown link"
    IDENTITY = "identity"
    STRENGTH = "strength"
    LIFETIME = "lifetime"
    CLOCK = "clock"
    LIMIT = "limit"
    DUPLICATE = "duplicate"
    VAULT = "vault"
    PREKEY = "prekey"
    PEER_REVOKED = "peer revoked"
    PEER_SUSPENDED = "peer suspended"
    DENIED = "denied"
    HALTED = "halted"
    WAITING = "waiting"
    REPLACED = "replaced"
    PEER_REPLACED = "peer replaced"
    SILENT = "silent"
    NAME = "name"
    USED_UP = "used up"
    FORBIDDEN = "forbidden"
    CARD = "card"
    UNSIGNED = "unsigned"
    DAMAGED = "damaged"
    UNRECOGNISED = "unrecognised"
    """Never sent as a reason. It stands for the envelope's status `unknown`."""
    OTHER = "other"
    """Never sent. It stands for a reason of a later release, whose reply must still settle."""

    @classmethod
    def _missing_(cls, value: object) -> Reason:
        return cls.OTHER
