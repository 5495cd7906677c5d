"""Watches, against a real `ska serve`."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from ska.common.addresses import free_port
from ska.errors import Unavailable
from ska.protocol.envelope import PATH, WATCH_SECONDS, Status
from ska.server.http.watches import Watches
from tests.harness import agree
from tests.harness.commands import ska_json
from tests.harness.transports import Through
from tests.server.support import call, head, tls, tls_client, until_closed, wait_for_metric, workers

# Well short of the time at which a watch ends by itself.
WOKEN = WATCH_SECONDS / 2


@pytest.fixture
def pool():
    with ThreadPoolExecutor(40) as threads:
        yield threads


def settled(*devices):
    for device in devices * 2:
        device.sync()


@pytest.mark.parametrize("kind", ["embedded-sqlite", "cosmian-postgres"])
def test_a_revocation_through_another_node_wakes_those_it_concerns(pool, deploy, kind):
    site = deploy(kind, nodes=2)
    site.configure(metrics=f"127.0.0.1:{free_port()}")
    site.nodes[0].start()
    alice, bob, carol = map(site.enrol, ("alice", "bob", "carol"))
    agree(alice, bob)
    settled(alice, bob, carol)
    *concerned, other = (pool.submit(device.watch) for device in (alice, bob, carol))
    wait_for_metric(site, 3, "ska_watches")
    elsewhere = site.scratch / "node-1" if "postgres" in kind else site.path
    ska_json("revoke", "bob", "--dir", elsewhere)
    assert [watch.result(WOKEN) for watch in concerned] == [True, True]
    assert not other.done()
    # A stop answers the rest.
    assert site.nodes[0].stop() == 0
    assert other.result(WOKEN) is False


def test_each_offer_in_a_row_wakes_its_collector(pool, metered):
    site = metered().start()
    alice = site.enrol("alice")
    for peer in [site.enrol() for _ in range(4)]:
        settled(alice)
        watch = pool.submit(alice.watch)
        wait_for_metric(site, 1, "ska_watches")
        peer.session("alice")
        assert watch.result(WOKEN)
        wait_for_metric(site, 0, "ska_watches")


def test_a_change_of_rules_wakes_a_watch_that_read_the_store_just_before_it(deploy):
    site = deploy()
    watches = Watches(site.server.directory, 2)

    def era():
        return site.query("SELECT era FROM ska_meta")[0][0]

    async def hold():
        polling, old = asyncio.create_task(watches.poll()), era()
        site.server.group_deny("default", "default")
        with watches.hold(b"current", b"", era()) as current:
            for _ in range(2):
                with watches.hold(b"late", b"", old) as late:
                    assert await asyncio.wait_for(late, WOKEN) is Status.CHANGED
            assert not current.done()
        polling.cancel()

    asyncio.run(hold())


def test_watches_have_their_own_budget_and_take_no_thread(pool, metered):
    site = metered(max_connections=8, max_watches=30, client_timeout=1).start()
    *devices, last = (site.enrol() for _ in range(31))
    settled(*devices, last)
    [worker], watches = workers(site.nodes[0]), []
    threads = worker.num_threads()
    for device in devices:
        watches.append(pool.submit(device.watch))
        if len(watches) % 5 == 0:
            wait_for_metric(site, len(watches), "ska_watches")
    assert worker.num_threads() < threads + 10
    with tls_client(site) as client:
        send = Through(lambda body: client.post(PATH, content=body).raise_for_status().content)
        with pytest.raises(httpx.HTTPStatusError, match="429"):
            site.open(last.home, transport=send).watch()
    call(last)
    # Idle connections are closed meanwhile, and watches are not.
    with tls(site) as idle:
        assert until_closed(idle) == b""
    assert not any(watch.done() for watch in watches)
    site.nodes[0].stop()
    assert [watch.result(WOKEN) for watch in watches] == [False] * 30


def test_a_watch_that_hangs_up_gives_its_place_back(metered):
    site = metered().start()
    settled(alice := site.enrol("alice"))

    def hang_up(body):
        with tls(site) as connection:
            connection.sendall(head(len(body)) + body)
            wait_for_metric(site, 1, "ska_watches")
        raise Unavailable

    with pytest.raises(Unavailable):
        site.open(alice.home, transport=Through(hang_up)).watch()
    wait_for_metric(site, 0, "ska_watches")
    wait_for_metric(site, 1, "ska_connections")
