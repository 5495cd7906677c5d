"""P2 and P9, with real processes, a real server and `kill -9`."""

import itertools
import json
import os
import resource
import shutil
import signal
import sys
from contextlib import suppress
from functools import partial

import pytest

from ska import Device
from ska.errors import KeyUnavailable, StorageError, Unavailable
from ska.server.throwaway import ServerProcess
from tests.core.support import contents, fork, killed
from tests.harness import agree


def test_p9_kill_at_any_point_of_an_enrolment_needs_no_new_invite(live):
    for step in itertools.count():
        invite, home = live.invite(f"enrol{step}"), live.scratch / f"enrol{step}"
        died = killed(step, lambda: Device.enroll(invite, home))  # noqa: B023
        try:
            device = Device.open(home)
        except StorageError:
            device = Device.enroll(invite, home)
        live.agree_with_server(device)
        device.rekey()
        if not died:
            break
    assert step > 10


@pytest.mark.parametrize("act", ["issue", "collect", "rekey"])
def test_p2_p9_kill_at_any_point_of_a_call_repeats_no_key_and_locks_nobody_out(live, act):
    for step in itertools.count():
        alice, bob = (live.enrol(f"{act}{step}{end}") for end in "ab")
        keys = alice.sessions(bob.name, 2) if act != "issue" else []
        released = live.scratch / f"{act}{step}.id"
        action = {
            "issue": lambda: released.write_text(alice.session(bob.name).id),  # noqa: B023
            "collect": lambda: released.write_text(bob.collect(alice.name, keys[0].id).id),  # noqa: B023
            "rekey": alice.rekey,
        }[act]
        died = killed(step, action)
        if keys:
            assert bob.collect(alice.name, keys[1].id).reveal() == keys[1].reveal()
        if released.exists():
            if act == "issue":
                bob.collect(alice.name, released.read_text())
            with pytest.raises(KeyUnavailable, match="already collected"):
                bob.collect(alice.name, released.read_text())
        agree(alice, bob)
        agree(bob, alice)
        live.agree_with_server(alice)
        if not died:
            break
    assert step > 10


def test_p2_a_key_is_on_disk_before_it_is_released(live, monkeypatch):
    alice, bob = live.enrol("sync-a"), live.enrol("sync-b")
    agree(alice, bob)
    acts = []
    for name in ("pwrite", "fdatasync", "fsync"):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *a, f=real: (acts.append(f.__name__), f(*a))[1])
    bob.collect_many(alice.name, [key.id for key in alice.sessions(bob.name, 100)])
    assert acts == ["pwrite", "fdatasync"] * 2


def test_p2_sixteen_processes_on_one_home_never_share_a_key(live):
    alice, bob = live.enrol("many-a"), live.enrol("many-b")

    def in_sixteen(work, name):
        paths = [live.scratch / f"{name}{number}" for number in range(16)]
        for process in [fork(lambda p=p: p.write_text(json.dumps(work()))) for p in paths]:
            process.join()
        return [tuple(row) for path in paths for row in json.loads(path.read_text())]

    def issue():
        keys = [Device.open(alice.home).session(bob.name) for _ in range(20)]
        return [(key.id, key.reveal().hex()) for key in keys]

    def collect():
        got = []
        for key_id, _ in issued:
            with suppress(KeyUnavailable):
                got.append((key_id, bob.collect(alice.name, key_id).reveal().hex()))
        return got

    issued = in_sixteen(issue, "issued")
    assert len({key for _, key in issued}) == 320
    assert sorted(in_sixteen(collect, "collected")) == sorted(issued)


def test_p2_a_disk_that_takes_no_more_releases_no_key_and_loses_none(live):
    alice, bob = live.enrol("full-a"), live.enrol("full-b")
    agree(alice, bob)
    waiting = alice.session(bob.name)
    before = contents(alice.home), contents(bob.home)

    def starved():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (50, 50))
        for attempt in (alice.session, alice.rekey, lambda: bob.collect(alice.name, waiting.id)):
            with pytest.raises(StorageError, match="free space"):
                attempt()

    process = fork(starved)
    process.join()
    assert process.exitcode == 0
    assert alice.status().problems == bob.status().problems == []
    assert (contents(alice.home), contents(bob.home)) == before
    assert bob.collect(alice.name, waiting.id).reveal() == waiting.reveal()


def test_p2_a_home_restored_from_a_snapshot_issues_no_old_key(live):
    alice = live.enrol("snapshot")
    copy = Device.open(shutil.copytree(alice.home, live.scratch / "snapshot-copy"))
    old = {key.reveal() for key in alice.sessions(None, 100)}
    assert old.isdisjoint(key.reveal() for key in copy.sessions(None, 100))


def test_p9_the_server_may_die_on_either_side_of_any_commit(deploy):
    site = deploy(nodes=1)
    command = [sys.executable, "-m", "tests.core.crashing_server"]
    with ServerProcess(site.path, site.urls[0], command=command) as process:

        def survive(plan, action):
            (site.path / "crash").write_text(plan)
            with pytest.raises(Unavailable):
                action()
            assert (site.path / "crash").read_text() == ""
            process.kill()
            process.start()
            return action()

        bob = site.enrol("bob")
        for moment in ("before", "after"):
            alice = survive(moment, partial(site.use, site.invite(moment), site.file()))
            key = survive(f"{moment} {moment}", partial(alice.session, "bob"))
            assert survive(moment, partial(bob.collect, moment, key.id)).reveal() == key.reveal()
            survive(f"{moment} {moment}", alice.rekey)
            agree(alice, bob)
            site.agree_with_server(alice)
