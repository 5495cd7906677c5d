"""SQLite's one writer, on which transactions that arrive together share a commit."""

import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass

Turn = Callable[[float], AbstractContextManager[sqlite3.Connection]]
"""Gives the connection, with other processes shut out. It takes the moment the wait began."""

# A thread that was interrupted in the queue wakes nobody.
_RECHECK_SECONDS = 0.1


@dataclass
class _Commit:
    connection: sqlite3.Connection
    turn: ExitStack
    is_durable: bool = False
    cause: str = "the commit was interrupted"

    def check(self) -> None:
        if not self.is_durable:
            raise sqlite3.OperationalError(self.cause)


class Writer:
    """No transaction ends before the commit, not even one that is undone: it saw the others."""

    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._lock = threading.Condition(threading.Lock())
        self._queued: set[object] = set()
        self._open: _Commit | None = None

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        since = time.monotonic()
        with self._queueing():
            # A savepoint copies each page that changes, which the first can do without.
            if joined := self._open:
                commit = joined
            else:
                commit = self._open = self._begin(since)
            try:
                with _savepoint(commit.connection) if joined else nullcontext():
                    yield commit.connection
            except BaseException as error:
                if joined and commit.connection.in_transaction:
                    self._await(commit)
                    commit.check()
                else:
                    if isinstance(error, sqlite3.Error):
                        commit.cause = str(error)
                    self._close(commit)
                raise
            self._await(commit)
            commit.check()

    @contextmanager
    def alone(self) -> Iterator[sqlite3.Connection]:
        """Yield the connection, outside any transaction."""
        since = time.monotonic()
        with self._lock:
            if self._open:
                self._commit(self._open)
            with self._turn(since) as connection:
                yield connection

    @contextmanager
    def _queueing(self) -> Iterator[None]:
        self._queued.add(place := object())
        try:
            with self._lock:
                self._queued.remove(place)
                yield
        finally:
            self._queued.discard(place)

    def _begin(self, since: float) -> _Commit:
        with ExitStack() as stack:
            connection = stack.enter_context(self._turn(since))
            connection.execute("BEGIN IMMEDIATE")
            return _Commit(connection, stack.pop_all())

    def _await(self, commit: _Commit) -> None:
        """The last to join commits. A thread can join only once, which bounds the wait."""
        try:
            while self._open is commit and self._queued:
                self._lock.wait(_RECHECK_SECONDS)
        finally:
            if self._open is commit:
                self._commit(commit)

    def _commit(self, commit: _Commit) -> None:
        try:
            # Not `commit()`, which is silent if an error has made SQLite undo everything.
            commit.connection.execute("COMMIT")
            commit.is_durable = True
        except sqlite3.Error as error:
            commit.cause = str(error)
        finally:
            self._close(commit)

    def _close(self, commit: _Commit) -> None:
        self._open = None
        self._lock.notify_all()
        with commit.turn:
            commit.connection.rollback()


@contextmanager
def _savepoint(connection: sqlite3.Connection) -> Iterator[None]:
    """Undo the block if it fails, or if that fails too, the whole transaction."""
    connection.execute("SAVEPOINT joined")
    try:
        yield
    except BaseException:
        try:
            connection.execute("ROLLBACK TO SAVEPOINT joined")
        except sqlite3.Error:
            connection.rollback()
        raise
