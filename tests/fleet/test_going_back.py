"""A store or a home that went back in time: P17."""

import pytest

from ska.errors import InputError, Refused, SkaError, Unavailable
from ska.protocol.reasons import Reason
from ska.server import restore
from tests.fleet.support import (
    DAY,
    HOUR,
    back_up,
    copy,
    put_back,
    roll_back_server,
    snapshot_server,
)
from tests.harness import agree


def asks_to_rejoin(device):
    with pytest.raises(Refused) as refusal:
        device.sync()
    assert refusal.value.reason is Reason.WAITING
    return str(refusal.value)


def test_p17_a_directory_put_back_halts_at_the_first_witness(site, pair):
    alice, bob = pair
    agree(alice, bob)
    invite, saved = site.invite("carol"), snapshot_server(site)
    carol = site.use(invite)
    site.server.revoke("bob")
    alice.sync()
    roll_back_server(site, saved)
    assert not site.server.is_halted()
    alice.sync()
    assert site.server.is_halted()
    assert ("halted", "alice") in site.events()
    for grant in (lambda: site.use(invite), lambda: bob.session("alice"), bob.rekey, site.invite):
        with pytest.raises(Unavailable, match="halted"):
            grant()
    asks_to_rejoin(carol)
    site.server.revoke("bob")
    assert restore.confirm(site.server) == []
    assert restore.confirm(site.server, ["carol"]) == ["carol"]
    carol.sync()
    agree(alice, carol), agree(carol, alice)
    with pytest.raises(SkaError):
        site.use(invite)
    assert not site.server.is_halted()


def test_a_stamp_from_before_a_confirmation_raises_no_second_alarm(site, pair):
    alice, bob = pair
    saved = snapshot_server(site)
    site.enrol("carol"), alice.sync()
    restore.confirm(site.server), bob.sync()
    roll_back_server(site, saved)
    site.time.advance(HOUR)
    alice.sync()
    restore.confirm(site.server)
    bob.sync()
    assert site.events().count(("halted", "alice")) == 1
    assert not site.server.is_halted()


@pytest.mark.parametrize("kind", ["embedded-sqlite", "cosmian-postgres"])
def test_p17_a_lost_store_loses_no_device(deploy, kind):
    site = deploy(kind)
    same, rekeyed, gone = map(site.enrol, ("same", "rekeyed", "gone"))
    saved = back_up(site)
    new = site.enrol("new", groups=["default", "extra"])
    agree(rekeyed, new)
    key = rekeyed.session("new")
    rekeyed.rekey(), gone.rekey(), site.server.revoke("gone")
    site.lose_store()
    restore.restore(site.path, saved)
    for device in (rekeyed, new, gone):
        asks_to_rejoin(device)
    assert [each.name for each in site.server.devices() if each.status == "waiting"].count(
        "new"
    ) == 1
    site.server.revoke("gone")
    assert restore.confirm(site.server) == ["rekeyed", "same"]
    asks_to_rejoin(new)
    restore.confirm(site.server, ["new"])
    for device in (same, rekeyed, new):
        device.sync()
    assert new.collect("rekeyed", key.id).reveal() == key.reveal()
    agree(same, new), agree(new, rekeyed), agree(rekeyed, same), site.agree_with_server(new)
    assert {each.name: each.groups for each in site.server.devices()}["new"] == ["default", "extra"]
    with pytest.raises(Refused, match="revoked"):
        gone.sync()
    assert not site.server.is_halted()


@pytest.mark.parametrize("since", [HOUR, 3 * HOUR + DAY])
def test_a_home_put_back_is_found_stale_and_rejoins_without_its_links(site, pair, since):
    alice, bob = pair
    agree(alice, bob), agree(bob, alice)
    saved = copy(site, bob.home)
    site.time.advance(since)
    taken = agree(alice, bob)
    site.time.advance(HOUR)
    put_back(saved, bob.home)
    bob = site.open(bob.home)
    for attempt in (lambda: bob.collect("alice", taken.id), lambda: bob.session("alice")):
        with pytest.raises(Refused, match="stale"):
            attempt()
    asks_to_rejoin(bob)
    assert restore.confirm(site.server) == []
    restore.confirm(site.server, ["bob"])
    bob.sync(), alice.sync()
    with pytest.raises(SkaError):
        bob.collect("alice", taken.id)
    agree(alice, bob), agree(bob, alice)


def test_a_request_displaces_nothing_and_two_need_their_codes(site, pair):
    alice, bob = pair
    first, second = site.open(copy(site, bob.home)), site.open(copy(site, bob.home))
    bob.sync()
    code = asks_to_rejoin(first).rpartition("request ")[2].rstrip(")")
    asks_to_rejoin(second)
    agree(alice, bob), bob.sync()
    with pytest.raises(InputError, match=f"bob/{code}"):
        restore.confirm(site.server, ["bob"])
    restore.confirm(site.server, [f"bob/{code}"])
    first.sync(), alice.sync()
    agree(alice, first)
    with pytest.raises(Refused, match="stale"):
        bob.sync()
