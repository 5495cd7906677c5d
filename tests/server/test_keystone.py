"""The keystone, and each node's note of it in `store.key`."""

import shutil

import pytest

from ska.errors import SkaError
from ska.protocol.crypto.secret import Secret
from ska.server import Server, keystone
from ska.server.store import schema
from ska.server.store.records import Store
from ska.server.store.rows import MetaRow
from tests.fleet.support import back_up
from tests.harness import agree
from tests.harness.commands import refused
from tests.harness.services import Cosmian
from tests.server.support import bring_back, call, monitor, operate, reason, wait_for_metric


@pytest.mark.parametrize("note", ["missing", "damaged", "foreign"])
def test_a_node_without_the_right_note_gets_it_from_the_vault(site, deploy, note):
    site.enrol("alice")
    file = site.path / keystone.FILE
    right = file.read_bytes()
    if note == "missing":
        file.unlink()
    elif note == "damaged":
        file.write_bytes(right[:60] + bytes([right[60] ^ 1]) + right[61:])
    else:
        shutil.copy(deploy().path / keystone.FILE, file)
    assert [device["status"] for device in operate(site, "devices")] == ["active"]
    assert (file.read_bytes(), file.stat().st_mode & 0o077) == (right, 0)


def test_with_the_vault_away_the_note_is_enough_to_revoke(deploy, tmp_path):
    with Cosmian(tmp_path) as kms:
        site = deploy(kms=kms.config)
        alice = site.enrol("alice")
    operate(site, "revoke", "alice")
    assert reason(call, alice) == "revoked"
    (site.path / keystone.FILE).unlink()
    assert "out of reach" in refused("devices", "--dir", site.path)


@pytest.mark.parametrize("kind", ["embedded-sqlite", "cosmian-postgres"])
def test_a_lost_keystone_fails_health_and_comes_back_from_a_backup(metered, kind):
    site = metered(kind).start()
    alice, bob, file = site.enrol("alice"), site.enrol("bob"), back_up(site)
    wait_for_metric(site, 1, "ska_workers")
    site.directory.vault.destroy(site.directory.release_keystone().handle)
    assert monitor(site, "/health").status_code == 503
    with pytest.raises(SkaError):
        back_up(site)
    assert bring_back(site, file).active == 2
    assert monitor(site, "/health").json() == {"status": "ok"}
    back_up(site)
    site.nodes[0].stop()
    site.start()
    agree(alice, bob)


def test_a_store_cannot_point_to_a_keystone_of_the_writers_own(site):
    forged = keystone.Keystone.make(site.directory.vault, Secret(bytes(32)))
    with Store(site.directory.store.database, forged.note.row_key, None).writing() as records:
        meta = MetaRow(schema.FORMAT, site.directory.deployment, 0, forged.pointer)
        records.decisions.put_meta(meta)
    for _ in range(2):
        with pytest.raises(SkaError, match="damaged or was changed"):
            Server.open(site.path)
        (site.path / keystone.FILE).unlink(missing_ok=True)
