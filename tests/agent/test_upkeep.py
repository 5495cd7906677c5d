"""The agent's own calls: how few they are, whatever a server or another process does."""

import asyncio
import math
import queue
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from unittest.mock import patch

import pytest

from ska.agent.links import Prospects, uptime
from ska.agent.metrics import Metrics
from ska.agent.upkeep import ROUTINE_SECONDS, Upkeep
from ska.device.following import Follower
from ska.device.home.folder import Home
from ska.errors import Unavailable
from ska.protocol.sync import Output
from tests.agent.support import wait_for
from tests.harness import agree


@contextmanager
def keeping(device, watch, peers=(), **options):
    calls, prospects, loop = Counter(), Prospects(), asyncio.new_event_loop()

    def counted(name, work):
        setattr(device, name, lambda *a, **k: calls.update([name]) or work(*a, **k))

    for name, work in (("watch", watch), ("sync", device.sync), ("renew", device.renew)):
        counted(name, work)
    upkeep = Upkeep(device, prospects, Metrics(), **options)
    upkeep.want(peers)
    task = loop.create_task(upkeep.run())

    def run():
        with suppress(asyncio.CancelledError):
            loop.run_until_complete(task)

    thread = threading.Thread(target=run)
    thread.start()
    try:
        yield upkeep, prospects, calls
        assert not task.done()
    finally:
        loop.call_soon_threadsafe(task.cancel)
        thread.join()
        loop.close()


def refuse():
    raise Unavailable("busy; try again")


def hang():
    threading.Event().wait()


@pytest.mark.parametrize("watch", [lambda: True, lambda: False, refuse])
def test_no_answer_to_a_watch_and_no_unknown_peer_makes_the_agent_spin(deploy, watch):
    alice, began = deploy(link_lifetime=120).enrol("alice"), time.monotonic()
    with keeping(alice, watch, ["nobody"]) as (_, prospects, calls):
        wait_for(lambda: calls["watch"] >= 3 and "is unknown" in prospects.obstacle("nobody"))
    assert max(calls.values()) <= 5 + time.monotonic() - began
    assert not prospects.refusals


def test_a_watch_that_fails_once_costs_no_sync_and_news_of_a_few_peers_one_call(deploy):
    site = deploy(link_lifetime=120)
    alice, bob = site.enrol("alice"), site.enrol("bob")
    agree(alice, bob)
    answers, counters = queue.SimpleQueue(), "SELECT counter FROM devices WHERE name = 'alice'"
    with (
        patch.object(Upkeep, "_routine_at", return_value=math.inf),
        keeping(alice, lambda: answers.get()()) as (_, prospects, calls),
    ):
        wait_for(lambda: calls["watch"] == 1)
        answers.put(refuse)
        wait_for(lambda: calls["watch"] == 2)
        assert calls["sync"] == 1
        [(before,)] = site.query(counters)
        site.server.revoke("bob")
        answers.put(lambda: True)
        wait_for(lambda: "bob" in prospects.refusals)
        assert site.query(counters) == [(before + 1,)]


def test_news_ends_the_pause_after_a_failed_sync(deploy):
    site = deploy(link_lifetime=120)
    alice, bob = site.enrol("alice"), site.enrol("bob")
    agree(alice, bob)
    news = queue.SimpleQueue()
    with keeping(alice, news.get) as (upkeep, prospects, calls):
        wait_for(lambda: calls["watch"] == 1)
        upkeep._retries.step = lambda _: uptime() + 3600
        with patch.object(alice, "sync", side_effect=Unavailable("away")):
            upkeep.report({"bob": ()})
            wait_for(lambda: prospects.outage)
        site.server.revoke("bob")
        news.put(True)
        wait_for(lambda: "bob" in prospects.refusals)


def test_agents_that_sync_at_one_moment_do_not_stay_in_step(deploy):
    alice = deploy().enrol("alice")
    waits = [Upkeep(alice, Prospects(), None)._routine_at() - uptime() for _ in range(200)]
    assert min(waits) < ROUTINE_SECONDS / 4
    assert ROUTINE_SECONDS / 2 < max(waits) <= ROUTINE_SECONDS


def test_a_revocation_that_another_process_hears_is_not_missed(deploy):
    site = deploy()
    alice, _ = site.enrol("alice"), site.enrol("bob")
    with keeping(alice, hang, ["bob"]) as (_, prospects, _):
        wait_for(lambda: alice.link("bob"))
        site.server.revoke("bob")
        site.open(alice.home).sync()
        wait_for(lambda: "revoked" in prospects.refusals.get("bob", ""))


def test_changed_outputs_reach_the_server_and_removed_ones_leave_it(deploy):
    site = deploy()
    alice, _ = site.enrol("alice"), site.enrol("bob")
    with keeping(alice, hang) as (upkeep, _, _):
        upkeep.report({"bob": (Output("wireguard", "wg0", "stale", "a cause"),)})
        wait_for(lambda: site.query("SELECT * FROM reports"))
        upkeep.report({})
        wait_for(lambda: not site.query("SELECT * FROM reports"))


def test_a_look_tells_only_of_the_peers_that_have_changed(deploy):
    site = deploy()
    hub, *spokes = (site.enrol(name) for name in ("hub", "a", "b", "c"))
    for spoke in spokes[:2]:
        agree(hub, spoke)
    follower = Follower(Home(hub.home, site.device_clock))
    assert follower.look().peers.keys() == {"server", "a", "b"}
    assert follower.look().peers == {}

    agree(site.open(hub.home), spokes[2])
    [(name, outlook)] = follower.look().peers.items()
    assert (name, outlook.in_use) == ("c", True)
    assert (outlook.live_for, outlook.due_in) == pytest.approx((72 * 3600, 24 * 3600), abs=900)

    site.server_clock.skew = 30 * 3600
    hub.sync()
    peers = follower.look().peers
    assert [peers[name].due_in for name in "abc"] == [0, 0, 0]
