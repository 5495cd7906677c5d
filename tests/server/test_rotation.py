import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from ska.errors import SkaError, Unavailable
from ska.server import Server, restore, rotation
from ska.server.store import tables
from ska.server.store.records import Store
from ska.server.vault import VaultUnavailable
from tests.fleet.support import DAY, HOUR, back_up, keep_up
from tests.harness import agree
from tests.harness.commands import refused
from tests.server.support import (
    call,
    operate,
)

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
    keep_up(site, DAY + 2 * HOUR)
    site.directory.vault.unwrap(probe)
    site.use(invite)
    keep_up(site, DAY + 2 * HOUR)
    assert site.query("SELECT COUNT(*) FROM wrap_keys") == [(2,)]
    with pytest.raises(SkaError):
        site.directory.vault.unwrap(probe)


def test_invite_from_a_node_with_a_fast_clock_keeps_its_wrap_keys(site):
    site.server_clock.skew = 3600
    invite = site.invite("alice")
    site.server_clock.skew = 0
    rotation.rotate(site.server)
    keep_up(site, DAY + 2 * HOUR)
    call(site.use(invite))


def test_old_storage_key_is_kept_for_backup_days(site):
    alice, file = site.enrol("alice"), back_up(site)
    rotation.rotate(site.server)
    keep_up(site, 30 * DAY, step=DAY)
    assert restore.check(site.path, file).devices == 1
    keep_up(site, 3 * DAY, step=DAY)
    with pytest.raises(VaultUnavailable, match="backup_days"):
        restore.check(site.path, file)
    alice.rekey()


def test_rotation_that_is_cut_short_loses_nothing(site, monkeypatch):
    alice = site.enrol("alice")
    with monkeypatch.context() as patch:
        patch.setattr(Store, "reseal", lambda _: 0)
        rotation.rotate(site.server)
    keep_up(site, 33 * DAY, step=DAY)
    with Server.open(site.path) as fresh:
        assert rotation.rotate(fresh).records_resealed == 1
    call(alice)


def test_resealing_does_not_undo_a_call_that_overtakes_it(site, monkeypatch):
    alice, pages = site.enrol("alice"), tables.Rows.pages

    def overtaken(*arguments, **options):
        for page in pages(*arguments, **options):
            call(alice)
            yield page

    monkeypatch.setattr(tables.Rows, "pages", overtaken)
    rotation.rotate(site.server)
    call(alice)
    assert ("caught up", "alice") not in site.events()


def test_rotation_without_the_vault_changes_nothing(deploy, kms):
    site = deploy("cosmian-sqlite")
    before = site.dump()
    kms.stop()
    try:
        assert "out of reach" in refused("rotate", "--dir", site.path)
    finally:
        kms.start()
    assert site.dump() == before


@pytest.mark.parametrize(
    "kind", ["embedded-sqlite", "embedded-postgres", "cosmian-sqlite", "cosmian-postgres"]
)
def test_rotations_under_load_cause_no_failure(deploy, kind):
    site, done = deploy(kind, nodes=1, workers=2), threading.Event()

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

    with site.nodes[0], ThreadPoolExecutor() as pool:
        loads = [pool.submit(keep_calling, site.enrol(name)) for name in ("alice", "bob")]
        loads.append(pool.submit(keep_enrolling))
        try:
            for rotated in [pool.submit(operate, site, "rotate") for _ in range(3)]:
                assert rotated.result()["wrap_keys"] == ["ML-KEM-768", "X25519"]
        finally:
            done.set()
        assert all(load.result() > 0 for load in loads)
    assert site.query("SELECT COUNT(*) FROM storage_keys WHERE retired IS NULL") == [(1,)]
