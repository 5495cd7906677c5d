"""Transactions that arrive together share a commit, and each still has its own outcome."""

import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from ska.server.store.database import StoreUnavailable
from ska.server.store.sqlite import Sqlite


@pytest.fixture
def database(tmp_path):
    (tmp_path / "store").touch()
    with closing(Sqlite(tmp_path / "store")) as opened:
        with opened.writing() as cursor:
            cursor.execute("CREATE TABLE things (n BIGINT PRIMARY KEY, data BLOB)")
        yield opened


def numbers(database):
    with database.reading() as cursor:
        return [n for (n,) in cursor.query("SELECT n FROM things ORDER BY n")]


def add(n, then=None):
    def work(cursor):
        cursor.execute("INSERT INTO things (n) VALUES (?)", n)
        if then:
            raise then

    return work


def together(database, first, *others):
    """Return each one's error, or what a reader saw as it ended. `others` queue behind `first`."""
    inside = threading.Event()

    def hold(cursor):
        inside.set()
        while len(database._commits._queued) < len(others):
            time.sleep(0.001)
        first(cursor)

    def run(work):
        try:
            with database.writing() as cursor:
                work(cursor)
        except Exception as error:
            return error
        return numbers(database)

    with ThreadPoolExecutor(1 + len(others)) as pool:
        running = [pool.submit(run, hold)]
        inside.wait()
        running += [pool.submit(run, work) for work in others]
    return [each.result() for each in running]


def test_none_ends_before_the_one_commit(database):
    statements = []
    database._writer.set_trace_callback(statements.append)
    assert together(database, add(1), add(2), add(3)) == [[1, 2, 3]] * 3
    assert statements.count("COMMIT") == 1


@pytest.mark.parametrize("failing", range(3))
def test_one_that_fails_takes_no_other_with_it(database, failing):
    error = LookupError()
    outcomes = together(database, *(add(n, error if n == failing else None) for n in range(3)))
    kept = [n for n in range(3) if n != failing]
    assert outcomes == [error if n == failing else kept for n in range(3)]


def test_all_hear_the_cause_when_sqlite_undoes_the_whole_transaction(database):
    def overflow(cursor):
        cursor.execute("INSERT INTO things VALUES (9, ?)", bytes(1 << 20))

    database._writer.execute("PRAGMA max_page_count = 20")
    for outcome in together(database, add(1), overflow):
        assert isinstance(outcome, StoreUnavailable)
        assert "full" in str(outcome)
    assert together(database, add(2)) == [[2]]


def test_a_refusal_that_rests_on_a_lost_commit_is_not_given(database):
    def no_commit(action, statement, *_):
        is_commit = (action, statement) == (sqlite3.SQLITE_TRANSACTION, "COMMIT")
        return sqlite3.SQLITE_DENY if is_commit else sqlite3.SQLITE_OK

    database._writer.set_authorizer(no_commit)
    outcomes = together(database, add(1), add(2, LookupError()))
    assert [type(each) for each in outcomes] == [StoreUnavailable] * 2
    database._writer.set_authorizer(None)
    assert together(database, add(3)) == [[3]]
