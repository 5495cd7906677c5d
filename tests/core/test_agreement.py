"""P1, and the life of invites, chains and links."""

import os
import random
import shutil
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from ska import SkaError
from ska.device import linking
from ska.device.home.folder import Home
from ska.errors import ConfigError, InputError, KeyUnavailable, Refused, Unavailable
from ska.protocol import calls, links, tree
from ska.protocol.messages import Kind
from ska.server import Server, rotation
from ska.server.service.answers import Admitted
from ska.server.vault import VaultUnavailable
from tests.core.support import change_state, contents, opened, state_of
from tests.fleet.support import DAY, HOUR, MINUTE, keep_up
from tests.harness import agree

LIFETIME = links.DEFAULT_LIFETIME


@pytest.mark.parametrize("scheme", ["classic", "quantum", "hybrid"])
def test_p1_both_ends_get_the_same_key(site, scheme):
    alice, bob = (site.enrol(name, scheme=scheme) for name in ("alice", "bob"))
    keys = [agree(alice, bob), agree(bob, alice), site.agree_with_server(alice)]
    assert len({key.reveal() for key in keys}) == 3
    assert all(len(key.reveal()) == 32 and uuid.UUID(key.id).version == 8 for key in keys)


def test_p1_an_id_with_any_bit_wrong_is_an_error_and_loses_nothing(pair):
    alice, bob = pair
    key = alice.session("bob")
    for bit in range(128):
        with pytest.raises((KeyUnavailable, InputError)):
            bob.collect("alice", uuid.UUID(int=uuid.UUID(key.id).int ^ 1 << bit))
    assert bob.collect("alice", key.id).reveal() == key.reveal()


def test_p1_an_id_yields_nothing_to_a_third_device_or_to_its_issuer(site, pair):
    alice, _ = pair
    key = alice.session("bob")
    with pytest.raises(KeyUnavailable):
        site.enrol("carol").collect("alice", key.id)
    with pytest.raises(KeyUnavailable):
        alice.collect("bob", key.id)
    with pytest.raises(KeyUnavailable):
        site.server.collect("alice", key.id)


@pytest.mark.parametrize("count", [2, 16])
def test_a_scheme_of_the_operator_links_with_a_built_in_one(site, count):
    shares = (["ML-KEM-1024", "X25519"] * 8)[:count]
    site.configure(
        f'[schemes.Strong]\nshares = {shares}\nkems = ["ML-KEM-1024"]\n'
        'signatures = ["ML-DSA-87", "ML-DSA-44"]'
    )
    alice, bob = site.enrol("alice", scheme="strong"), site.enrol("bob")
    alice.rekey()
    assert agree(alice, bob).id != agree(bob, alice).id


def test_a_scheme_with_one_classical_column_needs_permission(site):
    invite = site.invite("old", scheme="classic")
    site.configure(
        '[schemes.weak]\nshares = ["ML-KEM-768", "X25519"]\nkems = ["ML-KEM-768"]\n'
        'signatures = ["Ed25519"]',
        allow_classic=None,
    )
    for scheme in ("classic", "weak"):
        with pytest.raises(ConfigError, match="not quantum-safe"):
            site.invite("alice", scheme=scheme)
    with pytest.raises(Refused, match="does not allow"):
        site.use(invite, site.scratch / "old")


def test_post_quantum_and_classic_devices_never_link(site):
    modern, old = site.enrol("modern"), site.enrol("old", scheme="classic")
    for issuer, peer in ((modern, "old"), (old, "modern")):
        with pytest.raises(Refused, match="post-quantum"):
            issuer.session(peer)


def test_devices_link_only_within_a_group(site):
    red, both = site.enrol("red", groups=["red"]), site.enrol("both", groups=["RED", "default"])
    plain = site.enrol("plain")
    agree(red, both)
    agree(plain, both)
    with pytest.raises(Refused, match="in no group"):
        red.session("plain")
    assert ("link denied", "red") in site.events()


def test_batches_are_all_or_nothing_and_span_links(site, pair):
    alice, bob = pair
    keys = alice.sessions("bob", 50, bits=512)
    alice.rekey()
    keys += alice.sessions("bob", 50, bits=128)
    keys = keys[::3] + keys[1::3] + keys[2::3]
    ids = [key.id for key in keys]
    with pytest.raises(KeyUnavailable):
        bob.collect_many("alice", [*ids, ids[0]])
    got = bob.collect_many("alice", ids)
    assert [(key.id, key.reveal()) for key in got] == [(key.id, key.reveal()) for key in keys]
    assert {len(key.reveal()) for key in got} == {16, 64}


@pytest.mark.parametrize("peer", ["bob", None])
def test_the_largest_batch_can_be_collected_in_any_order(site, pair, peer):
    alice, bob = pair
    keys = alice.sessions(peer, tree.MAX_BATCH)
    # Every other key first, which leaves the most to remember.
    halves = keys[1::2], keys[::2]
    for half in halves:
        random.Random(1).shuffle(half)
        for at in range(0, len(half), 10_000):
            batch = half[at : at + 10_000]
            got = (bob if peer else site.server).collect_many("alice", [key.id for key in batch])
            assert [key.reveal() for key in got] == [key.reveal() for key in batch]


@pytest.mark.parametrize(("count", "bits"), [(0, 256), (100_001, 256), (1, 257), (1, 1032), (1, 0)])
def test_a_batch_past_the_limits_is_refused(pair, count, bits):
    with pytest.raises(InputError):
        pair[0].sessions("bob", count, bits=bits)


def test_case_never_makes_two_devices(site):
    alice, bob = site.enrol("Alice"), site.enrol("BOB")
    with pytest.raises(InputError, match="already enrolled"):
        site.invite("aLiCe")
    key = alice.session("Bob")
    assert bob.collect("ALICE", key.id).reveal() == key.reveal()


@pytest.mark.parametrize("name", ["", "-a", "a b", "../x", "é", "\u212a", "x" * 64, "Server"])
def test_a_name_outside_the_alphabet_is_refused(site, name):
    with pytest.raises(InputError):
        site.server.invite(name, site.scratch / "invite")
    assert not (site.scratch / "invite").exists()


def test_a_live_link_makes_no_call_between_syncs_and_serves_a_third_of_its_life(site, pair):
    alice, bob = pair
    first = agree(alice, bob)
    calls_made = len(site.wire.recording)
    site.time.passed = 2 * MINUTE
    assert agree(alice, bob).id[:8] == first.id[:8]
    assert len(site.wire.recording) == calls_made
    site.time.passed = LIFETIME / 3 - HOUR
    late = alice.session("bob")
    bob.sync(), alice.sync()
    assert agree(alice, bob).id[:8] == first.id[:8]
    site.time.passed = LIFETIME / 3
    alice.session("bob")
    bob.sync(), alice.sync()
    assert agree(alice, bob).id[:8] != first.id[:8]
    assert bob.collect("alice", late.id).reveal() == late.reveal()


def test_links_ride_out_an_outage_until_they_expire(site, pair):
    alice, bob = pair
    agree(alice, bob)
    site.wire.down = True
    site.time.passed = LIFETIME - 10 * MINUTE
    agree(alice, bob)
    site.time.passed = LIFETIME + 1
    with pytest.raises(Unavailable):
        alice.session("bob")
    site.wire.down = False
    agree(alice, bob)


def test_an_expired_link_is_purged_and_never_revives(site, pair):
    alice, bob = pair
    agree(alice, bob)
    key, to_server = alice.session("bob"), alice.session()
    site.time.passed = LIFETIME + 1
    with pytest.raises(KeyUnavailable, match="expired"):
        bob.collect("alice", key.id)
    with pytest.raises(KeyUnavailable, match="expired"):
        site.server.collect("alice", to_server.id)
    keep_up(site, DAY + 2 * HOUR)
    assert site.query("SELECT id FROM links WHERE expires <= ?", key.expires_at) == []
    site.server_clock.skew = site.device_clock.skew = -site.time.passed
    bob.sync()
    with Home(bob.home).files() as files:
        assert files.links("alice").incoming == ()
    for end, issued in ((bob, key), (site.server, to_server)):
        with pytest.raises(KeyUnavailable):
            end.collect("alice", issued.id)
    site.server_clock.skew = site.device_clock.skew = 0
    site.agree_with_server(alice)


def test_a_used_up_link_is_renewed(pair, monkeypatch):
    alice, bob = pair
    monkeypatch.setattr(tree, "HEIGHT", 2)
    monkeypatch.setattr(tree, "LEAVES", 4)
    assert len({agree(alice, bob).id[:8] for _ in range(9)}) == 3


def test_a_shorter_lifetime_reaches_enrolled_devices(site, pair):
    site.configure(link_lifetime=60)
    agree(*pair)
    assert pair[0].status().link_lifetime == 60


def test_rekey_keeps_the_identity_and_incoming_links_and_replaces_the_rest(site, pair):
    alice, bob = pair
    outgoing, to_server = agree(alice, bob), alice.session()
    agree(bob, alice)
    incoming = bob.session("alice")
    before, old_chain = alice.status(), state_of(alice.home).chain
    alice.rekey()
    new_chain = state_of(alice.home).chain
    assert alice.status().fingerprint == before.fingerprint
    assert new_chain.mac_key != old_chain.mac_key
    assert new_chain.key != old_chain.step(new_chain.counter - old_chain.counter).key
    assert agree(alice, bob).id[:8] != outgoing.id[:8]
    assert site.agree_with_server(alice).id[:8] != to_server.id[:8]
    assert alice.collect("bob", incoming.id).reveal() == incoming.reveal()
    assert site.server.collect("alice", to_server.id).reveal() == to_server.reveal()


def test_a_rekey_outlives_a_rotation_between_its_two_calls(site, pair):
    def rotating(request):
        answer, site.wire.carry = site.wire.deliver(request), site.wire.deliver
        rotation.rotate(site.server)
        return answer

    site.wire.carry = rotating
    pair[0].rekey()
    assert state_of(pair[0].home).prekey_number > 0
    assert [opened(site, *each)[0][4] for each in site.wire.recording].count(Kind.REKEY) == 2
    site.agree_with_server(pair[0])


def test_a_rekey_without_the_vault_blocks_no_other_call(site, pair, monkeypatch):
    def away(items):
        raise VaultUnavailable("away")

    monkeypatch.setattr(site.directory.vault, "unwrap", away)
    with pytest.raises(Unavailable, match="vault"):
        pair[0].rekey()
    agree(*pair)


@pytest.mark.parametrize(("lead", "reason"), [(1, "cloned"), (2, "stale")])
def test_a_copy_of_a_home_is_refused_and_audited(site, pair, lead, reason):
    alice, bob = pair
    copy = site.open(shutil.copytree(alice.home, site.scratch / "copy"))
    for _ in range(lead):
        with pytest.raises(Refused, match="nobody is unknown"):
            alice.session("nobody")
    with pytest.raises(Refused) as refusal:
        copy.session("bob")
    assert refusal.value.reason == reason
    assert (f"{reason} home", "alice") in site.events()
    agree(alice, bob)


def test_a_server_that_is_behind_catches_up_within_a_bound(site, pair, monkeypatch):
    alice, bob = pair
    change_state(alice.home, chain=state_of(alice.home).chain.step(50))
    monkeypatch.setattr(calls, "MAX_CATCH_UP", 49)
    with pytest.raises(Refused, match="too far behind"):
        alice.session("bob")
    monkeypatch.setattr(calls, "MAX_CATCH_UP", 50)
    agree(alice, bob)
    assert ("caught up", "alice") in site.events()


def test_a_call_that_ends_in_an_error_advances_the_chain(pair):
    alice, bob = pair
    with pytest.raises(Refused, match="nobody is unknown"):
        alice.session("nobody")
    assert (alice.status().calls, alice.status().pending_call) == (1, None)
    agree(alice, bob)


def test_open_links_are_limited_for_each_device(site, pair):
    site.configure(max_links=2)
    alice, bob = pair
    site.enrol("carol"), site.enrol("dave")
    key = alice.session("bob")
    alice.session("dave")
    with pytest.raises(Unavailable, match="open links"):
        alice.session("carol")
    bob.collect("alice", key.id)
    assert alice.session("carol").peer == "carol"


def test_a_pin_changes_only_by_repin_and_the_refused_key_is_not_lost(site, pair):
    alice, old_bob = pair
    agree(alice, old_bob)
    site.server.revoke("bob")
    bob = site.enrol("bob")
    key = bob.session("alice")
    with pytest.raises(Refused, match="--repin bob"):
        alice.collect("bob", key.id)
    with pytest.raises(Refused, match="another fingerprint"):
        alice.repin("bob", "00" * 32)
    assert alice.peers()[0].fingerprint == old_bob.status().fingerprint
    alice.repin("bob", bob.status().fingerprint.upper())
    assert alice.collect("bob", key.id).reveal() == key.reveal()
    agree(alice, bob)


def test_a_spent_or_expired_invite_is_refused_and_leaves_the_home_free(site):
    spent, lapsed, home = site.invite("alice"), site.invite("bob"), site.scratch / "home"
    site.use(spent, site.scratch / "alice")
    with pytest.raises(Refused, match="already used"):
        site.use(spent, home)
    assert ("invite reused", "alice") in site.events()
    site.time.passed = 8 * 24 * HOUR
    with pytest.raises(Refused, match="expired"):
        site.use(lapsed, home)
    assert site.use(site.invite("bob"), home).name == "bob"


def test_enrolment_never_overwrites_a_home(site, pair):
    invite, before = site.invite("carol"), contents(pair[0].home)
    with pytest.raises(SkaError, match="never overwritten"):
        site.use(invite, pair[0].home)
    assert contents(pair[0].home) == before
    assert site.use(invite, site.scratch / "carol").name == "carol"


def test_one_invite_raced_by_many_has_one_winner(site):
    invite = site.invite("alice")

    def attempt(number):
        try:
            return site.use(invite, site.scratch / f"home{number}")
        except Refused:
            return None

    with ThreadPoolExecutor(8) as pool:
        [winner] = filter(None, pool.map(attempt, range(8)))
    site.agree_with_server(winner)


def test_the_loser_of_a_race_resends_the_winners_reply(site):
    def raced(request):
        with ThreadPoolExecutor(4) as pool:
            answers = list(pool.map(site.wire.deliver, [request] * 4))
        assert len({opened(site, request, answer) for answer in answers}) == 1
        return answers[0]

    site.wire.carry = raced
    alice, bob = site.enrol("alice"), site.enrol("bob")
    alice.rekey()
    agree(alice, bob)


def test_many_invites_are_made_all_or_none(site):
    (site.scratch / "c").write_text("mine")
    with pytest.raises(SkaError, match="already exists"):
        site.server.invite_many({name: site.scratch / name for name in "abc"})
    assert site.server.devices() == []
    assert not (site.scratch / "a").exists()
    assert (site.scratch / "c").read_text() == "mine"


def test_p11_a_revoked_device_is_refused_at_once_and_by_peers_within_a_lifetime(site, pair):
    alice, bob = pair
    carol = site.enrol("carol")
    agree(alice, bob)
    agree(bob, alice)
    held, unfetched, to_server = alice.session("bob"), alice.session("carol"), alice.session()
    site.server.revoke("alice")
    for attempt in (
        alice.rekey,
        lambda: carol.collect("alice", unfetched.id),
        lambda: carol.session("alice"),
        lambda: site.server.collect("alice", to_server.id),
    ):
        with pytest.raises(Refused):
            attempt()
    site.wire.down = True
    site.time.passed = LIFETIME + 1
    with pytest.raises(KeyUnavailable, match="expired"):
        bob.collect("alice", held.id)
    with pytest.raises(Unavailable):
        bob.session("alice")
    site.wire.down = False
    for _ in range(2):
        with pytest.raises(Refused, match="revoked"):
            bob.session("alice")


def test_p11_a_revocation_beats_a_call_that_is_under_way(site, pair):
    def overtaken(request):
        door, dispatcher = site.service.door, site.service._dispatcher
        visit = door.open(request)
        admitted = Admitted(visit, door.hear(visit), dispatcher.authenticate(visit.letter.message))
        site.server.revoke("alice")
        return site.service.finish(admitted).body

    site.wire.carry = overtaken
    with pytest.raises(Refused, match="this device or its invite was revoked"):
        pair[0].repin("bob", pair[1].status().fingerprint)


def test_p11_a_revocation_needs_no_vault(site, pair):
    (site.path / "vault.json").unlink()
    with Server.open(site.path) as operator:
        operator.revoke("alice")
    with pytest.raises(Refused, match="was revoked"):
        pair[0].session("bob")


def test_p11_a_device_cannot_outlast_its_revocation_with_a_long_link(site, pair, monkeypatch):
    alice, _ = pair
    lookup = linking._lookup
    with monkeypatch.context() as patch:
        patch.setattr(linking, "_lookup", lambda *args: (lookup(*args)[0], LIFETIME + 1))
        with pytest.raises(Unavailable, match="settings"):
            alice.session("bob")
    assert alice.session("bob").expires_at <= site.time.now() + LIFETIME


def test_p2_the_server_collects_each_key_once(site, pair):
    key = site.agree_with_server(pair[0])
    with pytest.raises(KeyUnavailable, match="already collected"):
        site.server.collect("alice", key.id)


@pytest.mark.parametrize("skew", [-5000, -400, 1900])
def test_a_wrong_clock_does_not_make_every_key_a_call(site, skew):
    site.device_clock.skew = skew
    alice = site.enrol("alice")
    for _ in range(3):
        site.agree_with_server(alice)
    assert alice.status().calls == 0


def test_a_clock_that_runs_ahead_costs_no_live_link(site, pair):
    first = agree(*pair)
    site.time.passed, site.device_clock.skew = HOUR, LIFETIME
    assert agree(*pair).id[:8] == first.id[:8]


def test_a_damaged_record_blocks_no_other_device_and_can_be_revoked(site, pair):
    site.execute("UPDATE devices SET secrets = ? WHERE name = 'bob'", b"damaged")
    site.agree_with_server(pair[0])
    agree(pair[0], site.enrol("dave"))
    with pytest.raises(Unavailable, match="is damaged"):
        pair[0].session("bob")
    site.server.revoke("bob")
    agree(pair[0], site.enrol("carol"))


def test_root_leaves_a_home_with_its_owner(pair):
    if os.geteuid():
        pytest.skip("changing a file's owner needs root")
    for path in (f"{pair[0].home}/state", *contents(pair[0].home)):
        os.chown(path, 65534, 65534)
    agree(*pair)
    assert {path.stat().st_uid for path in contents(pair[0].home)} == {65534}
