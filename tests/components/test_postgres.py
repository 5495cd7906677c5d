"""What is particular to PostgreSQL."""

import sys
from contextlib import closing

import pytest

from ska.errors import ConfigError
from ska.server.store.database import StoreUnavailable
from tests.harness.commands import ska
from tests.harness.services import free_port

pytest.importorskip("psycopg", reason='psycopg is not installed: pip install ".[postgres]"')

from ska.server.store.postgres import Postgres, read_url


def init(folder, url):
    return ska("init", "--dir", folder, "--url", "https://localhost:8443", "--database", url)


def test_commits_are_durable_and_races_settle_whatever_the_servers_defaults(postgres):
    lax = "-c synchronous_commit=off -c default_transaction_isolation=serializable"
    url = f"{postgres.url}?options={lax.replace(' ', '%20').replace('=', '%3D')}"
    with closing(Postgres(url)) as database, database.writing() as cursor:
        assert cursor.query("SHOW synchronous_commit") == [("on",)]
        assert cursor.query("SHOW transaction_isolation") == [("read committed",)]


def test_a_connection_is_kept_and_silently_replaced_once_cut(postgres):
    def backend():
        with database.reading() as cursor:
            return cursor.query("SELECT pg_backend_pid()")[0][0]

    with closing(Postgres(postgres.url)) as database, closing(Postgres(postgres.url)) as admin:
        first = backend()
        assert backend() == first
        with admin.reading() as cursor:
            assert cursor.query("SELECT pg_terminate_backend(?, 60000)", first) == [(True,)]
        assert backend() != first


def test_a_transaction_that_is_cut_fails_and_leaves_nothing(postgres):
    url = postgres.create_database()

    def cut_before_commit():
        with database.writing() as cursor, admin.reading() as other:
            cursor.execute("CREATE TABLE things (n BIGINT)")
            [(backend,)] = cursor.query("SELECT pg_backend_pid()")
            other.query("SELECT pg_terminate_backend(?, 60000)", backend)

    with closing(Postgres(url)) as database, closing(Postgres(url)) as admin:
        with pytest.raises(StoreUnavailable):
            cut_before_commit()
        assert not database.columns("things")


@pytest.mark.parametrize(
    ("url", "sslmode"),
    [
        ("postgresql://ska@db.example.org/ska", "verify-full"),
        ("postgresql://localhost,db.example.org/ska", "verify-full"),
        ("postgresql://127.0.0.1.example.org/ska", "verify-full"),
        ("postgresql://db.example.org/ska?sslmode=disable", "disable"),
        ("postgresql://127.0.0.1/ska", None),
        ("postgres://[::1]:5433/ska", None),
        ("postgresql:///ska?host=/run/postgresql", None),
    ],
)
def test_another_machine_must_prove_its_name(monkeypatch, url, sslmode):
    monkeypatch.delenv("PGSSLMODE", raising=False)
    assert read_url(url).get("sslmode") == sslmode


@pytest.mark.parametrize("password", ["a@hunter2", "a/hunter2", "%zzhunter2", "a hunter2%", "%ff"])
def test_a_misspelt_url_is_explained_without_its_password(password):
    with pytest.raises(ConfigError, match="%40") as failure:
        read_url(f"postgresql://ska:{password}@127.0.0.1/ska")
    assert "hunter2" not in str(failure.value)


def test_init_explains_a_database_that_it_cannot_use_and_can_be_run_again(postgres, tmp_path):
    url = postgres.create_database()
    for bad, cause in [
        (url.replace(postgres.password, "hunter2"), "password authentication failed"),
        (url + "_missing", "does not exist"),
        (url.replace(f":{postgres.port}/", f":{free_port()}/"), "Connection refused"),
    ]:
        result = init(tmp_path / "first", bad)
        assert (result.returncode, result.stderr.count("\n")) == (1, 1)
        assert cause in result.stderr
        assert "hunter2" not in result.stderr
        assert postgres.password not in result.stderr
    assert init(tmp_path / "first", url).returncode == 0
    assert "already holds a key server" in init(tmp_path / "second", url).stderr


def test_without_psycopg_the_message_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    monkeypatch.delitem(sys.modules, "ska.server.store.postgres")
    with pytest.raises(ConfigError, match=r"\.\[postgres\]"):
        __import__("ska.server.store.postgres")
