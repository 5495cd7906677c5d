"""A migration is atomic, survives `kill -9`, and vouches for no row that contradicts itself."""

import itertools
import json
import os
import re
import shutil

import pytest

from ska.errors import SkaError
from ska.protocol.shares import WrapKey
from ska.server import backup, restore
from ska.server.service.upkeep import Upkeep
from ska.server.store import schema
from ska.server.store.tables import DamagedRecord
from ska.server.vault import embedded
from tests.fleet.support import DAY
from tests.formats.stored import FIXTURES, Stored
from tests.harness import agree, killing

STATUSES = {"alice": "active", "bob": "active", "carol": "invited", "dave": "revoked"}
OLD_TABLES = "ska_meta", "storage_keys", "wrap_keys", "devices", "identities", "links", "audit"
CHANGES = "SELECT id, name, status, secrets FROM devices ORDER BY id"


@pytest.fixture(params=FIXTURES[:-1], ids=lambda path: path.name)
def stored(request, tmp_path):
    """Today's format has nothing to migrate."""
    return Stored(request.param, tmp_path / "stored")


@pytest.fixture(params=["sqlite", "postgres"])
def fresh(request, tmp_path):
    """Make another copy of what 0.1 stored, whose rows have no tags."""
    numbers = itertools.count()

    def make():
        stored = Stored(FIXTURES[0], tmp_path / str(next(numbers)))
        if request.param == "postgres":
            stored.move_to_postgres(request.getfixturevalue("postgres").create_database())
        return stored

    return make


def definitions(server):
    """PostgreSQL's own names for keys may carry a number."""
    queries = ["SELECT name, sql FROM sqlite_master"]
    if server.config.database:
        queries = [
            "SELECT indexdef FROM pg_indexes WHERE schemaname = 'public'",
            "SELECT concat_ws(' ', table_name, ordinal_position, column_name, data_type,"
            " is_nullable, is_identity) FROM information_schema.columns"
            " WHERE table_schema = 'public'",
        ]
    with server.directory.store.database.reading() as cursor:
        rows = [row for sql in queries for row in cursor.query(sql)]
    return sorted(re.sub(r"_pkey\d*", "_pkey", str(row)) for row in rows)


def test_a_migrated_store_is_like_a_new_one_and_loses_no_row(on_either, deploy):
    stored, new = (
        on_either,
        deploy("embedded-postgres" if on_either.database else "embedded-sqlite"),
    )
    events = stored.sql("SELECT at, event, device, detail, times FROM audit ORDER BY id")
    with stored.server() as server:
        assert definitions(server) == definitions(new.server)
        assert [event[:5] for event in server.audit()] == events
        Upkeep(server.directory).run()
        assert backup.write(server, stored.folder / "new.backup").devices == 4
    assert stored.statuses() == STATUSES
    assert json.loads((stored.path / embedded.FILE).read_text())["format"] == embedded.FORMAT


def test_a_killed_migration_leaves_the_old_store_or_the_new(fresh):
    formats = set()
    for step in itertools.count(1, 9):
        stored = fresh()
        before = stored.sql(CHANGES)
        if not killing.was_killed("devices", "--dir", stored.path, step=step):
            break
        formats.update(*stored.sql("SELECT format FROM ska_meta"))
        assert stored.sql(CHANGES) == before
        assert stored.statuses() == STATUSES
        stored.check_keys()
    assert formats == {1, schema.FORMAT}


def test_a_killed_migration_of_a_home_loses_nothing(stored, tmp_path):
    for step in itertools.count(1):
        copy = Stored(stored.folder, tmp_path / str(step))
        # This command reads no clock, by which the links would have expired.
        run = killing.start("session", "--home", copy.folder / "bob", "--bits", "0", step=step)
        run.join()
        copy.check_keys()
        copy.device("bob").rekey()
        if run.exitcode > 0:
            break
    assert step > 5


def test_several_at_once_migrate_once(fresh):
    for _ in range(4):
        stored = fresh()
        runs = [killing.start("devices", "--dir", stored.path) for _ in range(4)]
        assert [run.join() or run.exitcode for run in runs] == [0] * 4
        assert stored.statuses() == STATUSES
        stored.check_keys()


def test_a_server_of_the_old_format_can_neither_serve_nor_add_a_row(fresh):
    stored = fresh()
    statements = [
        "SELECT request_digest, reply FROM devices",
        "UPDATE devices SET counter = counter, request_digest = request_digest",
        "INSERT INTO audit (at, event, device, detail, times) VALUES (1, 'x', '', '', 1)",
    ]
    for statement in statements:
        stored.sql(statement)
    stored.statuses()
    for statement in statements:
        with pytest.raises(Exception, match=r"(?i)request_digest|not.null"):
            stored.sql(statement)


def test_a_key_planted_before_the_migration_destroys_no_live_one(fresh):
    stored = fresh()
    live = stored.sql("SELECT handle FROM storage_keys UNION SELECT handle FROM wrap_keys")
    for number, (handle,) in enumerate(live):
        key = WrapKey("X25519", os.urandom(32))
        stored.sql(
            "INSERT INTO wrap_keys VALUES (?, ?, ?, 1, ?)", key.id, key.kem, handle, key.public
        )
        stored.sql("INSERT INTO storage_keys VALUES (?, ?, ?, 1)", -number, handle, b"")
    stored.check_keys()
    with stored.server() as server:
        upkeep = Upkeep(server.directory)
        for _ in range(3):
            with pytest.raises(DamagedRecord, match="planted"):
                upkeep.run()
            stored.clock.advance(DAY)
    stored.enrol("carol")


@pytest.mark.parametrize(
    "forgery",
    [
        "UPDATE devices SET name = 'eve' WHERE name = 'alice'",
        "UPDATE devices SET terms = (SELECT terms FROM devices WHERE name = 'bob')"
        " WHERE name = 'alice'",
        "UPDATE devices SET terms = SUBSTR(terms, 2) WHERE name = 'alice'",
        "UPDATE devices SET status = 'activ' WHERE name = 'alice'",
        "UPDATE identities SET identity = (SELECT identity FROM identities JOIN devices"
        " ON id = device WHERE name = 'bob')",
    ],
)
def test_a_row_that_contradicts_itself_stays_damaged_until_a_restore(fresh, forgery):
    stored = fresh()
    stored.sql(forgery)
    with stored.server() as server:
        with pytest.raises(DamagedRecord):
            backup.write(server, stored.folder / "new.backup")
        restore.restore(stored.path, stored.backup, clock=stored.clock)
        assert restore.confirm(server) == ["alice"]
    agree(stored.device("alice"), stored.device("bob"))


@pytest.mark.parametrize("damaged", ["ca.key", "store"])
def test_nothing_is_migrated_under_the_wrong_key(fresh, deploy, damaged):
    stored = fresh()
    if damaged == "store":
        stored.sql("UPDATE ska_meta SET deployment = ?", bytes(16))
    else:
        shutil.copy(deploy().path / damaged, stored.path)
    with pytest.raises(SkaError, match=r"ca\.key|another key server"):
        stored.server()
    assert stored.sql("SELECT format FROM ska_meta") == [(1,)]


@pytest.mark.parametrize("table", OLD_TABLES)
def test_an_old_store_that_lost_a_table_is_restored(fresh, table):
    stored = fresh()
    stored.sql(f"DROP TABLE {table}")
    restore.restore(stored.path, stored.backup, clock=stored.clock)
    with stored.server() as server:
        restore.confirm(server)
    assert stored.statuses() == STATUSES | {"carol": "revoked"}
    stored.device("alice").rekey()


def test_an_old_store_with_any_page_damaged_is_restored(stored, tmp_path):
    stored.sql("UPDATE devices SET status = 'revoked' WHERE name = 'bob'")
    sound, kept = stored.store.read_bytes(), 0
    pages = range(0, len(sound), 4096)
    for start in pages:
        copy = Stored(stored.folder, tmp_path / str(start))
        copy.store.write_bytes(sound[:start] + b"\xff" * 4096 + sound[start + 4096 :])
        restore.restore(copy.path, copy.backup, clock=copy.clock)
        statuses = copy.statuses()
        assert statuses["bob"] in ("revoked", "suspended")
        kept += statuses["bob"] == "revoked"
        with copy.server() as server:
            restore.confirm(server)
        copy.device("alice").rekey()
    assert kept > len(pages) * 0.75


def test_an_upgraded_server_keeps_its_link_lifetime(deploy, tmp_path):
    with Stored(FIXTURES[0], tmp_path / "old").server() as server:
        assert server.config.link_lifetime == 3600 < deploy().server.config.link_lifetime
