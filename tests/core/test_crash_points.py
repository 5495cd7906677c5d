"""`kill -9` at each act on disk of a sync, a rekey, a rejoin and each kind of enrolment."""

import itertools
import os
from contextlib import suppress
from functools import partial

import pytest

from ska.errors import KeyUnavailable, Refused, SkaError
from ska.protocol.tree import NODE_BYTES
from tests.core.support import state_of
from tests.core.thief import haul, yields
from tests.fleet.support import DAY, copy
from tests.harness import agree


class Killed(BaseException):
    pass


def cut_short(step, action, acts=("fdatasync", "replace", "unlink", "mkdir", "rmdir")):
    """Stop `action` at its `step`-th act on disk, and let nothing that it runs later act either.

    That leaves what `kill -9` would, and needs no server in another process.
    """
    steps, dead = itertools.count(), []

    def fatal(function, *args, **kwargs):
        if dead or next(steps) == step:
            dead.append(function)
            raise Killed
        return function(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch, suppress(Killed):
        for name in acts:
            patch.setattr(os, name, partial(fatal, getattr(os, name)))
        action()
    return bool(dead)


@pytest.fixture
def each_step(site):
    """Yield a way to crash at each step in turn, and two new devices that have links both ways."""
    site.configure(max_call_rate=1_000_000)

    def steps():
        died = [True]
        for step in itertools.count():
            if not died[-1]:
                assert step > 3
                return
            alice, bob = site.enrol(scheme="classic"), site.enrol(scheme="classic")
            agree(alice, bob), agree(bob, alice)
            yield (lambda action, step=step: died.append(cut_short(step, action))), alice, bob

    return steps()


def check_sound(site, device, peer):
    for each in (device, peer):
        assert each.sync().problems == []
    status = device.status()
    assert (status.standing, status.pending_call, status.problems) == ("active", None, [])
    agree(device, peer), agree(peer, device), site.agree_with_server(device)
    assert not site.server.is_halted()


def collects_once(collector, issuer, key):
    assert collector.collect(issuer.name, key.id).reveal() == key.reveal()
    with pytest.raises(KeyUnavailable, match="already collected"):
        collector.collect(issuer.name, key.id)


@pytest.mark.parametrize("act", ["sync", "rekey"])
def test_p9_a_crash_in_a_sync_or_a_rekey_loses_no_key_and_keeps_no_old_prekey(site, each_step, act):
    for crash, alice, bob in each_step:
        held = bob.session(alice.name)
        bob.rekey()
        offered = bob.session(alice.name)
        # So this sync fetches an offer, and rekeys.
        site.time.advance(DAY if act == "sync" else 0)
        crash(getattr(alice, act))
        alice = site.open(alice.home)
        alice.sync() if act == "sync" else alice.rekey()
        assert [each.number > 0 for each in state_of(alice.home).prekeys] == [True]
        collects_once(alice, bob, held), collects_once(alice, bob, offered)
        check_sound(site, alice, bob)


def test_p11_a_crash_while_hearing_of_a_revocation_does_not_lose_it(site, each_step):
    for crash, alice, bob in each_step:
        held = bob.session(alice.name)
        site.server.revoke(bob.name)
        crash(alice.sync)
        alice.sync()
        site.wire.down = True
        for attempt in (
            partial(alice.session, bob.name),
            partial(alice.collect, bob.name, held.id),
        ):
            with pytest.raises(Refused, match="was revoked"):
                attempt()
        site.wire.down = False


@pytest.mark.parametrize("half", ["asking", "admitted"])
def test_p2_p17_a_crash_in_a_rejoin_revives_no_key_and_needs_no_invite(site, each_step, half):
    def asks(device):
        with pytest.raises(Refused, match="asked to rejoin"):
            device.sync()

    for crash, alice, bob in each_step:
        stale = site.open(copy(site, alice.home))
        taken = agree(bob, alice)
        alice.rekey()
        if half == "asking":
            crash(partial(asks, stale))
        asks(stale)
        site.server.confirm([alice.name])
        if half == "admitted":
            crash(stale.sync)
        with pytest.raises(SkaError):
            stale.collect(bob.name, taken.id)
        check_sound(site, stale, bob)


def test_p9_a_crash_in_an_enrolment_by_token_takes_one_use(site, each_step):
    for crash, _, bob in each_step:
        name, home = f"{bob.name}-gw", site.file()
        token = site.server.token(name, site.file(), uses=1, scheme="classic").file
        crash(partial(site.use, token, home, name=name))
        check_sound(site, site.use(token, home, name=name), bob)
        assert [each.status for each in site.server.devices(prefix=name)] == ["active"]


def test_p6_p9_a_crash_in_a_replacement_in_the_same_home_is_finished_by_a_rerun(site, each_step):
    for crash, alice, bob in each_step:
        old, invite = state_of(alice.home), site.invite(alice.name, replace=True)
        crash(partial(site.use, invite, alice.home))
        site.wire.down = True
        key = site.open(alice.home).session()
        site.wire.down = False
        roots = {blob[4:] for blob in haul(alice.home) if len(blob) == NODE_BYTES}
        assert not yields(roots, key)
        new = site.use(invite, alice.home)
        assert new.status().fingerprint != old.fingerprint
        assert [peer.name for peer in new.peers()] == [bob.name]
        assert os.listdir(new.home) == ["state"]
        check_sound(site, new, bob)
