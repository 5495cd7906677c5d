import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ska.errors import SkaError, Unavailable
from ska.server import Server, restore, rotation
from ska.server.service import upkeep
from ska.server.store import tables
from ska.server.vault import VaultUnavailable
from tests.operations.support import agree, call

DAY = 86_400
GENERATIONS = "SELECT generation FROM devices UNION SELECT generation FROM links"


def test_everything_is_resealed_and_nothing_stops_working(site, monkeypatch):
    monkeypatch.setattr(tables, "PAGE", 2)
    alice, bob, _ = map(site.enrol, ("alice", "bob", "gone"))
    site.server.revoke("gone")
    invite, with_server, with_bob = site.invite("carol"), alice.session(), alice.session("bob")
    wrap = site.query("SELECT id FROM wrap_keys")

    with Server.open(site.path) as operator:
        assert rotation.rotate(operator) == (["ML-KEM-768", "X25519"], 7, 1)

    current = site.query("SELECT generation FROM storage_keys WHERE retired IS NULL")
    assert site.query(GENERATIONS) == current
    assert len(set(site.query("SELECT id FROM wrap_keys WHERE retired IS NULL")) - set(wrap)) == 2
    assert site.server.collect("alice", with_server.id).reveal() == with_server.reveal()
    assert bob.collect("alice", with_bob.id).reveal() == with_bob.reveal()
    alice.rekey()
    agree(site.use(invite), alice)


def test_old_wrap_keys_are_erased_once_their_invites_are_settled(site):
    invite = site.invite("alice")
    [(handle,)] = site.query("SELECT handle FROM wrap_keys WHERE kem = 'ML-KEM-768'")
    probe = [(handle, "ML-KEM-768", bytes(1088))]
    rotation.rotate(site.server)
    site.server.vault.unwrap(probe)
    site.use(invite)
    upkeep.destroy_retired_keys(site.server, int(time.time()))
    assert site.query("SELECT COUNT(*) FROM wrap_keys") == [(2,)]
    with pytest.raises(SkaError):
        site.server.vault.unwrap(probe)


def test_invite_from_a_node_with_a_fast_clock_keeps_its_wrap_keys(site):
    invite = site.invite("alice")
    site.execute("UPDATE devices SET invited = invited + 3600")
    rotation.rotate(site.server)
    call(site.use(invite))


def test_old_storage_key_is_kept_for_backup_days(site):
    alice, file, now = site.enrol("alice"), site.backup(), int(time.time())
    rotation.rotate(site.server)
    upkeep.destroy_retired_keys(site.server, now + 29 * DAY)
    assert restore.check(site.path, file).devices == 1
    upkeep.destroy_retired_keys(site.server, now + 31 * DAY)
    with pytest.raises(VaultUnavailable, match="backup_days"):
        restore.check(site.path, file)
    alice.rekey()


def test_rotation_that_is_cut_short_loses_nothing(site, monkeypatch):
    alice = site.enrol("alice")
    with monkeypatch.context() as patch:
        patch.setattr(rotation, "reseal", lambda _: 0)
        rotation.rotate(site.server)
    upkeep.destroy_retired_keys(site.server, int(time.time()) + 31 * DAY)
    with Server.open(site.path) as fresh:
        assert rotation.rotate(fresh).records_resealed == 2
    call(alice)


def test_resealing_does_not_undo_a_call_that_overtakes_it(site, monkeypatch):
    alice, pages = site.enrol("alice"), tables.pages

    def overtaken(cursor, table, *rest):
        for page in pages(cursor, table, *rest):
            if table == "devices":
                call(alice)
            yield page

    monkeypatch.setattr(tables, "pages", overtaken)
    rotation.rotate(site.server)
    call(alice)


def test_rotation_without_the_vault_changes_nothing(make_site, kms):
    site = make_site("cosmian-sqlite")
    before = site.dump()
    kms.stop()
    try:
        assert "Traceback" not in site.ska("rotate", status=1)
    finally:
        kms.start()
    assert site.dump() == before


@pytest.mark.parametrize(
    "kind", ["embedded-sqlite", "embedded-postgres", "cosmian-sqlite", "cosmian-postgres"]
)
def test_rotations_under_load_cause_no_failure(make_site, kind):
    site, done = make_site(kind), threading.Event()

    def keep_calling(device):
        count = 0
        while not done.is_set():
            count += 1
            call(device)
            key = device.session()
            assert site.server.collect(device.name, key.id).reveal() == key.reveal()
            done.wait(0.02)
        return count

    def keep_enrolling():
        count = 0
        while not done.is_set():
            count += 1
            try:
                invite = site.invite(f"new{count}")
            except Unavailable as error:
                assert "rotated just now" in str(error)  # noqa: PT017
            else:
                site.use(invite).close()
            done.wait(0.02)
        return count

    with site.process(workers=2), ThreadPoolExecutor() as pool:
        loads = [pool.submit(keep_calling, site.enrol(name)) for name in ("alice", "bob")]
        loads.append(pool.submit(keep_enrolling))
        try:
            for rotated in [pool.submit(site.ska, "rotate") for _ in range(3)]:
                assert rotated.result()["wrap_keys"] == ["ML-KEM-768", "X25519"]
        finally:
            done.set()
        assert all(load.result() > 0 for load in loads)
    assert site.query("SELECT COUNT(*) FROM storage_keys WHERE retired IS NULL") == [(1,)]
