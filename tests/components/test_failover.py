"""Two real nodes on a PostgreSQL primary with a synchronous standby."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from ska.common.addresses import free_port
from ska.errors import Refused, Unavailable
from tests.components.load import Load, retry
from tests.harness import Deployment, agree
from tests.harness.commands import refused
from tests.harness.services import Postgres, wait_for
from tests.server.support import log_of, monitor, tls_client

pytest.importorskip("psycopg", reason='psycopg is not installed: pip install ".[postgres]"')

from ska.server.store import postgres as store

NO_STANDBY = "synchronous standby does not confirm"
WAITING = "FROM pg_stat_activity WHERE wait_event = 'SyncRep'"


@contextmanager
def replicated(scratch, **options):
    with Postgres() as primary:
        url = primary.create_database()
        # SKA must override this, or a promotion would undo what it has acknowledged.
        primary.set("synchronous_commit", "local")
        primary.set("synchronous_standby_names", "*")
        with Postgres(primary=primary) as standby:
            both = url.replace(f":{primary.port}/", f":{primary.port},127.0.0.1:{standby.port}/")
            with Deployment(scratch, database=both, **options) as site:
                yield site.start(), primary, standby


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    metrics = f"127.0.0.1:{free_port()}"
    with replicated(tmp_path_factory.mktemp("site"), nodes=1, metrics=metrics) as parts:
        yield parts


@contextmanager
def away(database):
    database.stop()
    try:
        yield
    finally:
        database.start()


def problems(site):
    with tls_client(site) as client:
        answers = client.get("/health"), monitor(site, "/health")
    return [" ".join(each.json()["problems"]) for each in answers if each.status_code == 503]


def test_a_node_does_not_settle_on_the_standby(served):
    site, primary, _ = served
    device = site.enrol()
    with away(primary):
        found = problems(site)
        assert len(found) == 2
        assert all("Connection refused" in each and "read-only" in each for each in found)
        with pytest.raises(Unavailable, match="cannot reach its store"):
            device.rekey()
    retry(device.rekey)
    wait_for(lambda: not problems(site), "health to mend")


def test_a_missing_standby_fails_requests_and_health_and_is_logged(served):
    site, primary, standby = served
    device, other = site.enrol(), site.enrol()
    with away(standby), ThreadPoolExecutor() as pool:
        health = pool.submit(problems, site)
        with pytest.raises(Unavailable, match="cannot reach its store"):
            device.rekey()
        assert [NO_STANDBY in each for each in health.result()] == [True, True]
        assert any(NO_STANDBY in line["message"] for line in log_of(site.nodes[0]))
        assert any(NO_STANDBY in str(line.get("problems")) for line in log_of(site.nodes[0]))

        # Later writes are refused before they begin, so they use up none of its connections.
        waiting = primary.sql(f"SELECT pid {WAITING}")
        for _ in range(3):
            with pytest.raises(Unavailable, match="cannot reach its store"):
                other.rekey()
        assert NO_STANDBY in refused("revoke", other.name, "--dir", site.path)
        assert set(primary.sql(f"SELECT pid {WAITING}")) <= set(waiting)
        assert (other.name, "active") in site.statuses()
    for each in (device, other):
        retry(each.rekey)
    agree(device, other)
    wait_for(lambda: not problems(site), "health to mend")


def test_nothing_is_acknowledged_that_the_standby_lacks(tmp_path, monkeypatch):
    """A cancelled wait and a restart each show the primary's clients a commit that only it has."""
    with replicated(tmp_path) as (site, primary, standby):
        device, victim = site.enrol(), site.enrol()
        site.server.revoke(site.enrol("gone").name)
        standby.stop()
        with ThreadPoolExecutor() as pool:
            revoking = pool.submit(site.server.revoke, victim.name)
            wait_for(lambda: primary.sql(f"SELECT pg_cancel_backend(pid) {WAITING}"), "the commit")
            with pytest.raises(Unavailable, match=NO_STANDBY):
                revoking.result()
        assert (victim.name, "revoked") in site.statuses()

        monkeypatch.setattr(store, "COMMIT_SECONDS", 0.5)
        counter = "SELECT counter FROM devices WHERE name = ?", device.name
        [(before,)] = site.query(*counter)
        for attempt in (device.sync, device.sync, lambda: site.server.revoke(victim.name)):
            with pytest.raises(Unavailable, match=f"no answer|{NO_STANDBY}"):
                attempt()
            primary.restart()
            # Had the second sync been given the stored reply, it would have made another call.
            assert site.query(*counter) == [(before + 1,)]
        monkeypatch.undo()

        primary.kill()
        standby.start().sql("SELECT pg_promote()")
        assert ("gone", "revoked") in site.statuses()
        assert (victim.name, "active") in site.statuses()


def test_a_connection_to_a_host_that_turned_read_only_is_replaced(served):
    _, primary, standby = served
    url = standby.url.replace(f":{standby.port}/", f":{standby.port},127.0.0.1:{primary.port}/")
    with closing(store.Postgres(url)) as database:
        with database.reading() as cursor:
            assert cursor.query("SELECT pg_is_in_recovery()") == [(False,)]
            cursor.execute("SET default_transaction_read_only = on")
        with pytest.raises(Unavailable, match="read-only"), database.writing() as cursor:
            cursor.execute("CREATE TABLE things ()")
        with database.writing() as cursor:
            cursor.execute("CREATE TABLE things ()")


def test_a_failover_under_load_repeats_no_key_and_locks_no_device_out(tmp_path, keyfile):
    with replicated(tmp_path, nodes=2, kms=keyfile.config) as (site, primary, standby):
        victim, load = site.enrol(), Load(site)
        with load.running():
            load.advance()
            site.server.revoke(victim.name)
            primary.kill()
            standby.sql("SELECT pg_promote()")
            standby.set("synchronous_standby_names", "")
            load.advance()
            # The second node must have followed too.
            site.nodes[0].kill()
            load.advance()
        load.check()
        with pytest.raises(Refused, match="revoked"):
            victim.rekey()
        assert not {"halted", "caught up"} & {event for event, _ in site.events()}
