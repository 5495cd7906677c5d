"""What every database must do."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from ska.server.store.database import StoreUnavailable
from ska.server.store.sqlite import Sqlite


@pytest.fixture(params=["sqlite", "postgresql"])
def database(request, tmp_path):
    if request.param == "sqlite":
        (tmp_path / "store").touch()
        opened = Sqlite(tmp_path / "store")
    else:
        url = request.getfixturevalue("postgres").create_database()
        from ska.server.store.postgres import Postgres

        opened = Postgres(url)
    with closing(opened):
        with opened.writing() as cursor:
            table = "CREATE TABLE things (id {serial}, n BIGINT UNIQUE, data {blob}, note TEXT)"
            cursor.execute(table.format_map(opened.types))
        yield opened


def add(database, n, data=b"", note=""):
    with database.writing() as cursor:
        cursor.execute("INSERT INTO things (n, data, note) VALUES (?, ?, ?)", n, data, note)


def numbers(database):
    with database.reading() as cursor:
        return [n for (n,) in cursor.query("SELECT n FROM things ORDER BY id")]


def test_values_come_back_with_their_types(database):
    row = 2**63 - 1, bytes(range(256)) * 6000, "100% ? %s '; --"
    add(database, *row)
    with database.reading() as cursor:
        [found] = cursor.query("SELECT n, data, note FROM things WHERE note LIKE '100%'")
    assert found == row
    assert list(map(type, found)) == [int, bytes, str]


def test_tables_are_found_by_name(database):
    assert database.columns("things") == ["id", "n", "data", "note"]
    assert not database.columns("others")


def test_writes_are_unseen_until_commit_and_undone_by_an_exception(database):
    def interrupted():
        with database.writing() as cursor:
            cursor.execute("INSERT INTO things (n) VALUES (1)")
            assert numbers(database) == []
            raise LookupError

    with pytest.raises(LookupError):
        interrupted()
    add(database, 2)
    assert numbers(database) == [2]


def test_a_failed_statement_quotes_no_value_and_leaves_the_database_usable(database):
    add(database, 987654321)
    with pytest.raises(StoreUnavailable) as failure:
        add(database, 987654321)
    assert "987654321" not in str(failure.value)
    add(database, 2)
    assert numbers(database) == [987654321, 2]


def test_a_snapshot_sees_one_moment_and_holds_up_no_writer(database):
    add(database, 1)
    with database.snapshot() as cursor:
        assert cursor.query("SELECT n FROM things") == [(1,)]
        add(database, 2)
        assert cursor.query("SELECT n FROM things") == [(1,)]
    assert numbers(database) == [1, 2]


def test_a_conditional_update_has_one_winner(database):
    def step(old):
        with database.writing() as cursor:
            return cursor.execute("UPDATE things SET n = n + 1 WHERE n = ?", old)

    add(database, 0)
    with ThreadPoolExecutor(6) as pool:
        for old in range(20):
            assert sum(pool.map(step, [old] * 6)) == 1
    assert numbers(database) == [20]
