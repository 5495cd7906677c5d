"""What the store needs of a database."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from ska.errors import Unavailable

Row = tuple[Any, ...]


class StoreUnavailable(Unavailable):
    """The database is away, full or damaged. Whether a commit under way took is unknown."""


class Cursor(Protocol):
    """Statements mark their parameters with `?`."""

    def query(self, sql: str, *parameters: object) -> list[Row]: ...

    def execute(self, sql: str, *parameters: object) -> int:
        """Return the number of rows changed."""


class Database(Protocol):
    """Thread-safe and blocking. Any failure of the database raises `StoreUnavailable`."""

    types: Mapping[str, str]
    """Those of `blob`; `name`, text that sorts by its bytes; `serial`, a key that counts up."""

    locking: str
    """What makes a SELECT keep its rows from other writers until the transaction ends."""

    def columns(self, table: str) -> list[str]:
        """Return none if there is no such table."""

    def reading(self) -> AbstractContextManager[Cursor]:
        """Each statement sees the latest commit."""

    def snapshot(self) -> AbstractContextManager[Cursor]:
        """All statements see one moment, and hold up no writer. Damage that shows is raised."""

    def writing(self) -> AbstractContextManager[Cursor]:
        """One transaction, durable when the block ends. Races go by conditional updates."""

    def exclusive(self, tables: Sequence[str]) -> AbstractContextManager[Cursor]:
        """`writing`, for as long as it takes, with no other writer on those tables."""

    def flush(self) -> None:
        """Leave no commit only in a journal, whose damage would pass for a crash's torn end."""

    def check_ready(self) -> None:
        """Raise an `SkaError` if a write could fail although the last ones did not."""

    def close(self) -> None: ...
