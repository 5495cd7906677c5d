"""Wrong clocks: P15."""

import json

import pytest

from ska.errors import SkaError
from ska.server import restore, rotation
from ska.server.service.upkeep import Upkeep
from tests.fleet.support import DAY, HOUR, back_up, keep_up
from tests.harness import Clock, agree

YEAR = 365 * DAY
SKEWS = [2 * HOUR, -2 * HOUR, 10 * YEAR, -50 * YEAR]


def vault_keys(site):
    return set(json.loads((site.path / "vault.json").read_text())["keys"])


@pytest.mark.parametrize("skew", SKEWS)
@pytest.mark.parametrize("boot_clock_too", [False, True])
def test_p15_a_moment_of_wrong_clock_on_the_collector_does_no_harm(
    site, pair, skew, boot_clock_too
):
    alice, bob = pair
    agree(alice, bob), bob.sync()
    key, wrong = alice.session("bob"), Clock(site.time)
    wrong.advance(skew) if boot_clock_too else setattr(wrong, "skew", skew)
    confused = site.open(bob.home, clock=wrong)
    confused.peers(), confused.status(), confused.sync(), confused.sync()
    assert bob.collect("alice", key.id).reveal() == key.reveal()
    agree(alice, bob)


@pytest.mark.parametrize("down", [False, True])
def test_p15_an_issuer_that_boots_at_1970_gives_good_keys(site, pair, down):
    alice, bob = pair
    agree(alice, bob)
    wrong = Clock(site.time)
    wrong.reboot()
    wrong.skew = -wrong.now()
    site.wire.down = down
    agree(site.open(alice.home, clock=wrong), bob)
    site.wire.down = False
    site.time.advance(4 * DAY)
    agree(site.open(alice.home, clock=wrong), bob)
    assert alice.status().clock_offset < -50 * YEAR


@pytest.mark.parametrize("skew", [*SKEWS, 31 * DAY])
def test_p15_a_server_clock_that_is_wrong_for_under_a_day_erases_nothing(site, pair, skew):
    alice, bob = pair
    saved, invite = back_up(site), site.invite("carol")
    rotation.rotate(site.server)
    keep_up(site, 2 * DAY)
    key, own, keys = alice.session("bob"), alice.session(), vault_keys(site)
    site.server_clock.skew = skew
    keep_up(site, 23 * HOUR)
    agree(alice, carl := site.enrol("carl"))
    site.server_clock.skew = 0
    keep_up(site, 2 * HOUR)
    assert vault_keys(site) == keys
    restore.check(site.path, saved)
    for device in (bob, carl, alice):
        device.sync()
    assert bob.collect("alice", key.id).reveal() == key.reveal()
    assert site.server.collect("alice", own.id).reveal() == own.reveal()
    (
        agree(alice, bob),
        agree(alice, carl),
        agree(alice, site.use(invite)),
        site.agree_with_server(carl),
    )


def test_a_key_that_has_been_due_for_a_day_is_erased_and_audited(deploy):
    site = deploy(backup_days=2)
    saved = back_up(site)
    rotation.rotate(site.server)
    before = vault_keys(site)
    for _ in range(5):
        keep_up(site, 14 * HOUR)  # Each is a restart of the server.
    assert len(before - vault_keys(site)) == 2
    restore.check(site.path, saved)
    keep_up(site, 5 * HOUR)
    assert len(before - vault_keys(site)) == site.events().count(("key erased", "")) == 3
    with pytest.raises(SkaError, match="backup_days"):
        restore.check(site.path, saved)


def test_workers_count_no_hour_twice(deploy):
    site = deploy(backup_days=0)
    rotation.rotate(site.server)
    before, workers = vault_keys(site), [Upkeep(site.directory) for _ in range(3)]
    for _ in range(23):
        site.time.advance(HOUR)
        for worker in workers:
            worker.run()
    assert vault_keys(site) == before


@pytest.mark.parametrize("whose", ["server_clock", "device_clock"])
def test_a_device_rekeys_daily_after_a_clock_was_ten_years_ahead(site, pair, whose):
    alice, _ = pair
    getattr(site, whose).skew = 10 * YEAR
    alice.sync(), alice.rekey()
    getattr(site, whose).skew = 0
    seen = set()
    for _ in range(3):
        site.time.advance(DAY)
        alice.session()
        seen.add(alice.status().keyed_at)
    assert len(seen) == 3
    assert max(seen) == pytest.approx(site.time.now(), abs=60)


def test_a_link_ends_after_its_running_time_whatever_the_server_says(site, pair):
    alice, bob = pair
    agree(alice, bob)
    key = alice.session("bob")
    for _ in range(3):
        site.time.advance(DAY)
        site.server_clock.skew -= DAY
        bob.sync()
        site.device_clock.reboot()
    with pytest.raises(SkaError, match="expired"):
        bob.collect("alice", key.id)
