"""A hook for measuring the code that users run.

Only a caller in the same process can pass an observer. No option, variable or
configuration turns one on.
"""

from contextlib import AbstractContextManager, nullcontext

KEY_GENERATION = "key generation"
SECRET_GENERATION = "secret generation"  # noqa: S105
WRAP = "wrap"
UNWRAP = "unwrap"
DERIVE = "derive"
SYMMETRIC_KEY = "symmetric key"
SESSION_KEY = "session key"


class Observer:
    """Observes nothing. Subclass it."""

    def stage(self, name: str) -> AbstractContextManager[object]:
        """Return a context that surrounds one stage of an agreement."""
        return nullcontext()

    def material(self, kind: str, algorithm: str, value: bytes) -> None:
        """Receive key material as it is made. `algorithm` is empty for symmetric keys."""


NOBODY = Observer()
