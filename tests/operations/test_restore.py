import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from ska.errors import (
    AuthenticationFailed,
    InputError,
    KeyUnavailable,
    Refused,
    SkaError,
    StorageError,
)
from ska.protocol.crypto.secret import Secret
from ska.server import Server, backup, restore, rotation
from ska.server.admin import merging
from ska.server.store import tables
from tests.harness.services import wait_for
from tests.operations.support import agree, call, configure


def reason(action, *arguments):
    with pytest.raises(Refused) as refusal:
        action(*arguments)
    return refusal.value.reason


def events(site):
    return [(event.event, event.device) for event in site.server.audit()]


def test_sound_store_keeps_every_revocation_and_newer_chain(site):
    caller, rekeyed, revoked = (site.enrol(name) for name in ("caller", "rekeyed", "revoked"))
    old_copy = shutil.copytree(rekeyed.home, site.file())
    file = site.backup()
    agree(caller, rekeyed)
    rekeyed.rekey()
    call(rekeyed)
    site.server.revoke("revoked")
    late, successor = site.enrol("late"), site.enrol("revoked")
    logged = events(site)

    restored = site.restore(file)

    assert (restored.active, restored.suspended, restored.revoked) == (4, 0, 1)
    assert events(site) == [*logged, ("restored", "")]
    agree(late, caller)
    agree(rekeyed, successor)
    assert reason(call, revoked) == "revoked"
    with pytest.raises(AuthenticationFailed):
        call(type(rekeyed).open(old_copy))


def test_invites_offers_and_links_to_the_server_are_voided(site):
    alice, bob = site.enrol("alice"), site.enrol("bob")
    earlier, with_server, with_bob = site.invite("earlier"), alice.session(), alice.session("bob")
    file = site.backup()
    site.server.collect("alice", with_server.id)
    later = site.invite("later")

    restored = site.restore(file)

    assert (restored.invites_voided, restored.links_voided) == (2, 3)
    assert reason(site.use, earlier) == reason(site.use, later) == "revoked"
    with pytest.raises(KeyUnavailable):
        site.server.collect("alice", with_server.id)
    with pytest.raises(KeyUnavailable):
        bob.collect("alice", with_bob.id)
    alice.rekey()
    agree(alice, bob)
    agree(site.enrol("later"), alice)


def test_lost_store_suspends_until_confirmed(site, monkeypatch):
    monkeypatch.setattr(tables, "PAGE", 2)
    names = ("caller", "gone", "rekeyed", "revoked")
    caller, gone, rekeyed, revoked = map(site.enrol, names)
    site.server.revoke("gone")
    invite, logged = site.invite("late"), events(site)
    file = site.backup()
    for _ in range(5):
        call(caller)
    rekeyed.rekey()
    late = site.use(invite)
    site.server.revoke("revoked")
    site.lose_store()

    assert site.restore(file).suspended == 3

    assert events(site) == [*logged, ("invite voided", "late"), ("restored", "")]
    assert reason(call, caller) == reason(call, revoked) == "suspended"
    assert reason(call, gone) == reason(site.use, invite) == "revoked"
    site.server.revoke("revoked")
    with pytest.raises(InputError, match="revoked is not suspended"):
        restore.confirm(site.server, ["caller", "revoked"])
    assert site.restore(file).suspended == 2
    assert restore.confirm(site.server, ["Caller"]) == ["caller"]
    assert restore.confirm(site.server) == ["rekeyed"]
    agree(caller, site.enrol("late"))
    assert reason(call, revoked) == "revoked"
    for device in (rekeyed, late):
        with pytest.raises(AuthenticationFailed):
            call(device)


def test_store_that_is_older_than_the_backup_gets_its_decisions(site):
    rekeyed, replaced = site.enrol("rekeyed"), site.enrol("replaced")
    older = site.backup()
    rekeyed.rekey()
    site.server.revoke("replaced")
    successor, logged = site.enrol("replaced"), events(site)
    newer = site.backup()
    site.lose_store()
    site.restore(older)
    restore.confirm(site.server)

    assert site.restore(newer)[1:4] == (0, 2, 1)

    restore.confirm(site.server)
    agree(rekeyed, successor)
    assert reason(call, replaced) == "revoked"
    assert sorted(each for each in events(site) if each in logged) == sorted(logged)


def test_damaged_records_are_set_aside_and_their_revocations_kept(site):
    sound, damaged, revoked, deleted = map(site.enrol, ("sound", "damaged", "revoked", "deleted"))
    file = site.backup()
    site.server.revoke("revoked")
    site.execute("DELETE FROM audit WHERE event = 'revoked'")
    site.server.revoke("deleted")
    site.execute("UPDATE devices SET secrets = ? WHERE name IN ('damaged', 'revoked')", bytes(99))
    site.execute("DELETE FROM devices WHERE name = 'deleted'")

    assert site.restore(file).damaged_records == 2

    assert site.query(f"SELECT secrets FROM {merging.DAMAGED_TABLE}") == [(bytes(99),)] * 2
    call(sound)
    assert reason(call, damaged) == "suspended"
    assert reason(call, revoked) == reason(call, deleted) == "revoked"


@pytest.mark.parametrize("lost", [False, True])
def test_restore_does_not_bring_back_rotated_keys(site, lost):
    alice, bob = site.enrol("alice"), site.enrol("bob")
    file = site.backup()
    current = "SELECT handle FROM {} WHERE retired IS NULL"
    sql = f"{current.format('wrap_keys')} UNION {current.format('storage_keys')}"
    old = set(site.query(sql))
    rotation.rotate(site.server)
    if lost:
        site.lose_store()
    site.restore(file)
    restore.confirm(site.server)
    assert len(set(site.query(sql)) - old) == 3
    alice.rekey()
    # A worker that has seen keys of the lost store must not confuse them with the new ones.
    with Server.open(site.path) as fresh, fresh.store.reading() as records:
        assert records.named("alice").counter == 2
    agree(alice, bob)


def test_vault_from_before_a_rotation_still_keeps_revocations(plain):
    alice, bob = plain.enrol("alice"), plain.enrol("bob")
    file, vault = plain.backup(), (plain.path / "vault.json").read_bytes()
    rotation.rotate(plain.server)
    plain.server.revoke("bob")
    (plain.path / "vault.json").write_bytes(vault)
    plain.restore(file)
    assert (reason(call, alice), reason(call, bob)) == ("suspended", "revoked")
    restore.confirm(plain.server)
    alice.rekey()


def test_failed_restore_changes_nothing(site, monkeypatch):
    alice = site.enrol("alice")
    file = site.backup()
    site.invite("bob")
    before, run = site.dump(), merging.Merge.run

    def fail_at_the_end(merge):
        run(merge)
        raise StorageError("the disk is full")

    monkeypatch.setattr(merging.Merge, "run", fail_at_the_end)
    with pytest.raises(StorageError, match="full"):
        site.restore(file)
    assert site.dump() == before
    alice.rekey()


def test_backup_or_store_of_another_server_is_refused(make_site):
    ours, theirs = make_site("embedded-postgres"), make_site("embedded-postgres")
    own, foreign, before = ours.backup(), theirs.backup(), theirs.dump()
    ours.lose_store()
    with pytest.raises(InputError, match="backup of another key server"):
        ours.restore(foreign)
    vault = (ours.path / "vault.json").read_bytes()
    configure(ours.path, database=theirs.server.config.database)
    with pytest.raises(StorageError, match="belongs to another key server"):
        ours.restore(own)
    assert (theirs.dump(), (ours.path / "vault.json").read_bytes()) == (before, vault)


def test_store_of_a_later_format_is_left_alone(site):
    file = site.backup()
    site.execute("UPDATE ska_meta SET format = 2")
    with pytest.raises(StorageError, match="update SKA"):
        site.restore(file)


def test_backup_moves_a_server_to_postgres_and_back(plain, postgres, connect):
    alice, bob = plain.enrol("alice"), plain.enrol("bob")
    for database in (postgres.create_database(), None):
        file, logged = plain.backup(), events(plain)
        plain.lose_store()
        plain.server.close()
        configure(plain.path, database=database)
        plain.restore(file)
        plain.server = Server.open(plain.path)
        assert restore.confirm(connect(plain).server) == ["alice", "bob"]
        assert events(plain)[: len(logged)] == logged
        alice.rekey()
        agree(alice, bob)


def test_restore_by_root_leaves_its_files_to_the_servers_user(plain):
    if os.geteuid():
        pytest.skip("only root can write to another user's directory")
    file = plain.backup()
    plain.lose_store()
    for path in (plain.path, *plain.path.iterdir()):
        os.chown(path, 1234, 1234)
    plain.restore(file)
    assert {path.stat().st_uid for path in plain.path.rglob("*")} == {1234}


def damage_page_of(file, name):
    data = bytearray(file.read_bytes())
    with closing(sqlite3.connect(file)) as connection:
        [(size,)] = connection.execute("PRAGMA page_size")
    start = data.index(name.encode() + b"active") // size * size
    data[start : start + size] = b"\xff" * size
    return data


DAMAGE = {
    "page": lambda file: damage_page_of(file, "d20"),
    "tail": lambda file: file.read_bytes()[:-8192],
    "header": lambda file: bytes(100) + file.read_bytes()[100:],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_corrupt_sqlite_is_salvaged_and_set_aside(plain, connect, damage):
    devices = [plain.enrol(f"d{number:02}") for number in range(40)]
    file = plain.backup()
    plain.server.revoke("d00")
    plain.server.revoke("d33")
    devices[1].rekey()
    plain.server.close()
    store = plain.path / "store/store.sqlite"
    store.write_bytes(damaged := DAMAGE[damage](store))

    restored = plain.restore(file)

    assert Path(restored.set_aside, store.name).read_bytes() == damaged
    plain.server = Server.open(plain.path)
    statuses = dict(connect(plain).statuses())
    assert len(statuses) == 40
    if damage == "header":
        assert set(statuses.values()) == {"suspended"}
    else:
        assert (statuses["d00"], statuses["d33"]) == ("revoked", "revoked")
        assert 0 < restored.suspended < 10
        call(devices[1])
    restore.confirm(plain.server)
    agree(devices[20], devices[39])


@pytest.mark.parametrize("kind", ["cosmian-sqlite", "embedded-postgres"])
def test_commands_on_a_running_server(make_site, kind):
    site = make_site(kind)
    with site.process(workers=2):
        alice, bob, carol = map(site.enrol, ("alice", "bob", "carol"))
        file = site.ska("backup", "-o", f"{site.scratch}/backups/")["file"]
        agree(alice, bob)
        carol.rekey()
        assert site.ska("restore", "--check", file)["devices"] == 3
        assert site.ska("restore", file)["active"] == 3
        call(carol)

        site.lose_store()
        with pytest.raises(SkaError, match="cannot reach its store"):
            call(alice)
        assert site.ska("restore", file)["suspended"] == 3
        with pytest.raises(Refused, match="ska confirm"):
            call(alice)
        assert "either names or --all" in site.ska("confirm", status=2)
        assert len(site.ska("confirm", "--all")) == 3
        agree(bob, alice)
        agree(site.enrol("dave"), alice)
        with pytest.raises(AuthenticationFailed, match="new invite"):
            call(carol)


def test_running_server_leaves_a_corrupt_store_for_the_restored_one(make_site):
    site = make_site()
    alice_invite = site.invite("alice")
    site.server.close()
    with site.process():
        site.server = Server.open(site.path)
        alice = site.use(alice_invite)
        file = site.backup()
        store = site.path / "store/store.sqlite"
        wait_for(lambda: not site.query("PRAGMA wal_checkpoint(TRUNCATE)")[0][0], "a checkpoint")
        store.write_bytes(b"garbage" * 10_000)
        assert site.ska("restore", file)["set_aside"]
        site.ska("confirm", "alice")
        alice.rekey()
        key = alice.session()
        with Server.open(site.path) as fresh:
            assert fresh.collect("alice", key.id).reveal() == key.reveal()


def test_a_later_chain_wins_over_a_higher_counter(site):
    owner = site.enrol("owner")
    thief = type(owner).open(shutil.copytree(owner.home, site.file()))
    before = site.backup()
    owner.rekey()
    after = site.backup()
    site.lose_store()
    site.restore(before)
    restore.confirm(site.server)
    for _ in range(5):
        call(thief)

    site.restore(after)
    restore.confirm(site.server)

    assert reason(call, thief) == "cloned"
    call(owner)


def test_a_store_older_than_the_backup_vouches_for_nobody(site):
    busy, idle = site.enrol("busy"), site.enrol("idle")
    before = site.backup()
    call(busy)
    after = site.backup()
    site.server.revoke("idle")
    site.lose_store()
    site.restore(before)
    restore.confirm(site.server)

    assert site.restore(after).active == 0
    assert reason(call, idle) == "suspended"


def test_a_backup_made_with_the_vault_alone_is_refused(plain, monkeypatch):
    with monkeypatch.context() as forger:
        forger.setattr(backup, "header_key", lambda _: Secret(bytes(32)))
        forged = plain.backup()
    with pytest.raises(InputError, match="not made with this server's"):
        plain.restore(forged)
