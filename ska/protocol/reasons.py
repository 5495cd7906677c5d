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
    OTHER = "other"
    """Never sent. It stands for a reason of a later release, whose reply must still settle."""

    @classmethod
    def _missing_(cls, value: object) -> "Reason":
        return cls.OTHER
