"""Revocation, suspension, outages and the upgrade, with real processes and default settings."""

import json
import subprocess
import time
from functools import partial

import pytest

from ska.agent.throwaway import AgentProcess
from ska.server import backup
from ska.server.throwaway import ServerProcess
from tests.agent.network import CONFINED, URL, wait_for_keys
from tests.agent.support import client, etsi_agree, home_of, metric, wait_for
from tests.harness.commands import ska, ska_json
from tests.harness.services import CACHE, Cosmian, Postgres

RELEASED = CACHE / "release-0.1.0/bin/ska"


def working_pair(network):
    alice, bob = network.pair()
    for host in network.hosts:
        host.start(period=None, max_age=None)
    wait_for_keys(alice, bob, 1)
    wait_for(lambda: alice.reaches(bob))
    return alice, bob


def agree(one, other):
    return etsi_agree(one.get, one.name, other.get, other.name)


@pytest.mark.parametrize("nodes", [1, 2])
def test_p12_a_revocation_stops_keys_both_ways_and_cuts_the_tunnel(network, nodes, record_property):
    def components():
        kms = network.enter_context(Cosmian(network.scratch / "kms"))
        return {"kms": kms.config, "database": network.enter_context(Postgres()).url}

    network.start(components if nodes == 2 else dict)
    directory = network.second_node() if nodes == 2 else network.site.path
    alice, bob = working_pair(network)
    assert agree(alice, bob)
    assert agree(bob, alice)
    [issued] = bob.get("/api/v1/keys/alice/enc_keys").json()["keys"]
    # Bob does not cooperate: his key and his traffic keys stay in.
    bob.agent.stop(kill=True)

    with network.router.entered():
        began = time.monotonic()
        ska_json("revoke", "bob", "--dir", directory)
    wait_for(lambda: alice.handshake(bob) == 0, seconds=40)  # Too soon for any timer.
    record_property("seconds", time.monotonic() - began)

    for path in ("enc_keys", f"dec_keys?key_ID={issued['key_ID']}"):
        answer = alice.get(f"/api/v1/keys/bob/{path}")
        assert (answer.status_code, "bob was revoked" in answer.text) == (400, True)
    assert not any((alice.reaches(bob), bob.reaches(alice)))
    wait_for(lambda: "bob was revoked" in ska("status", "--home", alice.home).stdout)
    assert alice.get("/health").status_code == 200


def test_a_suspension_pauses_a_tunnel_until_it_is_confirmed(network):
    network.start()
    alice, bob = working_pair(network)
    saved = backup.write(network.site.server, network.site.file("backup")).file
    network.process.stop()
    network.site.server.close()
    network.site.lose_store()
    ska_json("restore", saved, "--dir", network.site.path)
    network.start_server()

    wait_for(lambda: all("suspended" in str(h.status(p)) for h, p in ((alice, bob), (bob, alice))))
    wait_for(lambda: alice.handshake(bob) == 0)
    assert not alice.reaches(bob)
    assert alice.get("/api/v1/keys/bob/enc_keys").status_code == 401

    ska_json("confirm", "--all", "--dir", network.site.path)
    wait_for(lambda: alice.reaches(bob))
    assert agree(bob, alice)
    wait_for(lambda: alice.status(bob)["problem"] is None)


def test_p13_keys_and_tunnels_go_on_with_no_server_and_both_agents_restarted(network):
    network.start()
    alice, bob = working_pair(network)
    assert agree(alice, bob)
    assert agree(bob, alice)
    first = alice.shared_key(bob)
    network.process.kill()
    wait_for(lambda: "cannot sync" in alice.agent.log.read_text())

    for host in network.hosts:
        host.agent.stop(kill=True)
        host.down()
    for host, peer in ((alice, bob), (bob, alice)):
        host.up()
        host.add_peer(peer)
        host.start(period=None, max_age=None)
    wait_for(lambda: alice.shared_key(bob) not in (None, first) and alice.reaches(bob))
    assert agree(alice, bob)
    assert agree(bob, alice)
    metrics = alice.get("/metrics").text
    assert metric(metrics, "links_run_out_timestamp_seconds") > time.time() + 48 * 3600
    assert abs(metric(metrics, "clock_offset_seconds")) < 60
    last = metric(metrics, "synced_timestamp_seconds")
    assert 0 < time.time() - last < 300

    network.start_server()
    wait_for(lambda: "synced again" in alice.agent.log.read_text())
    assert metric(alice.get("/metrics").text, "synced_timestamp_seconds") > last


def test_an_agent_whose_record_is_lost_asks_to_rejoin_unaided(deploy):
    site = deploy(nodes=1).start()
    site.enrol("bob")
    saved = backup.write(site.server, site.file("backup")).file
    with AgentProcess(home_of(site, "alice")) as agent, client(agent) as http:
        site.nodes[0].stop()
        site.server.close()
        site.lose_store()
        ska_json("restore", saved, "--dir", site.path)
        site.configure()
        site.start()
        wait_for(lambda: ("alice", "waiting") in site.statuses())
        wait_for(lambda: "ska confirm alice" in http.get("/health").text)
        ska_json("confirm", "alice", "--dir", site.path)
        ska_json("confirm", "--all", "--dir", site.path)
        wait_for(lambda: http.get("/health").status_code == 200)
        assert http.get("/api/v1/keys/bob/enc_keys").status_code == 200


def test_the_upgrade_from_the_first_release_loses_no_ping_and_needs_no_invite(network):
    if not RELEASED.exists():
        pytest.skip("SKA 0.1.0 is not installed; run .ci/setup.d/agent.sh")
    run = partial(subprocess.run, check=True, capture_output=True, cwd=network.scratch)
    path = network.scratch / "server"
    run([RELEASED, "init", "--dir", path, "--url", URL])
    run([RELEASED, "invite", "alice", "bob", "--dir", path, "-o", "invites"])
    network.route()
    network.serve(ServerProcess(path, URL, "--workers", "1", command=(RELEASED, "serve")))

    def enrol(name):
        home = network.scratch / name
        run([RELEASED, "enroll", f"invites/{name}.invite", "--home", home])
        run([RELEASED, "consumer", "throwaway", "--home", home, "-o", home / "consumer"])
        return home

    network.enrol, network.command = enrol, (RELEASED, "agent")
    alice, bob = network.pair()
    for host in network.hosts:
        host.start()
    wait_for(lambda: alice.reaches(bob))

    def all_works():
        wait_for_keys(alice, bob, 3)
        assert agree(alice, bob)
        assert agree(bob, alice)

    all_works()
    with alice.pinging(bob) as pings:
        network.process.stop()
        network.serve(ServerProcess(path, URL, "--workers", "1"))
        # 0.1.0 takes the 404 for an outage, and keeps its links.
        answer = alice.get("/api/v1/keys/carol/enc_keys")
        assert (answer.status_code, "update SKA" in answer.text) == (503, True)
        all_works()
        for host in network.hosts:
            assert host.agent.stop() == 0
            host.agent = network.agent(host, command=CONFINED)
            host.start()
            wait_for(lambda: json.loads(host.ska("status", "--json"))["synced_at"])  # noqa: B023
            all_works()
    assert (pings.lost, pings.sent > 100) == (0, True)

    # And a handshake made now, on links of this release, succeeds.
    for host in network.hosts:
        host.ska("rekey")
    alice.set("peer", bob.public_key, "remove")
    alice.add_peer(bob)
    all_works()
    wait_for(lambda: alice.reaches(bob))
