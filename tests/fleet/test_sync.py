"""Revocation, outages and renewal: P12 to P14."""

import pytest

from ska.device import syncing
from ska.errors import KeyUnavailable, Refused, Unavailable
from ska.protocol.reasons import Reason
from ska.server import restore
from tests.fleet.support import DAY, HOUR, MINUTE, back_up, keep_up
from tests.harness import agree


@pytest.fixture(params=["embedded-sqlite", "embedded-postgres"])
def site(request, deploy):
    return deploy(request.param)


def settle(*devices):
    for device in devices * 2:
        device.sync()


def test_p12_a_revocation_wakes_the_peer_and_ends_links_in_both_directions(site, pair):
    alice, bob = pair
    agree(alice, bob), agree(bob, alice), settle(alice, bob)
    early = bob.session("alice")
    assert not alice.watch()
    site.server.revoke("bob")
    assert (alice.watch(), bob.watch()) == (True, True)
    assert "bob" in alice.sync().peers
    site.wire.down = True
    for attempt in (lambda: alice.session("bob"), lambda: alice.collect("bob", early.id)):
        with pytest.raises(Refused, match="bob was revoked"):
            attempt()
    assert [(peer.status, peer.incoming_links) for peer in alice.peers()] == [("revoked", 0)]


def test_p12_a_peer_with_no_watch_gives_no_key_after_five_minutes(site, pair):
    alice, bob = pair
    agree(alice, bob)
    key = alice.session("bob")
    site.server.revoke("alice")
    site.time.advance(5 * MINUTE)
    with pytest.raises(Refused, match="alice was revoked"):
        bob.collect("alice", key.id)
    with pytest.raises(Refused, match="this device or its invite was revoked"):
        alice.session("bob")


@pytest.mark.parametrize("hours", [1, 23, 24, 25, 47])
def test_p13_links_ride_out_two_days_and_restarts(site, pair, hours):
    alice, bob = pair
    agree(alice, bob)
    keep_up(site, hours * HOUR, alice, bob)
    site.wire.down = True
    for _ in range(4):
        site.time.advance(12 * HOUR)
        site.device_clock.reboot()
        agree(site.open(alice.home), site.open(bob.home))
    assert "down" in alice.status().sync_failure
    site.time.advance(25 * HOUR)
    with pytest.raises(Unavailable):
        alice.session("bob")


def test_p13_keys_go_on_if_the_server_goes_just_after_a_renewal(site, pair):
    alice, bob = pair
    first = agree(alice, bob)
    site.time.advance(DAY)
    alice.renew("bob")
    site.wire.down = True
    assert agree(alice, bob).expires_at == first.expires_at
    site.time.advance(2 * DAY - 2 * MINUTE)
    assert agree(alice, bob).expires_at == first.expires_at


def test_the_issuer_moves_on_once_the_collector_has_fetched(site, pair):
    alice, bob = pair
    first = agree(alice, bob)
    site.time.advance(DAY)
    alice.renew("bob")
    bob.sync(), alice.sync()
    site.wire.down = True
    assert agree(alice, bob).expires_at >= first.expires_at + DAY


def test_p14_no_key_is_dead_after_a_restore_onto_a_sound_store_and_a_sync(site, pair):
    alice, bob = pair
    agree(bob, alice), settle(bob)
    alice.session("bob"), site.agree_with_server(alice)
    restore.restore(site.path, back_up(site))
    bob.sync(), alice.sync()
    agree(alice, bob), site.agree_with_server(alice)
    site.wire.down = True
    agree(bob, alice)


def test_a_revocation_after_a_restore_still_reaches_the_peer(site, pair):
    alice, bob = pair
    agree(alice, bob), settle(alice, bob)
    restore.restore(site.path, back_up(site))
    assert alice.watch()
    settle(alice)
    site.server.revoke("bob")
    assert alice.watch()
    alice.sync()
    with pytest.raises(Refused, match="revoked"):
        alice.session("bob")


def test_suspension_pauses_links_and_a_replayed_refusal_does_nothing(site, pair):
    alice, bob = pair
    agree(alice, bob), settle(alice, bob)
    key, saved = alice.session("bob"), back_up(site)
    site.lose_store()
    restore.restore(site.path, saved)
    with pytest.raises(Refused) as refusal:
        bob.sync()
    assert refusal.value.reason is Reason.SUSPENDED
    replayed = site.wire.recording[-1][1]
    with pytest.raises(Refused, match="suspended"):
        bob.collect("alice", key.id)
    restore.confirm(site.server, ["bob"])
    with pytest.raises(Refused, match="alice is suspended"):
        bob.collect("alice", key.id)
    restore.confirm(site.server, ["alice"])
    assert bob.collect("alice", key.id).reveal() == key.reveal()
    settle(alice, bob)
    site.wire.carry = lambda request: replayed
    site.time.advance(HOUR)
    agree(alice, bob)


def test_idle_peers_hold_two_offers_each_and_block_nothing(deploy):
    site = deploy(max_links=12)
    hub, spokes = site.enrol("hub"), [site.enrol() for _ in range(11)]
    for spoke in spokes:
        hub.session(spoke.name)
    keep_up(site, 8 * DAY, hub, step=4 * HOUR)
    now = site.directory.now()
    sql = "SELECT COUNT(*) FROM links WHERE fetched = 0 AND expires > ? GROUP BY collector"
    assert max(site.query(sql, now)) <= (2,)
    hub.rekey()
    for spoke in (*spokes, site.enrol("new")):
        agree(hub, spoke)


def test_a_sync_costs_the_same_with_many_peers_and_a_walk_is_paged(deploy, monkeypatch):
    monkeypatch.setattr(syncing, "_PAGE_BYTES", 500)
    site = deploy(max_call_rate=10**6)
    hub = site.enrol("hub")

    def cost():
        settle(hub)
        site.wire.recording.clear()
        hub.sync()
        return [len(request) + len(answer) for request, answer in site.wire.recording]

    alone = cost()
    spokes = [site.enrol(f"{number}".rjust(63, "s")) for number in range(12)]
    for spoke in spokes:
        agree(hub, spoke), agree(spoke, hub)
    assert cost() == alone
    restore.restore(site.path, back_up(site))
    assert len(hub.sync().peers) == len(spokes) + 1
    assert len(site.wire.recording) > 3
    assert site.query("SELECT COUNT(*) FROM links") == [(2 * len(spokes),)]


def test_records_and_pins_of_a_revoked_device_go_and_its_name_stays_guarded(site, pair):
    alice, bob = pair
    agree(alice, bob)
    site.server.revoke("bob")
    keep_up(site, 17 * DAY, alice, step=6 * HOUR)
    assert site.statuses() == [("alice", "active")]
    assert ("record erased", "bob") in site.events()
    assert alice.peers() == []
    with pytest.raises(Refused, match="revoked"):
        bob.sync()
    new = site.enrol("bob")
    with pytest.raises(Refused, match="repin"):
        alice.session("bob")
    alice.repin("bob", new.status().fingerprint)
    agree(alice, new), agree(new, alice)


def test_an_expired_key_is_called_expired(site, pair):
    alice, bob = pair
    agree(alice, bob)
    key = alice.session("bob")
    site.time.advance(3 * DAY)
    with pytest.raises(KeyUnavailable, match="has expired"):
        bob.collect("alice", key.id)
