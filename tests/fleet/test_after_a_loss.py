"""The promises that must still hold while a deployment recovers, and once it has."""

from pathlib import Path

import pytest

from ska.errors import InputError, Refused, StorageError
from ska.protocol.operations import Sync
from ska.protocol.sync import Stated, Statement
from ska.server import restore
from tests.fleet.support import DAY, back_up, copy, put_back, roll_back_server, snapshot_server
from tests.fleet.test_going_back import asks_to_rejoin
from tests.harness import agree


def lose_the_store(site, saved):
    site.lose_store()
    restore.restore(site.path, saved)


def test_p12_holds_for_a_link_whose_issuer_the_store_had_lost(site):
    alice, saved = site.enrol("alice"), back_up(site)
    bob = site.enrol("bob")
    agree(bob, alice)
    key = bob.session("alice")
    lose_the_store(site, saved)
    asks_to_rejoin(bob)
    restore.confirm(site.server), alice.sync()
    restore.confirm(site.server, ["bob"]), alice.sync()
    site.server.revoke("bob")
    alice.sync()
    with pytest.raises(Refused, match="bob was revoked"):
        alice.collect("bob", key.id)


@pytest.mark.parametrize("days", [1, 3])
def test_p14_holds_when_the_server_and_a_collector_go_back_together(site, pair, days):
    alice, bob = pair
    agree(alice, bob)
    server, home = snapshot_server(site), copy(site, bob.home)
    for _ in range(days):
        site.time.advance(DAY)
        bob.sync()
    # With no rekey of her own, alice stays known to the server that comes back.
    alice.rekey_every = 30 * DAY
    alice.renew("bob")
    roll_back_server(site, server), put_back(home, bob.home)
    site.time.advance(60)
    bob = site.open(bob.home)
    for device in (bob, alice) * 2:
        device.sync()
    alice.renew("bob"), bob.sync(), alice.sync()
    agree(alice, bob)


def test_a_confirmation_between_two_requests_costs_no_link(site, pair):
    alice, bob = pair
    saved = back_up(site)
    bob.rekey(), agree(alice, bob)
    key = alice.session("bob")
    lose_the_store(site, saved)
    asks_to_rejoin(bob)

    def confirm_after_the_answer(request):
        del site.wire.carry
        answer = site.wire.deliver(request)
        restore.confirm(site.server)
        return answer

    site.wire.carry = confirm_after_the_answer
    bob.sync()
    assert bob.collect("alice", key.id).reveal() == key.reveal()


def test_a_request_that_outlives_a_revocation_is_not_confirmed(site, pair):
    _, bob = pair
    stale = site.open(copy(site, bob.home))
    bob.sync(), asks_to_rejoin(stale)
    [row] = site.query("SELECT * FROM rejoins")
    site.server.revoke("bob")
    # As when the request commits just after the revocation.
    site.execute(f"INSERT INTO rejoins VALUES ({', '.join('?' * len(row))})", *row)
    with pytest.raises(InputError, match="revoked"):
        restore.confirm(site.server, ["bob"])
    assert ("bob", "active") not in site.statuses()


def test_a_device_cannot_fill_the_store_with_links_that_it_only_states(site, pair):
    alice, _ = pair
    restore.restore(site.path, back_up(site))
    expires = site.directory.now() + DAY
    statements = tuple(
        Statement("bob", b"", (Stated(number, expires, True),), (), None) for number in range(50)
    )
    caller = alice._caller()
    with caller.turn(60):
        caller.call(Sync("", 0, statements, b"", b""), context=bytes(8))
    assert 0 < site.query("SELECT COUNT(*) FROM links")[0][0] <= 8


def test_p12_holds_for_a_peer_whose_pin_is_damaged(site, pair):
    alice, bob = pair
    agree(alice, bob), alice.sync()
    Path(alice.home, "state/bob.pin").write_text("damaged")
    site.server.revoke("bob")
    alice.sync()
    with pytest.raises(StorageError, match=r"bob\.pin"):
        alice.session("bob")
