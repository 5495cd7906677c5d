"""The state machine on a simulated network, with real key trees behind it."""

import random
from contextlib import suppress
from itertools import pairwise
from statistics import median

import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from hypothesis import given, settings
from hypothesis import strategies as st

from ska.agent.outputs import refresh
from ska.agent.outputs.refresh import Issue, Message, Party, Send, Timing
from ska.errors import AuthenticationFailed, KeyUnavailable
from ska.protocol import keyid
from ska.protocol.crypto.secret import Secret
from ska.protocol.tree import Link

TIMING = Timing(120, 180)
ISSUER, COLLECTOR = 0, 1


def public(private):
    return X25519PrivateKey.from_private_bytes(private).public_key().public_bytes_raw()


PRIVATE = sorted((bytes([n]) * 32 for n in (1, 2)), key=public)
PARTIES = [Party(name, public(key)) for name, key in zip(("a", "b"), PRIVATE, strict=True)]


class World:
    def __init__(self):
        self.now = 0.0
        self.random = random.Random(1).randbytes
        self.links = [Link.plant(1, 0, 10**9, Secret(bytes(32)))] * 2
        self.ends = [self.begin(side) for side in (ISSUER, COLLECTOR)]
        self.flying, self.recorded, self.taking = [], [], {}
        self.taken = [0, 0]
        self.installed = [[], []]
        self.reachable = {ISSUER, COLLECTOR}

    def begin(self, side, peer=None):
        peer = peer or PARTIES[1 - side]
        return refresh.begin(
            PARTIES[side], Secret(PRIVATE[side]), peer, TIMING, self.random, self.now
        )

    def restart(self, side):
        self.ends[side] = self.begin(side)
        self.taking.pop(side, None)

    def act(self, side, action):
        if isinstance(action, Send):
            self.flying.append((1 - side, action.datagram))
            self.recorded.append((1 - side, action.datagram))
        elif action is not None:
            assert side not in self.taking
            self.taking[side] = action
            self.taken[side] += 1
        end, seen = self.ends[side], self.installed[side]
        if end.keyed_at is not None and end.key not in seen[-1:]:
            assert end.key not in seen, "an old key came back"
            seen.append(end.key)

    def deliver(self, side, datagram):
        self.act(side, self.ends[side].receive(datagram, self.now))

    def finish(self, side, fail=False):
        action, key = self.taking.pop(side), None
        if isinstance(action, Issue) and not fail:
            self.links[side], (key,) = self.links[side].issue("b", 1, 127, self.random)
        elif not fail:
            with suppress(KeyUnavailable):
                ids = [keyid.parse(action.key_id)]
                self.links[side], (key,) = self.links[side].collect("a", ids)
        self.act(side, self.ends[side].finish(key, self.now))

    def tick(self, seconds):
        self.now += seconds
        for side, end in enumerate(self.ends):
            action = end.tick(self.now)
            self.act(side, action if 1 - side in self.reachable else None)

    def settle(self, until=lambda: False):
        for _ in range(1000):
            if until() or not (self.flying or self.taking):
                return
            if self.flying:
                self.deliver(*self.flying.pop(0))
            else:
                self.finish(next(iter(self.taking)))
        raise AssertionError("the ends never fall silent")

    def run(self, seconds):
        for _ in range(seconds):
            self.tick(1)
            self.settle()

    @property
    def agreed(self):
        return self.ends[ISSUER].key == self.ends[COLLECTOR].key

    def announce(self):
        """Stop where the collector is about to get an announcement."""
        self.tick(1)
        self.settle(lambda: ISSUER in self.taking and not self.flying)
        self.finish(ISSUER)
        return self.flying.pop()[1]

    def forge(self, datagram, **change):
        """As someone who has broken X25519, and so holds the gate key."""
        message = Message(*refresh._BODY.unpack_from(datagram, refresh.HEADER_BYTES))
        return self.ends[ISSUER]._send(message._replace(**change)).datagram


@pytest.fixture
def world():
    return World()


def test_ends_that_start_together_use_one_key_a_period(world):
    assert not world.agreed
    for _ in range(600):
        world.run(1)
        assert world.agreed
    assert world.taken == [5, 5]
    assert world.installed[ISSUER] == world.installed[COLLECTOR]


@pytest.mark.parametrize("hub", [ISSUER, COLLECTOR])
def test_a_hub_refreshes_its_keys_in_few_batches_and_none_much_early(hub):
    worlds = [World() for _ in range(30)]
    refreshed = {world: [] for world in worlds}
    for now in range(480):
        refresh.gather((world.ends[hub] for world in worlds), TIMING, now + 1)
        for number, world in enumerate(worlds):
            # The spokes come up over one period, and the first never does.
            world.reachable = {ISSUER, COLLECTOR} if 0 < 4 * number <= now else set()
            world.run(1)
            refreshed[world] += [now] * (len(world.installed[hub]) - len(refreshed[world]))
    del refreshed[worlds[0]]
    assert all(world.agreed for world in refreshed)
    assert len({at for times in refreshed.values() for at in times if at >= 360}) <= 9
    gaps = [b - a for times in refreshed.values() for a, b in pairwise(times)]
    assert 105 <= min(gaps) <= max(gaps) <= 120
    assert median(gaps) >= 118


def test_one_tunnel_is_never_early(world):
    world.run(1)
    assert not refresh.gather([world.ends[ISSUER]], TIMING, 120)


@pytest.mark.parametrize("public_end", [ISSUER, COLLECTOR])
@pytest.mark.parametrize("restarted", [ISSUER, COLLECTOR])
def test_one_end_behind_nat_is_enough(world, public_end, restarted):
    world.reachable = {public_end}
    world.run(5)
    assert world.agreed
    world.restart(restarted)
    world.run(20)
    assert world.agreed


def test_a_key_gives_way_to_a_random_one_at_its_maximum_age(world):
    world.run(1)
    key, world.reachable = world.ends[ISSUER].key, set()
    world.run(179)
    assert world.agreed
    world.run(1)
    assert not world.agreed
    assert all(end.keyed_at is None and end.key != key for end in world.ends)


@pytest.mark.parametrize("restart", [False, True])
def test_replays_take_no_key_and_install_none(world, restart):
    world.run(300)
    recorded, taken = list(world.recorded), list(world.taken)
    if restart:
        world.restart(ISSUER)
        world.restart(COLLECTOR)
    keys = [end.key for end in world.ends]
    for side, datagram in recorded:
        world.deliver(side, datagram)
        if not restart:
            world.settle()
    assert (world.taken, [end.key for end in world.ends]) == (taken, keys)


def test_an_altered_or_reflected_announcement_changes_nothing(world):
    announcement = world.announce()
    altered = [
        announcement[:at] + bytes([announcement[at] ^ 1]) + announcement[at + 1 :]
        for at in range(len(announcement))
    ]
    for datagram in (*altered, announcement[:-1], announcement + b"\0", b""):
        with pytest.raises(AuthenticationFailed):
            world.deliver(COLLECTOR, datagram)
    with pytest.raises(AuthenticationFailed):
        world.deliver(ISSUER, announcement)

    world.deliver(COLLECTOR, announcement)
    world.settle()
    assert world.agreed
    assert world.taken == [1, 1]


@pytest.mark.parametrize(
    "peer", [PARTIES[ISSUER]._replace(name="c"), Party("a", public(bytes([3]) * 32))]
)
def test_names_and_public_keys_are_bound(world, peer):
    with pytest.raises(AuthenticationFailed):
        world.begin(COLLECTOR, peer).receive(world.announce(), world.now)


def test_an_announcement_that_is_held_back_expires(world):
    announcement = world.announce()
    world.now += refresh.CHALLENGE_SECONDS
    world.deliver(COLLECTOR, announcement)
    assert world.taken[COLLECTOR] == 0


def test_the_gate_key_alone_installs_nothing(world):
    announcement = world.announce()
    world.deliver(COLLECTOR, world.forge(announcement, proof=bytes(32)))
    world.finish(COLLECTOR)
    proof = Message(*refresh._BODY.unpack_from(announcement, refresh.HEADER_BYTES)).proof
    world.deliver(ISSUER, world.ends[COLLECTOR]._send(Message(bytes(16), proof=proof)).datagram)
    assert world.installed == [[], []]
    world.run(8)
    assert world.agreed


def test_the_gate_key_alone_causes_few_calls_and_burns_no_consumers_key(world):
    announcement, collector = world.announce(), world.ends[COLLECTOR]
    _, (consumers,) = world.links[ISSUER].issue("b", 1, 32, world.random)
    world.deliver(COLLECTOR, world.forge(announcement, key_id=keyid.read_hex(consumers.id)))
    assert world.taken[COLLECTOR] == 0

    for _ in range(400):
        world.now += 0.05
        world.deliver(COLLECTOR, world.forge(announcement, echo=collector._nonce))
        if COLLECTOR in world.taking:
            world.finish(COLLECTOR, fail=True)
    assert world.taken[COLLECTOR] == 4


def test_a_key_of_another_length_is_not_used(world):
    world.tick(1)
    world.settle(lambda: ISSUER in world.taking)
    _, (short,) = world.links[ISSUER].issue("b", 1, 32, world.random)
    assert world.ends[ISSUER].finish(short, world.now) is None


@pytest.mark.parametrize("side", [ISSUER, COLLECTOR])
def test_a_barred_end_stays_closed_until_it_is_let_back(world, side):
    world.run(120)
    world.tick(1)
    world.settle(lambda: side in world.taking)
    world.ends[side].bar(True)
    world.run(300)
    assert len(world.installed[side]) == 1
    assert world.ends[side].keyed_at is None
    world.ends[side].bar(False)
    world.run(8)
    assert world.agreed


@settings(max_examples=150)
@given(st.integers(0, 2**32), st.integers(1, 400))
def test_the_ends_converge_after_any_faults(seed, steps):
    world, dice = World(), random.Random(seed)
    for _ in range(steps):
        roll, side = dice.random(), dice.randrange(2)
        if roll < 0.55 and world.flying:
            flown = world.flying.pop(dice.randrange(len(world.flying)))
            if roll < 0.45:
                world.deliver(*flown)
        elif roll < 0.7 and side in world.taking:
            world.finish(side, fail=dice.random() < 0.2)
        elif roll < 0.85 and world.recorded:
            world.deliver(*dice.choice(world.recorded[-dice.choice((10, 1000)) :]))
        elif roll < 0.99:
            world.tick(dice.choice((0.5, 2, 2, 5, 40)))
        else:
            world.restart(side)
        issuer, collector = world.ends
        if not issuer._due(world.now) and collector.keyed_at is not None:
            assert world.agreed
        assert all(key in world.installed[COLLECTOR] for key in world.installed[ISSUER])
    world.run(15)
    assert world.agreed
