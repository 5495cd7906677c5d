"""Whoever can only write to the store can delete a row or put an old one back, and no more."""

import os
import shutil
import sqlite3
from contextlib import closing

import pytest

from ska.errors import KeyUnavailable, SkaError, StorageError, Unavailable
from ska.protocol.claims import WIREGUARD, Claim
from ska.protocol.shares import WrapKey
from ska.protocol.sync import Output
from ska.server import Server, restore, rotation
from ska.server.service import checks
from ska.server.service.upkeep import Upkeep
from ska.server.store import schema, tables
from ska.server.store.tables import DamagedRecord
from tests.fleet.support import DAY, back_up, keep_up
from tests.harness import agree
from tests.harness.commands import refused
from tests.server.support import bring_back, call, operate, reason

UNTAGGED = {("audit", "id"), ("audit", "hour"), ("audit", "times")}
IN_USE = {
    "storage_keys": "retired IS NULL",
    "wrap_keys": "retired IS NULL",
    "identities": "device IN (SELECT id FROM devices)",
}


def altered(value):
    if isinstance(value, bytes):
        return value[:-1] + bytes([value[-1] ^ 1]) if value else b"x"
    return value + "x" if isinstance(value, str) else (value or 0) + 1


def change(site, table, column, where="TRUE"):
    """Alter one cell, and return what puts it back."""
    [(old, tag), *_] = site.query(f"SELECT {column}, tag FROM {table} WHERE {where}")
    sql = f"UPDATE {table} SET {column} = ? WHERE tag = ?"
    site.execute(sql, new := altered(old), tag)
    return lambda: site.execute(sql, old, new if column == "tag" else tag)


def columns(site, table):
    return site.directory.store.database.columns(table)


def test_a_change_to_any_column_of_any_table_shows(site):
    alice, _ = site.enrol("alice"), site.enrol("bob")
    alice.session("bob")
    alice.claims([Claim(WIREGUARD, "alice", bytes(range(32)))], [])
    stale = site.open(shutil.copytree(alice.home, site.file()))
    alice.rekey()
    alice.sync({"bob": [Output("wireguard", "wg0", "up", "")]})
    assert reason(stale.sync) == "waiting"
    Upkeep(site.directory).run()
    site.server.group_allow("default", "other")
    # A notice is only a hint to look at other rows.
    assert {table.name for table in tables.ALL} == set(schema.TABLES) - {"notices"}

    def unsound(table):
        with site.directory.store.reading() as records:
            return sum(not each.sound for each in tables.Rows(records.session, table).survey())

    for table in tables.ALL:
        for column in columns(site, table.name):
            if (table.name, column) not in UNTAGGED:
                undo = change(site, table.name, column)
                assert unsound(table) == 1, (table.name, column)
                undo()
                assert unsound(table) == 0


def test_a_changed_device_is_not_served_listed_or_backed_up_and_harms_no_other(site):
    alice, bob = site.enrol("alice"), site.enrol("bob")
    key = alice.session()
    for column in columns(site, "devices"):
        undo = change(site, "devices", column, "name = 'alice'")
        assert site.statuses() == [("alice", "damaged"), ("bob", "active")], column
        with pytest.raises(DamagedRecord, match="record of alice"):
            back_up(site)
        for attempt in (alice.rekey, lambda: site.server.collect("alice", key.id)):
            with pytest.raises(SkaError):
                attempt()
        with pytest.raises(SkaError):
            bob.session("alice")
        bob.sync()
        undo()
    agree(bob, alice)


def test_a_device_can_be_revoked_or_restored_whichever_column_is_damaged(site):
    for number, column in enumerate(columns(site, "devices")):
        kept, gone = site.enrol(f"kept{number}"), site.enrol(f"gone{number}")
        file = back_up(site)
        for device in (kept, gone):
            change(site, "devices", column, f"name = '{device.name}'")
        site.server.revoke(gone.name)
        successor = site.enrol(gone.name)
        assert bring_back(site, file).damaged_records == 1, column
        assert restore.confirm(site.server) == [kept.name], column
        agree(kept, successor)
        assert reason(call, gone) == "revoked", column


@pytest.mark.parametrize(
    "table", ["ska_meta", "storage_keys", "wrap_keys", "identities", "decisions"]
)
def test_other_damage_stops_a_backup_and_a_restore_mends_it(site, table):
    alice, bob = site.enrol("alice"), site.enrol("bob")
    for column in columns(site, table):
        file = back_up(site)
        change(site, table, column, IN_USE.get(table, "TRUE"))
        with pytest.raises(SkaError, match="damaged"), Server.open(site.path):
            back_up(site)
        bring_back(site, file)
        restore.confirm(site.server)
        alice.rekey()
        agree(alice, bob)


def test_swapped_names_give_no_key_as_anothers(site):
    alice, _ = site.enrol("alice"), site.enrol("bob")
    key = alice.session()
    for old, new in (("alice", "x"), ("bob", "alice"), ("x", "bob")):
        site.execute("UPDATE devices SET name = ? WHERE name = ?", new, old)
    for name in ("alice", "bob"):
        with pytest.raises(DamagedRecord):
            site.server.collect(name, key.id)


def test_a_revoked_device_cannot_be_made_active(site):
    alice = site.enrol("alice")
    site.server.revoke("alice")
    site.execute("UPDATE devices SET status = 'active'")
    assert site.statuses() == [("alice", "damaged")]
    with pytest.raises(DamagedRecord):
        call(alice)


def test_a_link_put_back_with_a_later_expiry_gives_no_key_twice(site):
    key = site.enrol("alice").session()
    [row] = site.query("SELECT * FROM links")
    site.server.collect("alice", key.id)
    keep_up(site, 5 * DAY, step=DAY)
    site.execute(f"INSERT INTO links VALUES ({tables.marks(row)})", *row)
    site.execute("UPDATE links SET expires = expires + 1000000")
    with pytest.raises(DamagedRecord):
        site.server.collect("alice", key.id)


def test_a_changed_offer_is_not_handed_out_and_its_collector_goes_on(site):
    alice, bob = site.enrol("alice"), site.enrol("bob")
    key = alice.session("bob")
    for column in columns(site, "links"):
        undo = change(site, "links", column, "LENGTH(collector) > 0")
        with pytest.raises((KeyUnavailable, Unavailable)):
            bob.collect("alice", key.id)
        call(bob)
        undo()
    assert bob.collect("alice", key.id).reveal() == key.reveal()


def test_a_changed_event_shows_as_damaged(site):
    site.invite("alice")
    site.execute("UPDATE audit SET device = 'bob' WHERE device = 'alice'")
    assert site.events() == [("initialised", ""), ("damaged event", "")]


@pytest.mark.parametrize("table", ["wrap_keys", "storage_keys"])
def test_a_planted_retired_key_destroys_no_live_one(site, table):
    alice = site.enrol("alice")
    live = site.query(
        "SELECT handle, tag FROM storage_keys UNION SELECT handle, tag FROM wrap_keys"
    )
    for number, (handle, tag) in enumerate(live, 1):
        public = os.urandom(32)
        row = {
            "wrap_keys": (WrapKey("X25519", public).id, "X25519", handle, 1, public, tag),
            "storage_keys": (-number, handle, b"", 1, tag),
        }[table]
        site.execute(f"INSERT INTO {table} VALUES ({tables.marks(row)})", *row)
    with pytest.raises(DamagedRecord, match="planted"):
        keep_up(site, 2 * DAY, step=DAY)
    site.configure()
    alice.rekey()
    rotation.rotate(site.server)
    keep_up(site, 2 * DAY, step=DAY)
    checks.check_vault(site.directory)


def test_a_store_set_back_to_format_1_has_no_forgery_migrated(site):
    alice, bob = site.enrol("alice", groups="a"), site.enrol("bob", groups="b")
    file = back_up(site)
    site.execute("UPDATE devices SET group_names = 'a'")
    site.execute("UPDATE ska_meta SET format = 1")
    site.execute("ALTER TABLE devices RENAME last_request TO request_digest")
    site.execute("ALTER TABLE devices RENAME last_reply TO reply")
    for table in tables.ALL:
        site.execute(f"ALTER TABLE {table.name} DROP COLUMN tag")
    assert "gone back to an older format" in refused("devices", "--dir", site.path)
    assert bring_back(site, file).active == 0
    site.configure()
    restore.confirm(site.server)
    assert reason(alice.session, "bob") == "unknown peer"
    call(bob)


def test_a_store_that_only_claims_format_1_is_restored_or_explained(site):
    site.enrol("alice")
    file = back_up(site)
    site.execute("UPDATE ska_meta SET format = 1")
    assert bring_back(site, file).active == 1
    site.execute("UPDATE ska_meta SET format = 1, tag = deployment")
    with pytest.raises(StorageError, match="columns of format 1"):
        bring_back(site, file)


DECISIONS = {
    "invite": lambda site: site.invite("new"),
    "enrol": lambda site: site.enrol("new"),
    "revoke": lambda site: site.server.revoke("alice"),
    "rotate": lambda site: rotation.rotate(site.server),
    "restore": lambda site: bring_back(site, back_up(site)),
    "collect": lambda site: site.agree_with_server(site.open(site.scratch / "alice")),
}


def without_journal(site):
    """What the store holds if its journal is lost now."""
    copy = shutil.copy(site.path / "store/store.sqlite", site.file())
    with closing(sqlite3.connect(copy)) as store:
        return {table: sorted(store.execute(f"SELECT * FROM {table}")) for table in schema.TABLES}


@pytest.mark.parametrize("decision", DECISIONS)
def test_no_decision_lives_only_in_the_journal(plain, decision):
    plain.enrol("alice", home=plain.scratch / "alice")
    before = plain.dump()
    DECISIONS[decision](plain)
    assert without_journal(plain) == plain.dump() != before


def test_a_rekey_does_not_live_only_in_the_journal(plain):
    alice = plain.enrol("alice")
    before = plain.dump()["identities"]
    alice.rekey()
    assert without_journal(plain)["identities"] == plain.dump()["identities"] != before


def test_a_confirmation_does_not_live_only_in_the_journal(plain):
    plain.enrol("alice")
    file = back_up(plain)
    plain.execute("DELETE FROM devices")
    bring_back(plain, file)
    assert restore.confirm(plain.server) == ["alice"]
    assert without_journal(plain) == plain.dump()


@pytest.mark.parametrize("end", ["kill", "stop"])
def test_a_revocation_outlasts_a_damaged_journal(deploy, end):
    site = deploy(nodes=1).start()
    alice, bob = site.enrol("alice"), site.enrol("bob")
    site.server.close()
    operate(site, "revoke", "alice")
    call(bob)
    getattr(site.nodes[0], end)()
    journal = site.path / "store/store.sqlite-wal"
    journal.write_bytes(bytes(8) + journal.read_bytes()[8:] if end == "kill" else b"")
    site.start()
    assert reason(call, alice) == "revoked"
    call(bob)
