"""WireGuard with no lists of peers, behind NAT, reloaded, and idle."""

import shutil
import time
from types import SimpleNamespace

from ska.agent.outputs.output import Key
from ska.agent.outputs.refresh import Timing
from ska.agent.outputs.settings import WireGuard
from ska.agent.outputs.wireguard import WireGuardOutput
from ska.agent.throwaway import AGENT
from ska.protocol.crypto.secret import Secret
from tests.agent.network import random_key, wait_for_keys
from tests.agent.support import wait_for
from tests.harness.commands import ska


def key_all(host, *spared, period=600):
    (host.home / "agent/agent.toml").write_text(
        f'[wireguard.{host.interface}]\npeers = "all"\nexcept = {list(spared)}\nperiod = {period}'
    )


def problem(host, who):
    return next((str(row["problem"]) for row in host.rows() if row["peer"] == who), "")


def test_all_peers_are_found_the_unclaimed_stay_closed_and_a_second_claim_is_an_alarm(network):
    network.start()
    hub, bob = network.pair()
    carol = network.host("carol")
    stranger, legacy = (SimpleNamespace(public_key=random_key()) for _ in range(2))
    hub.set("peer", stranger.public_key, "peer", legacy.public_key)
    key_all(hub, legacy.public_key)
    key_all(bob)
    hub.run_agent()
    wait_for(lambda: "no device claims" in problem(hub, bob.public_key))
    assert not bob.reaches(hub)
    bob.run_agent()
    (key,) = wait_for_keys(hub, bob, 1)
    wait_for(lambda: bob.reaches(hub))

    # Another manager adds a peer, whose own settings have a list.
    hub.add_peer(carol, endpoint=False)
    carol.add_peer(hub)
    carol.start()
    wait_for(lambda: carol.shared_key(hub) and carol.reaches(hub))
    assert (hub.key(stranger) == "(none)", hub.key(legacy) == "(none)") == (False, True)
    assert "no device claims" in problem(hub, stranger.public_key)

    carol.set("private-key", "/dev/stdin", key=bob.private_key)
    wait_for(lambda: "claimed this one's WireGuard key first" in problem(carol, "alice"))
    assert carol.get("/health").status_code == 503
    assert ("claim contested", "carol") in network.site.events()
    assert (hub.shared_key(bob), problem(hub, "bob")) == (key, "None")
    carol.agent.stop()

    # What was learnt outlasts a restart in an outage.
    network.process.kill()
    hub.agent.stop(kill=True)
    hub.run_agent()
    wait_for(lambda: hub.shared_key(bob) not in (None, key))
    network.start_server()
    network.site.server.revoke("bob")
    wait_for(lambda: "bob was revoked" in problem(hub, "bob") and hub.handshake(bob) == 0)


def test_a_reload_loses_no_ping_and_leaves_the_key_in(network):
    network.start()
    alice, bob = network.pair()
    for host in network.hosts:
        host.start(period=600, max_age=660)
    (key,) = wait_for_keys(alice, bob, 1)
    wait_for(lambda: alice.reaches(bob))
    with alice.pinging(bob) as pings:
        key_all(alice)
        alice.ska("agent", "--reload")
        (alice.home / "agent/agent.toml").write_text('[wireguard.absent]\npeers = "all"')
        assert "the old settings stay" in ska("agent", "--reload", "--home", alice.home).stderr
        assert alice.shared_key(bob) == key
        key_all(alice, period=1)
        alice.ska("agent", "--reload")
        wait_for_keys(alice, bob, 3)
    assert pings.lost == 0


def test_a_hub_answers_from_the_address_that_was_dialled(network):
    network.start()
    hub, spoke = network.host("hub"), network.host("spoke")
    second = "10.99.1.3"
    hub.space.run("ip", "address", "add", f"{second}/24", "dev", "eth0")
    # As the spoke's NAT would, drop what comes from an address that it did not dial.
    rule = "from", hub.outer, "to", spoke.outer, "blackhole"
    network.router.run("ip", "rule", "add", *rule)
    hub.add_peer(spoke, endpoint=False)
    spoke.add_peer(hub)
    spoke.set("peer", hub.public_key, "endpoint", f"{second}:51820")
    for host in network.hosts:
        host.start()
    wait_for_keys(hub, spoke, 3)
    wait_for(lambda: spoke.reaches(hub))


def test_an_idle_interface_is_read_seldom(network):
    network.start()
    alice, bob = network.pair()
    alice.space.sysctl(f"ipv6.conf.{alice.interface}.disable_ipv6", 1)
    flag = network.scratch / "calls"
    wrapper = network.scratch / "wg"
    wrapper.write_text(f'#!/bin/sh\necho >> {flag}\nexec {shutil.which("wg")} "$@"\n')
    wrapper.chmod(0o700)
    alice.agent = network.agent(alice, command=("env", f"PATH={network.scratch}", *AGENT))
    for host in network.hosts:
        host.start(period=600, max_age=660)
    (key,) = wait_for_keys(alice, bob, 1)
    time.sleep(2)
    before = flag.stat().st_size
    time.sleep(5)
    assert flag.stat().st_size - before <= 2

    alice.set("peer", bob.public_key, "preshared-key", "/dev/null")
    wait_for(lambda: alice.reaches(bob) and alice.key(bob) == key)


def test_a_peer_that_has_gone_since_the_survey_is_not_made_again(network):
    network.start()
    alice, bob = network.pair()
    output = WireGuardOutput(WireGuard(alice.interface, 1, Timing(600, 660), (), frozenset()))
    (peer,) = output.survey().slots
    alice.set("peer", bob.public_key, "remove")
    output.install({peer: Key(Secret(b"k" * 32), "id", cut=False, last=False)})
    assert alice.show("peers") == ""
