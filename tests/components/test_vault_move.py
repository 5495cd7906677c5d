"""`ska vault move`."""

import itertools
import shutil

import pytest

from ska.errors import InputError, SkaError, Unavailable
from ska.server import Server, moving, restore, rotation
from ska.server.admin.keys import NewKeys
from ska.server.service import checks
from ska.server.vault import KeyLost, VaultUnavailable
from tests.fleet.support import DAY, back_up, keep_up
from tests.harness import agree, killing
from tests.harness.commands import refused
from tests.harness.services import wait_for
from tests.harness.vaults import KeyFile
from tests.server.support import bring_back, operate, tls_client


def test_a_serving_deployment_tours_the_vaults_and_loses_nothing(deploy, keyfile, transit, pkcs11):
    site = deploy(nodes=1).start()
    alice, file, before = site.enrol(), back_up(site), transit.names()
    invites = [site.invite() for _ in range(4)]
    rotation.rotate(site.server)
    tour = {"transit": transit, "pkcs11": pkcs11, "key-file": keyfile, "embedded": None}
    for (kind, holder), invite in zip(tour.items(), invites, strict=True):
        words = ["--kms", holder.config] if holder else ["--embedded"]
        moved = operate(site, "vault", "move", *words)
        assert (moved["vault"], moved["keys_moved"]) == (kind, 7)
        agree(site.use(invite), alice)
        alice.rekey()
        assert restore.check(site.path, file).devices == 1
        assert (site.path / "vault.json").exists() == (not holder)
        assert len(transit.names() - before) == (7 if holder is transit else 0)
    assert operate(site, "vault", "move", "--embedded")["keys_moved"] == 0
    assert operate(site, "vault", "check") == {"vault": "embedded", "kms": None}
    assert [event for event, _ in site.events()].count("vault moved") == 4


def test_cosmian_takes_every_key_and_gives_all_but_wrap_keys(site, kms, keyfile):
    alice, invite = site.enrol(), site.invite()
    moving.move(site.server, kms.config)
    alice.rekey()
    stored = site.dump()
    with pytest.raises(InputError, match="1 open invites"):
        moving.move(site.server, keyfile.config)
    assert site.dump() == stored
    bob, cosmian = site.use(invite), site.directory.vault
    [key] = site.query("SELECT handle, protected FROM storage_keys")
    moving.move(site.server, keyfile.config)
    with pytest.raises(KeyLost):
        cosmian.release(*key)
    alice.rekey()
    agree(alice, bob)
    agree(site.enrol(), alice)


def test_a_key_whose_erasure_was_cut_short_holds_up_neither_move_nor_upkeep(deploy, keyfile):
    site = deploy(backup_days=0)
    rotation.rotate(site.server)
    retired = "SELECT handle FROM wrap_keys WHERE retired IS NOT NULL"
    site.directory.vault.destroy(site.query(retired)[0][0])
    assert moving.move(site.server, keyfile.config).keys_moved == 6
    keep_up(site, 3 * DAY, step=DAY // 2)
    assert not site.query(retired)


def test_the_backup_of_a_move_brings_back_a_lost_store(deploy, keyfile):
    site = deploy("embedded-postgres")
    alice = site.enrol()
    moved = moving.move(site.server, keyfile.config)
    site.lose_store()
    assert bring_back(site, moved.backup).suspended == 1
    site.configure()
    site.server.confirm(None)
    alice.sync()
    agree(alice, site.enrol())


def test_an_earlier_backup_is_restored_and_moved_keys_are_erased_in_their_time(deploy, transit):
    site = deploy(backup_days=1)
    alice, file, before = site.enrol(), back_up(site), transit.names()
    moving.move(site.server, transit.config)
    moved = transit.names() - before
    assert bring_back(site, file).active == 1
    keep_up(site, 4 * DAY, step=DAY // 2)
    assert len(moved & transit.names()) == 1, "only the keystone stays"
    alice.rekey()


def test_a_running_server_follows_a_move_though_the_old_vault_is_gone(deploy, keyfile, tmp_path):
    site = deploy(kms=keyfile.config)
    alice, invite = site.enrol(), site.invite()
    (tmp_path / "next").mkdir()
    with Server.open(site.path) as other:
        moving.move(other, KeyFile(tmp_path / "next").config)
    with keyfile.away():
        agree(site.use(invite), alice)


def test_a_key_file_is_replaced_and_another_node_follows_once_it_is_told(deploy, tmp_path):
    site = deploy("keyfile-postgres", nodes=2).start()
    alice, bob, invite = site.enrol(), site.enrol(), site.invite()
    moving.move(site.server, KeyFile(tmp_path).config)
    site.nodes[0].stop()
    agree(alice, bob)
    with tls_client(site) as client:
        health = client.get(f"{site.urls[1]}/health").json()
        assert health["status"] == "failing"
        assert "moved to another vault" in health["problems"][0]
        shutil.copy(site.path / "ska.toml", site.scratch / "node-1")
        wait_for(lambda: client.get(f"{site.urls[1]}/health").json() == {"status": "ok"}, "health")
    agree(site.use(invite), alice)


@pytest.mark.parametrize(("store", "then"), [("sqlite", "go back"), ("postgres", "finish")])
def test_a_killed_move_leaves_a_working_server_and_can_be_run_again(deploy, keyfile, store, then):
    site = deploy(f"embedded-{store}")
    alice, ends, kills = site.enrol(), [None, keyfile.config], 0
    for step in itertools.count(1, 3 if store == "sqlite" else 5):
        source, target = ends
        words = ["--kms", target] if target else ["--embedded"]
        killed = killing.was_killed("vault", "move", *words, "--dir", site.path, step=step)
        alice.rekey()
        site.configure()
        checks.check_vault(site.directory)
        wanted = target if then == "finish" else source
        moving.move(site.server, wanted)
        site.configure()
        checks.check_vault(site.directory)
        assert site.server.config.kms == wanted
        assert (site.path / "vault.json").exists() == (not wanted)
        assert not (site.path / "moving").exists()
        if not killed:
            break
        ends, kills = [wanted, None if wanted else keyfile.config], kills + 1
    assert kills > 15


def test_a_target_that_is_away_changes_nothing(site, transit):
    stored, files = site.dump(), sorted(site.path.iterdir())
    with transit.away():
        assert "sealed" in refused("vault", "move", "--kms", transit.config, "--dir", site.path)
    assert (site.dump(), sorted(site.path.iterdir())) == (stored, files)


def test_a_source_that_goes_away_is_emptied_by_the_next_run(deploy, transit, monkeypatch):
    before, site = transit.names(), deploy("transit-sqlite")

    def away(*_):
        raise VaultUnavailable("it is away; wait")

    with monkeypatch.context() as patch:
        patch.setattr("ska.server.vault.transit.Transit.destroy", away)
        with pytest.raises(Unavailable, match="unfinished"):
            moving.move(site.server, None)
    site.enrol()
    assert "unfinished" in refused("vault", "check", "--dir", site.path)
    moving.move(site.server, None)
    assert transit.names() == before


@pytest.mark.parametrize("command", ["rotate", "restore"])
def test_keys_made_in_the_old_vault_during_a_move_are_not_listed(
    site, keyfile, monkeypatch, command
):
    alice, file, make = site.enrol(), back_up(site), NewKeys.make

    def overtaken(*arguments):
        made = make(*arguments)
        with Server.open(site.path) as other:
            moving.move(other, keyfile.config)
        return made

    monkeypatch.setattr(NewKeys, "make", overtaken)
    with pytest.raises(SkaError):
        rotation.rotate(site.server) if command == "rotate" else bring_back(site, file)
    site.configure()
    checks.check_vault(site.directory)
    alice.rekey()


def test_a_rotation_during_a_move_undoes_the_move(site, keyfile, monkeypatch):
    copy = moving._Copier.keystone

    def overtaken(*arguments):
        rotation.rotate(site.server)
        return copy(*arguments)

    monkeypatch.setattr(moving._Copier, "keystone", overtaken)
    with pytest.raises(Unavailable, match="changed during the move"):
        moving.move(site.server, keyfile.config)
    site.configure()
    assert site.server.config.kms is None
    site.enrol()


@pytest.mark.parametrize("line", ["", '  "kms"="{}"  # ours\n'])
def test_settings_saved_on_windows_keep_all_else(deploy, keyfile, tmp_path, line):
    site = deploy(kms=keyfile.config if line else None)
    file, rest = site.path / "ska.toml", f'urls = ["{site.urls[0]}"] # é\n[argon2]\npasses = 2\n'
    file.write_text(line.format(keyfile.config) + rest, "utf-8-sig", newline="\r\n")
    target = KeyFile(tmp_path).config
    moving.move(site.server, target)
    assert file.read_text("utf-8-sig") == f'kms = "{target}"\n{rest}'


def test_a_stray_vault_file_is_never_overwritten(deploy):
    site = deploy("keyfile-sqlite")
    (site.path / "vault.json").write_text("kept")
    assert "move it away" in refused("vault", "move", "--embedded", "--dir", site.path)
    assert (site.path / "vault.json").read_text() == "kept"
