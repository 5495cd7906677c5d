"""A real server behaves the same on every vault and store."""

import shutil

import pytest

from ska import Device
from ska.errors import InputError, KeyUnavailable, Refused
from ska.server import rotation
from ska.server.service.upkeep import Upkeep
from tests.fleet.support import DAY, keep_up
from tests.harness import Deployment, agree


@pytest.fixture(
    scope="module",
    params=["embedded-sqlite", "embedded-postgres", "cosmian-sqlite", "cosmian-postgres"],
)
def site(request, tmp_path_factory):
    options = {"allow_classic": True, "nodes": 1, "max_audit_rows": 100}
    if "cosmian" in request.param:
        options["kms"] = request.getfixturevalue("kms").config
    if "postgres" in request.param:
        options["database"] = request.getfixturevalue("postgres").create_database()
    with Deployment(tmp_path_factory.mktemp("site"), **options) as deployment:
        yield deployment.start()


def events(site, device):
    return [(event.event, event.times) for event in site.server.audit(device=device.name)]


@pytest.mark.parametrize("scheme", ["hybrid", "quantum", "classic"])
def test_devices_enrol_link_and_rekey(site, scheme):
    alice, bob = (site.enrol(scheme=scheme) for _ in range(2))
    for _ in range(2):
        site.agree_with_server(alice)
        agree(alice, bob)
        agree(bob, alice)
        alice.rekey()
    assert events(site, alice) == [("invited", 1), ("enrolled", 1), ("rekeyed", 2)]


def test_an_invite_enrols_once(site):
    invite = site.invite()
    first = site.use(invite)
    with pytest.raises(Refused, match="already used"):
        site.use(invite)
    site.agree_with_server(first)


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
        site.server.invite_many({name: site.scratch / f"{name}.new" for name in ("free", taken)})
    assert "free" not in [device.name for device in site.server.devices()]


def test_revocation_refuses_the_device_and_frees_its_name(site):
    alice, bob = site.enrol(), site.enrol()
    site.server.revoke(alice.name)
    with pytest.raises(Refused, match="revoked"):
        alice.rekey()
    with pytest.raises(Refused, match="revoked"):
        bob.session(alice.name)
    site.server.invite(alice.name, site.scratch / "again.invite")
    site.agree_with_server(site.use(site.scratch / "again.invite"))


def test_a_copied_home_is_refused_and_cannot_flush_the_audit_log(site):
    device, peer = site.enrol(), site.enrol()
    copy = shutil.copytree(device.home, site.scratch / "copy")
    device.renew(peer.name)
    with Device.open(copy) as stale:
        for _ in range(120):
            with pytest.raises(Refused):
                stale.rekey()
    site.invite()
    Upkeep(site.directory).run()
    invited, enrolled, *refusals = events(site, device)
    assert (invited, enrolled) == (("invited", 1), ("enrolled", 1))
    assert sum(times for _, times in refusals) == 120


def test_rotation_keeps_devices_and_open_invites_working(site):
    device, invite = site.enrol(), site.invite()
    rotation.rotate(site.server)
    device.rekey()
    agree(site.use(invite), device)


def test_expired_links_are_purged(site):
    site.enrol()
    assert site.query("SELECT id FROM links")
    site.nodes[0].stop()
    keep_up(site, 5 * DAY, step=DAY)
    assert not site.query("SELECT id FROM links")
