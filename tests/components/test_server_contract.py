"""A real server behaves the same on every vault and store."""

import shutil
import time

import pytest

from ska import Device
from ska.errors import InputError, KeyUnavailable, Refused
from ska.server import rotation
from ska.server.service import upkeep
from tests.components.deployment import Deployment, assert_linked


@pytest.fixture(
    scope="module",
    params=["embedded-sqlite", "embedded-postgresql", "cosmian-sqlite", "cosmian-postgresql"],
)
def site(request, tmp_path_factory):
    options = {"allow_classic": True, "settings": "max_audit_rows = 100\n"}
    if "cosmian" in request.param:
        options["kms"] = request.getfixturevalue("kms").config
    if "postgresql" in request.param:
        options["database"] = request.getfixturevalue("postgres").create_database()
    with Deployment(tmp_path_factory.mktemp("site"), **options) as deployment:
        yield deployment


def events(site, device):
    return [(event.event, event.times) for event in site.server.audit(device=device.name)]


@pytest.mark.parametrize("scheme", ["hybrid", "quantum", "classic"])
def test_devices_enrol_link_and_rekey(site, scheme):
    alice, bob = (site.enrol(site.invite(scheme=scheme)) for _ in range(2))
    for _ in range(2):
        site.assert_agrees(alice)
        assert_linked(alice, bob)
        assert_linked(bob, alice)
        alice.rekey()
    assert events(site, alice) == [("invited", 1), ("enrolled", 1), ("rekeyed", 2)]


def test_an_invite_enrols_once(site):
    invite = site.invite()
    first = site.enrol(invite)
    with pytest.raises(Refused, match="already used"):
        site.enrol(site.only_at(invite, 0))
    site.assert_agrees(first)


def test_the_server_collects_each_key_once(site):
    device = site.enrol()
    keys = device.sessions(None, 50)[::-1]
    collected = site.server.collect_many(device.name, [key.id for key in keys])
    assert [key.reveal() for key in collected] == [key.reveal() for key in keys]
    with pytest.raises(KeyUnavailable):
        site.server.collect(device.name, keys[7].id)


def test_a_batch_of_invites_is_all_or_nothing(site):
    taken = site.enrol().name
    with pytest.raises(InputError, match="already enrolled"):
        site.server.invite_many({name: site.folder / f"{name}.new" for name in ("free", taken)})
    assert "free" not in [device.name for device in site.server.devices()]


def test_revocation_refuses_the_device_and_frees_its_name(site):
    alice, bob = site.enrol(), site.enrol()
    site.server.revoke(alice.name)
    with pytest.raises(Refused, match="revoked"):
        alice.rekey()
    with pytest.raises(Refused, match="revoked"):
        bob.session(alice.name)
    site.server.invite(alice.name, site.folder / "again.invite")
    site.assert_agrees(site.enrol(site.folder / "again.invite"))


def test_a_copied_home_is_refused_and_cannot_flush_the_audit_log(site):
    device, peer = site.enrol(), site.enrol()
    copy = shutil.copytree(device.home, site.folder / "copy")
    device.renew(peer.name)
    with Device.open(copy) as stale:
        for _ in range(120):
            with pytest.raises(Refused):
                stale.rekey()
    site.invite()
    upkeep.purge(site.server, int(time.time()))
    invited, enrolled, *refusals = events(site, device)
    assert (invited, enrolled) == (("invited", 1), ("enrolled", 1))
    assert sum(times for _, times in refusals) == 120


def test_rotation_keeps_devices_and_open_invites_working(site):
    device, invite = site.enrol(), site.invite()
    rotation.rotate(site.server)
    device.rekey()
    assert_linked(site.enrol(invite), device)


def test_expired_links_are_purged(site):
    site.enrol()
    assert site.count("SELECT COUNT(*) FROM links") > 0
    upkeep.purge(site.server, int(time.time()) + 86_400)
    assert site.count("SELECT COUNT(*) FROM links") == 0
