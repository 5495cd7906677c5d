"""What is particular to PostgreSQL."""

import os
import sys
from contextlib import closing
from urllib.parse import quote

import pytest

from ska.common.pki import CertificateAuthority
from ska.errors import ConfigError
from ska.server.store.database import StoreUnavailable
from tests.harness import agree, services
from tests.harness.commands import ska
from tests.harness.services import free_port

pytest.importorskip("psycopg", reason='psycopg is not installed: pip install ".[postgres]"')

from ska.server.store import postgres as store
from ska.server.store.libpq import complete, read_url
from ska.server.store.postgres import Postgres


def init(folder, url):
    return ska("init", "--dir", folder, "--url", "https://localhost:8443", "--database", url)


@pytest.mark.parametrize("lax", ["off", "local", "remote_write", "remote_apply"])
def test_commits_are_durable_and_races_settle_whatever_the_servers_defaults(postgres, lax):
    options = f"-c synchronous_commit={lax} -c default_transaction_isolation=serializable"
    url = f"{postgres.url}?options={quote(options + ' -c statement_timeout=1min')}"
    with closing(Postgres(url)) as database, database.writing() as cursor:
        assert cursor.query("SHOW synchronous_commit") == [(lax if "apply" in lax else "on",)]
        assert cursor.query("SHOW transaction_isolation") == [("read committed",)]
        assert cursor.query("SHOW statement_timeout") == [("0",)]


@pytest.mark.parametrize("encoding", ["SQL_ASCII", "LATIN1", "EUC_JP"])
def test_a_database_in_another_encoding_works(deploy, postgres, monkeypatch, encoding):
    monkeypatch.setenv("PGCLIENTENCODING", "SQL_ASCII")
    site = deploy(database=postgres.create_database(f"ENCODING {encoding} TEMPLATE template0"))
    agree(site.enrol(), site.enrol())
    assert site.query("SELECT ?::text", "±") == [("±",)]
    if encoding == "LATIN1":
        with pytest.raises(StoreUnavailable, match="move to a database in UTF8"):
            site.query("SELECT ?::text", "鍵")


@pytest.fixture(scope="module")
def own():
    """A cluster to disturb. Its certificate is from `ca.pem` in its directory."""
    with services.Postgres() as running:
        ca, credential = CertificateAuthority.create("test"), running.directory / "server.pem"
        (running.directory / "ca.pem").write_bytes(ca.certificate)
        credential.write_bytes(ca.credential("database", ["127.0.0.1"]).reveal())
        credential.chmod(0o600)
        os.chown(credential, running.directory.stat().st_uid, -1)
        for name in ("ssl_cert_file", "ssl_key_file"):
            running.set(name, str(credential))
        running.set("ssl", "on")
        yield running


def test_a_reload_of_the_servers_settings_weakens_no_open_session(own):
    with closing(Postgres(own.url)) as database, database.reading() as cursor:
        own.set("synchronous_commit", "off")
        assert cursor.query("SHOW synchronous_commit") == [("on",)]


def test_a_server_that_does_not_sync_its_disk_is_refused(own):
    with closing(Postgres(own.url)) as database:
        own.set("fsync", "off")
        try:
            with pytest.raises(StoreUnavailable, match="set fsync = on"):
                database.columns("pg_am")
        finally:
            own.set("fsync", "on")
        assert database.columns("pg_am")


def test_a_frozen_server_is_given_up_and_then_used_again(own, monkeypatch):
    with closing(Postgres(own.url)) as database:
        assert database.columns("pg_am")
        with own.frozen(), monkeypatch.context() as patch:
            patch.setattr(store, "ANSWER_SECONDS", 0.3)
            with pytest.raises(StoreUnavailable, match=r"no answer in 0\.3 s"):
                database.columns("pg_am")
        assert database.columns("pg_am")


# 127.1 is the loopback address too, in a form that SKA takes for another machine's.
@pytest.mark.parametrize(
    ("query", "variables"),
    [
        ("service=far", {}),
        ("service=far", {"PGHOST": "localhost"}),
        ("service=hidden", {}),
        ("", {"PGSERVICE": "far"}),
        ("", {"PGHOST": "127.1"}),
        ("", {"PGHOST": "127.1", "PGREQUIRESSL": "1"}),
        ("host=127.0.0.1", {"PGHOSTADDR": "127.1"}),
    ],
)
def test_the_name_is_checked_wherever_the_host_comes_from(
    own, monkeypatch, tmp_path, query, variables
):
    (tmp_path / "services").write_text(
        "[far]\nhost=127.1\n[hidden]\nhost=127.0.0.1\nhostaddr=127.1\n"
        "[lax]\nhost=127.1\nsslmode=disable\n"
    )
    (tmp_path / "other.pem").write_bytes(CertificateAuthority.create("other").certificate)
    for name, value in (variables | {"PGSERVICEFILE": tmp_path / "services"}).items():
        monkeypatch.setenv(name, str(value))

    def is_encrypted(query, ca):
        url = f"postgresql://ska:{own.password}@/postgres?port={own.port}&sslrootcert={ca}&{query}"
        with closing(Postgres(url.rstrip("&"))) as database, database.reading() as cursor:
            return cursor.query("SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()")[0][0]

    assert is_encrypted(query, own.directory / "ca.pem")
    with pytest.raises(StoreUnavailable, match="certificate verify failed"):
        is_encrypted(query, tmp_path / "other.pem")
    # With no CA at all, libpq's own default would check nothing.
    with pytest.raises(StoreUnavailable, match="root certificate file"):
        is_encrypted(query, tmp_path / "absent.pem")
    if "PGREQUIRESSL" not in variables:
        assert not is_encrypted("service=lax", tmp_path / "absent.pem")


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
        ("postgresql://127.0.0.999/ska", "verify-full"),
        ("postgresql://db.example.org,localhost/ska?hostaddr=,127.0.0.1", "verify-full"),
        ("postgresql://db.example.org/ska?sslmode=disable", "disable"),
        ("postgresql://127.0.0.1/ska", None),
        ("postgres://[::1]:5433/ska", None),
        ("postgresql:///ska?host=/run/postgresql", None),
    ],
)
def test_another_machine_must_prove_its_name(monkeypatch, url, sslmode):
    monkeypatch.delenv("PGSSLMODE", raising=False)
    assert complete(read_url(url)).get("sslmode") == sslmode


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
