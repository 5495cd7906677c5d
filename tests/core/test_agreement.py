"""P1, and the life of invites, chains and links."""

import os
import shutil
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from ska import Device, SkaError
from ska.device.home import state
from ska.device.home.folder import Home
from ska.errors import ConfigError, InputError, KeyUnavailable, Refused, Unavailable
from ska.protocol import calls, tree
from ska.server import Server, rotation
from ska.server.service import upkeep
from ska.server.service.answers import Service
from ska.server.vault import VaultUnavailable
from tests.core.support import agree, contents

HOUR = 3600


@pytest.mark.parametrize("scheme", ["classic", "quantum", "hybrid"])
def test_p1_both_ends_get_the_same_key(world, scheme):
    alice, bob = (world.enrol(name, scheme=scheme) for name in ("alice", "bob"))
    keys = [agree(alice, bob), agree(bob, alice), world.agree_with_server(alice)]
    assert len({key.reveal() for key in keys}) == 3
    assert all(len(key.reveal()) == 32 and uuid.UUID(key.id).version == 8 for key in keys)


def test_p1_an_id_with_any_bit_wrong_is_an_error_and_loses_nothing(pair):
    alice, bob = pair
    key = alice.session("bob")
    for bit in range(128):
        with pytest.raises((KeyUnavailable, InputError)):
            bob.collect("alice", uuid.UUID(int=uuid.UUID(key.id).int ^ 1 << bit))
    assert bob.collect("alice", key.id).reveal() == key.reveal()


def test_p1_an_id_yields_nothing_to_a_third_device_or_to_its_issuer(world, pair):
    alice, _ = pair
    key = alice.session("bob")
    with pytest.raises(KeyUnavailable):
        world.enrol("carol").collect("alice", key.id)
    with pytest.raises(KeyUnavailable):
        alice.collect("bob", key.id)
    with pytest.raises(KeyUnavailable):
        world.server.collect("alice", key.id)


@pytest.mark.parametrize("count", [2, 16])
def test_a_scheme_of_the_operator_links_with_a_built_in_one(world, count):
    shares = (["ML-KEM-1024", "X25519"] * 8)[:count]
    world.reconfigure(
        bottom=f'[schemes.Strong]\nshares = {shares}\nkems = ["ML-KEM-1024"]\n'
        'signatures = ["ML-DSA-87", "ML-DSA-44"]'
    )
    alice, bob = world.enrol("alice", scheme="strong"), world.enrol("bob")
    alice.rekey()
    assert agree(alice, bob).id != agree(bob, alice).id


def test_a_scheme_with_one_classical_column_needs_permission(world):
    path = world.server.path / "ska.toml"
    invite = world.invite("old", scheme="classic")
    path.write_text(path.read_text().replace("allow_classic = true", ""))
    world.reconfigure(
        bottom='[schemes.weak]\nshares = ["ML-KEM-768", "X25519"]\nkems = ["ML-KEM-768"]\n'
        'signatures = ["Ed25519"]'
    )
    for scheme in ("classic", "weak"):
        with pytest.raises(ConfigError, match="not quantum-safe"):
            world.invite("alice", scheme=scheme)
    with pytest.raises(Refused, match="does not allow"):
        Device.enroll(invite, world.scratch / "old")


def test_post_quantum_and_classic_devices_never_link(world):
    modern, old = world.enrol("modern"), world.enrol("old", scheme="classic")
    for issuer, peer in ((modern, "old"), (old, "modern")):
        with pytest.raises(Refused, match="post-quantum"):
            issuer.session(peer)


def test_devices_link_only_within_a_group(world):
    red, both = world.enrol("red", groups=["red"]), world.enrol("both", groups=["RED", "default"])
    plain = world.enrol("plain")
    agree(red, both)
    agree(plain, both)
    with pytest.raises(Refused, match="groups"):
        red.session("plain")
    assert ("link denied", "red") in world.events()


def test_batches_are_all_or_nothing_and_span_links(world, pair):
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


@pytest.mark.parametrize(("count", "bits"), [(0, 256), (100_001, 256), (1, 257), (1, 1032), (1, 0)])
def test_a_batch_past_the_limits_is_refused(pair, count, bits):
    with pytest.raises(InputError):
        pair[0].sessions("bob", count, bits=bits)


def test_case_never_makes_two_devices(world):
    alice, bob = world.enrol("Alice"), world.enrol("BOB")
    with pytest.raises(InputError, match="already enrolled"):
        world.invite("aLiCe")
    key = alice.session("Bob")
    assert bob.collect("ALICE", key.id).reveal() == key.reveal()


@pytest.mark.parametrize("name", ["", "-a", "a b", "../x", "é", "\u212a", "x" * 64, "Server"])
def test_a_name_outside_the_alphabet_is_refused(world, name):
    with pytest.raises(InputError):
        world.server.invite(name, world.scratch / "invite")
    assert not (world.scratch / "invite").exists()


def test_a_live_link_makes_no_call_until_half_life(world, pair):
    alice, bob = pair
    first = agree(alice, bob)
    calls_made = len(world.recording)
    world.offset = HOUR / 2 - 10
    assert agree(alice, bob).id[:8] == first.id[:8]
    assert len(world.recording) == calls_made
    late = alice.session("bob")
    world.offset = HOUR / 2 + 10
    assert agree(alice, bob).id[:8] != first.id[:8]
    assert bob.collect("alice", late.id).reveal() == late.reveal()


def test_links_ride_out_an_outage_until_they_expire(world, pair):
    alice, bob = pair
    agree(alice, bob)
    world.down, world.offset = True, HOUR - 100
    agree(alice, bob)
    world.offset = HOUR + 1
    with pytest.raises(Unavailable):
        alice.session("bob")
    world.down = False
    agree(alice, bob)


def test_an_expired_link_is_purged_and_never_revives(world, pair):
    alice, bob = pair
    agree(alice, bob)
    key, to_server = alice.session("bob"), alice.session()
    world.offset = HOUR + 1
    with pytest.raises(KeyUnavailable, match="expired"):
        bob.collect("alice", key.id)
    with pytest.raises(KeyUnavailable, match="expired"):
        world.server.collect("alice", to_server.id)
    upkeep.purge(world.server, key.expires_at + 1)
    assert world.dump()["links"] == []
    world.offset = 0
    with pytest.raises(KeyUnavailable):
        bob.collect("alice", key.id)
    world.offset = HOUR + 1
    world.agree_with_server(alice)


def test_a_used_up_link_is_renewed(pair, monkeypatch):
    alice, bob = pair
    monkeypatch.setattr(tree, "HEIGHT", 2)
    monkeypatch.setattr(tree, "LEAVES", 4)
    assert len({agree(alice, bob).id[:8] for _ in range(9)}) == 3


def test_a_shorter_lifetime_reaches_enrolled_devices(world, pair):
    world.reconfigure("link_lifetime = 60")
    agree(*pair)
    assert pair[0].status().link_lifetime == 60


def test_a_collector_whose_clock_is_wrong_loses_no_link(world, pair):
    alice, bob = pair
    key = alice.session("bob")
    world.skew = -400
    with pytest.raises(Refused, match="clocks"):
        bob.collect("alice", key.id)
    world.skew = 400
    with pytest.raises(Refused, match="clocks"):
        bob.session("alice")
    world.skew = 0
    assert bob.collect("alice", key.id).reveal() == key.reveal()


def test_rekey_keeps_the_identity_and_incoming_links_and_replaces_the_rest(world, pair):
    alice, bob = pair
    outgoing, to_server = agree(alice, bob), alice.session()
    agree(bob, alice)
    incoming = bob.session("alice")
    before, (_, old_chain) = alice.status(), state.load(Home(alice.home))
    alice.rekey()
    _, new_chain = state.load(Home(alice.home))
    assert alice.status().fingerprint == before.fingerprint
    assert new_chain.mac_key != old_chain.mac_key
    assert new_chain.key != old_chain.step(new_chain.counter - old_chain.counter).key
    assert agree(alice, bob).id[:8] != outgoing.id[:8]
    assert world.agree_with_server(alice).id[:8] != to_server.id[:8]
    assert alice.collect("bob", incoming.id).reveal() == incoming.reveal()
    assert world.server.collect("alice", to_server.id).reveal() == to_server.reveal()


def test_a_rekey_outlives_a_rotation_between_its_two_calls(world, pair):
    def rotating(request):
        answer, world.carry = world.deliver(request), world.deliver
        rotation.rotate(world.server)
        return answer

    world.carry = rotating
    pair[0].rekey()
    assert pair[0].status().calls == 4
    world.agree_with_server(pair[0])


def test_a_rekey_without_the_vault_blocks_no_other_call(world, pair, monkeypatch):
    def away(items):
        raise VaultUnavailable("away")

    monkeypatch.setattr(world.server.vault, "unwrap", away)
    with pytest.raises(Unavailable, match="vault"):
        pair[0].rekey()
    agree(*pair)


@pytest.mark.parametrize(("lead", "reason"), [(1, "cloned"), (2, "stale")])
def test_a_copy_of_a_home_is_refused_and_audited(world, pair, lead, reason):
    alice, bob = pair
    copy = Device.open(shutil.copytree(alice.home, world.scratch / "copy"))
    for _ in range(lead):
        alice.repin("bob", bob.status().fingerprint)
    with pytest.raises(Refused) as refusal:
        copy.session("bob")
    assert refusal.value.reason == reason
    assert (f"{reason} home", "alice") in world.events()
    agree(alice, bob)


def test_a_server_that_is_behind_catches_up_within_a_bound(world, pair, monkeypatch):
    alice, bob = pair
    home = Home(alice.home)
    own, chain = state.load(home)
    with home.files() as files:
        files.save(own._replace(chain=chain.step(50)).change())
    monkeypatch.setattr(calls, "MAX_CATCH_UP", 49)
    with pytest.raises(Refused, match="too far behind"):
        alice.session("bob")
    monkeypatch.setattr(calls, "MAX_CATCH_UP", 50)
    agree(alice, bob)
    assert ("caught up", "alice") in world.events()


def test_a_call_that_ends_in_an_error_advances_the_chain(pair):
    alice, bob = pair
    with pytest.raises(Refused, match="nobody is unknown"):
        alice.session("nobody")
    assert (alice.status().calls, alice.status().pending_call) == (1, None)
    agree(alice, bob)


def test_open_links_are_limited_for_each_device(world, pair):
    world.reconfigure("max_links = 2")
    alice, bob = pair
    world.enrol("carol")
    key = alice.session("bob")
    with pytest.raises(Unavailable, match="open links"):
        alice.session("carol")
    bob.collect("alice", key.id)
    assert alice.session("carol").peer == "carol"


def test_a_pin_changes_only_by_repin_and_the_refused_key_is_not_lost(world, pair):
    alice, old_bob = pair
    agree(alice, old_bob)
    world.server.revoke("bob")
    bob = world.enrol("bob")
    key = bob.session("alice")
    with pytest.raises(Refused, match="--repin bob"):
        alice.collect("bob", key.id)
    with pytest.raises(Refused, match="another fingerprint"):
        alice.repin("bob", "00" * 32)
    assert alice.peers()[0].fingerprint == old_bob.status().fingerprint
    alice.repin("bob", bob.status().fingerprint.upper())
    assert alice.collect("bob", key.id).reveal() == key.reveal()
    agree(alice, bob)


def test_a_spent_or_expired_invite_is_refused_and_leaves_the_home_free(world):
    spent, lapsed, home = world.invite("alice"), world.invite("bob"), world.scratch / "home"
    Device.enroll(spent, world.scratch / "alice")
    with pytest.raises(Refused, match="already used"):
        Device.enroll(spent, home)
    assert ("invite reused", "alice") in world.events()
    world.offset = 8 * 24 * HOUR
    with pytest.raises(Refused, match="expired"):
        Device.enroll(lapsed, home)
    assert Device.enroll(world.invite("bob"), home).name == "bob"


def test_enrolment_never_overwrites_a_home(world, pair):
    invite, before = world.invite("carol"), contents(pair[0].home)
    with pytest.raises(SkaError, match="never overwritten"):
        Device.enroll(invite, pair[0].home)
    assert contents(pair[0].home) == before
    assert Device.enroll(invite, world.scratch / "carol").name == "carol"


def test_one_invite_raced_by_many_has_one_winner(world):
    invite = world.invite("alice")

    def attempt(number):
        try:
            return Device.enroll(invite, world.scratch / f"home{number}")
        except Refused:
            return None

    with ThreadPoolExecutor(8) as pool:
        [winner] = filter(None, pool.map(attempt, range(8)))
    world.agree_with_server(winner)


def test_the_loser_of_a_race_resends_the_winners_reply(world):
    def raced(request):
        with ThreadPoolExecutor(4) as pool:
            [answer] = set(pool.map(world.deliver, [request] * 4))
        return answer

    world.carry = raced
    alice, bob = world.enrol("alice"), world.enrol("bob")
    alice.rekey()
    agree(alice, bob)


def test_many_invites_are_made_all_or_none(world):
    (world.scratch / "c").write_text("mine")
    with pytest.raises(SkaError, match="already exists"):
        world.server.invite_many({name: world.scratch / name for name in "abc"})
    assert world.server.devices() == []
    assert not (world.scratch / "a").exists()
    assert (world.scratch / "c").read_text() == "mine"


def test_p11_a_revoked_device_is_refused_at_once_and_by_peers_within_a_lifetime(world, pair):
    alice, bob = pair
    carol = world.enrol("carol")
    agree(alice, bob)
    agree(bob, alice)
    held, unfetched, to_server = alice.session("bob"), alice.session("carol"), alice.session()
    world.server.revoke("alice")
    for attempt in (
        alice.rekey,
        lambda: carol.collect("alice", unfetched.id),
        lambda: carol.session("alice"),
        lambda: world.server.collect("alice", to_server.id),
    ):
        with pytest.raises(Refused):
            attempt()
    world.offset = HOUR / 2 + 1
    for _ in range(2):
        with pytest.raises(Refused, match="revoked"):
            bob.session("alice")
    world.down, world.offset = True, HOUR + 1
    with pytest.raises(KeyUnavailable, match="expired"):
        bob.collect("alice", held.id)


def test_p11_a_revocation_beats_a_call_that_is_under_way(world, pair, monkeypatch):
    prepare = Service._prepare

    def overtaken(*args):
        world.server.revoke("alice")
        return prepare(*args)

    monkeypatch.setattr(Service, "_prepare", overtaken)
    with pytest.raises(Refused, match="this device or its invite was revoked"):
        pair[0].repin("bob", pair[1].status().fingerprint)


def test_p11_a_revocation_needs_no_vault(world, pair):
    (world.server.path / "vault.json").unlink()
    with Server.open(world.server.path) as operator:
        operator.revoke("alice")
    with pytest.raises(Refused, match="was revoked"):
        pair[0].session("bob")


def test_p11_a_device_cannot_outlast_its_revocation_with_a_long_link(world, pair):
    alice, _ = pair
    home = Home(alice.home)
    alice.repin("bob", pair[1].status().fingerprint)
    with home.files() as files:
        files.save(state.find(home, files)._replace(link_lifetime=10 * HOUR).change())
    assert alice.session("bob").expires_at <= alice.status().keyed_at + HOUR + 60


def test_p2_the_server_collects_each_key_once(world, pair):
    key = world.agree_with_server(pair[0])
    with pytest.raises(KeyUnavailable, match="already collected"):
        world.server.collect("alice", key.id)


@pytest.mark.parametrize("skew", [-5000, -400, 1900])
def test_a_wrong_clock_does_not_make_every_key_a_call(world, skew):
    world.skew = skew
    alice = world.enrol("alice")
    for _ in range(3):
        world.agree_with_server(alice)
    assert alice.status().calls == 0


def test_a_clock_that_runs_ahead_costs_no_live_link(world, pair):
    first = agree(*pair)
    world.offset, world.skew = HOUR / 2, 400
    assert agree(*pair).id[:8] == first.id[:8]


def test_a_damaged_record_blocks_no_peer_and_can_be_revoked(world, pair):
    with world.server.store.database.writing() as cursor:
        cursor.execute("UPDATE devices SET secrets = ? WHERE name = 'bob'", b"damaged")
    pair[0].session("bob")
    world.server.revoke("bob")
    agree(pair[0], world.enrol("carol"))


def test_root_leaves_a_home_with_its_owner(pair):
    if os.geteuid():
        pytest.skip("changing a file's owner needs root")
    for path in (f"{pair[0].home}/state", *contents(pair[0].home)):
        os.chown(path, 65534, 65534)
    agree(*pair)
    assert {path.stat().st_uid for path in contents(pair[0].home)} == {65534}
