import shutil
import signal
import socket
from base64 import b64decode
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from ska.agent.folder import Folder
from ska.agent.outputs import wg
from ska.agent.throwaway import AGENT, AgentProcess
from ska.common import files
from ska.protocol.crypto.secret import Secret
from tests.agent.network import CONFINED, random_key, wait_for_keys
from tests.agent.support import DAMAGE, client, wait_for
from tests.harness.commands import refused, ska, ska_json


def test_keys_are_refreshed_with_many_peers_and_a_new_handshake_uses_them(network):
    network.start()
    alice, bob = network.pair()
    # Carol is as if behind NAT, and two hundred more peers are not there at all.
    carol = network.host("carol")
    alice.add_peer(carol, endpoint=False)
    carol.add_peer(alice)
    carol.peers["alice"] = f'{{ public_key = "{alice.public_key}", address = "{alice.outer}" }}'
    absent = [random_key() for _ in range(200)]
    alice.set(*(word for key in absent for word in ("peer", key)))
    alice.peers |= {f"z{n}": f'"{key}"' for n, key in enumerate(absent)}
    alice.peers["typo"] = f'"{random_key()}"'
    for host in network.hosts:
        host.start()

    keys = wait_for_keys(alice, bob, 4)
    assert keys.isdisjoint(wait_for_keys(alice, carol, 4))
    assert alice.handshake(bob) == 0
    assert not alice.status(bob)["handshake"]
    wait_for(lambda: alice.reaches(bob) and carol.reaches(alice))
    assert alice.handshake(bob) > 0

    assert len(alice.show("peers").split()) == 202
    assert "(none)" not in alice.show("preshared-keys")
    assert "no peer with this public key" in alice.status(SimpleNamespace(name="typo"))["problem"]
    with alice.space.entered(), client(alice.agent) as http:
        metrics = http.get("/metrics").text
    assert f'key_age_seconds{{interface="{alice.interface}",peer="bob"}}' in metrics
    written = metrics + alice.agent.log.read_text()
    written += (alice.home / "agent/wireguard.json").read_text()
    assert not any(key in written for key in keys)


def test_a_tunnel_heals_and_status_follows_it(network):
    network.start()
    alice, bob = network.pair()
    for host in network.hosts:
        host.start(period=600, max_age=660)
    (key,) = wait_for_keys(alice, bob, 1)
    wait_for(lambda: alice.status(bob)["state"] == "fresh")
    assert not alice.status(bob)["handshake"]
    wait_for(lambda: alice.reaches(bob))
    wait_for(lambda: alice.status(bob)["handshake"])
    (row,) = ska_json("status", "--home", alice.home)["wireguard"]
    assert (row["peer"], row["state"], row["handshake"]) == ("bob", "fresh", True)
    assert 0 <= row["key_age"] < 600

    for source in ("/dev/stdin", "/dev/null"):
        alice.set("peer", bob.public_key, "preshared-key", source, key=random_key())
        wait_for(lambda: alice.key(bob) == key)

    alice.down()
    wait_for(lambda: "no WireGuard interface" in (alice.status(bob)["problem"] or ""))
    alice.up()
    alice.add_peer(bob)
    wait_for(lambda: alice.key(bob) == key)
    wait_for(lambda: alice.reaches(bob) and alice.handshake(bob) > 0)

    with bob.space.entered(), socket.socket(type=socket.SOCK_DGRAM) as stray:
        for size in (0, 1, 130, 2000):
            stray.sendto(bytes(size), (alice.outer, 51900))
    with alice.space.entered(), client(alice.agent) as http:
        counted = f'stray_datagrams_total{{interface="{alice.interface}"}} 4.0'
        wait_for(lambda: counted in http.get("/metrics").text)
    assert alice.shared_key(bob) == key


def test_a_stopped_or_killed_agent_leaves_no_key_and_comes_back(network):
    network.start()
    alice, bob = network.pair()
    for host in network.hosts:
        host.start(period=600, max_age=660)
    (first,) = wait_for_keys(alice, bob, 1)

    assert alice.agent.stop() == 0
    assert alice.key(bob) not in (first, "(none)")
    assert "stale" in ska("status", "--home", alice.home).stdout
    alice.start(period=600, max_age=660)
    (second,) = wait_for_keys(alice, bob, 1)
    assert second != first

    bob.agent.stop(kill=True)
    assert bob.key(alice) == second
    assert bob.status(alice)["state"] == "stale"
    assert "killed" in bob.status(alice)["problem"]
    with bob.space.entered():
        assert ska("agent", "--home", bob.home, "--close").returncode == 0
    assert bob.key(alice) not in (second, "(none)")
    bob.start(period=600, max_age=660)
    assert wait_for_keys(alice, bob, 1).isdisjoint((first, second))


def test_close_takes_the_keys_out_whatever_became_of_the_home(network):
    network.start()
    alice, bob = network.pair()
    alice.start(period=600, max_age=660)
    bob.start(period=600, max_age=660)
    wait_for_keys(alice, bob, 1)
    bob.agent.stop(kill=True)
    alice.agent.stop(kill=True)
    folder = bob.home / "agent"
    left = {path: path.read_bytes() for path in folder.iterdir() if path.is_file()}

    def close(*options, damage="empty", to=(), without=()):
        for path, whole in left.items():
            path.write_bytes(DAMAGE[damage](whole) if path.name in to else whole)
        for name in without:
            (folder / name).unlink()
        key = bob.key(alice)
        with bob.space.entered():
            done = ska("agent", "--home", bob.home, "--close", *options)
        assert (bob.key(alice) not in (key, "(none)")) == (done.returncode == 0), done.stderr
        return done

    # Without the settings, as when the agent ran with --config.
    for damage in DAMAGE:
        assert close(damage=damage, to=["wireguard.json"], without=["agent.toml"]).returncode == 0
    assert close(without=["wireguard.json", "agent.toml"]).returncode == 0
    assert Folder(bob.home).problems() == []

    both = "wireguard.json", "wireguard.spare"
    assert close(to=both).returncode == close(without=both).returncode == 0
    assert "--config" in close(to=both, without=["agent.toml"]).stderr
    assert close(damage="cut short", to=["agent.toml", "authority.json"]).returncode == 0
    with files.Locked(bob.home / "state"), files.Locked(folder):
        assert close().returncode == 0

    for name in both:
        (folder / name).write_bytes(b"")
    for host in network.hosts:
        host.start()
    wait_for_keys(alice, bob, 1)
    assert Folder(bob.home).problems() == []


def test_a_key_past_its_maximum_age_is_replaced(network):
    network.start()
    alice, bob = network.pair()
    for host in network.hosts:
        host.start(max_age=3)
    wait_for_keys(alice, bob, 1)

    bob.agent.process.send_signal(signal.SIGSTOP)
    try:
        wait_for(
            lambda: (alice.status(bob)["state"], alice.status(bob)["key_age"]) == ("stale", None)
        )
        assert alice.key(bob) not in (bob.key(alice), "(none)")
        wait_for(lambda: bob.status(alice)["state"] != "fresh")
    finally:
        bob.agent.process.send_signal(signal.SIGCONT)
    wait_for_keys(alice, bob, 1)


def test_with_the_key_server_down_from_the_start_no_packet_passes(network):
    network.start()
    alice, bob = network.pair()
    # More networks than one argument of a command can hold.
    lists = [",".join(f"fd00:1111:2222:{a:x}::{b:x}/128" for b in range(2000)) for a in range(3)]
    routes = (word for some in (f"{bob.inner}/32", *lists) for word in ("allowed-ips", some))
    alice.set("peer", bob.public_key, "persistent-keepalive", "25", *routes)
    # The tunnel works, with no preshared key, and its traffic keys are good for 180 s.
    wait_for(lambda: alice.reaches(bob))
    settings = [alice.show(what) for what in ("endpoints", "allowed-ips", "persistent-keepalive")]
    network.process.kill()

    for host in network.hosts:
        host.start()
    for host, peer in ((alice, bob), (bob, alice)):
        wait_for(lambda: "reach the key server" in str(host.status(peer)))  # noqa: B023
    assert not any((alice.reaches(bob), bob.reaches(alice)))
    assert alice.handshake(bob) == 0
    assert len({alice.key(bob), bob.key(alice), "(none)"}) == 3
    assert alice.status(bob)["state"] == "waiting"
    assert settings == [alice.show(w) for w in ("endpoints", "allowed-ips", "persistent-keepalive")]

    network.start_server()
    wait_for(lambda: alice.reaches(bob))


def test_a_revoked_peer_is_cut_off_and_no_other(network):
    network.start()
    alice, bob = network.pair()
    carol = network.host("carol")
    alice.add_peer(carol)
    carol.add_peer(alice)
    for host in network.hosts:
        host.start(period=600, max_age=660)
    wait_for_keys(alice, bob, 1)
    wait_for(lambda: alice.reaches(bob))

    # Bob does not cooperate: his key and his traffic keys stay in.
    bob.agent.stop(kill=True)
    network.site.server.revoke("bob")
    wait_for(lambda: alice.handshake(bob) == 0)

    assert alice.key(bob) not in (bob.key(alice), "(none)")
    assert not any((alice.reaches(bob), bob.reaches(alice)))
    wait_for(lambda: alice.status(bob)["state"] == "stale")
    assert "revoked" in alice.status(bob)["problem"]
    wait_for(lambda: carol.reaches(alice))


def test_idle_connections_cannot_take_the_descriptors_that_wg_needs(network):
    network.start()
    alice, bob = network.pair()
    limited = "prlimit", "--nofile=128", *CONFINED
    alice.agent = AgentProcess(alice.home, "--metrics", "127.0.0.1:9100", command=limited)
    network.callback(alice.agent.stop)
    for host in network.hosts:
        host.start()

    with alice.space.entered(), ExitStack() as idle:
        for port in (9100, alice.agent.port) * 150:
            idle.enter_context(socket.create_connection(("127.0.0.1", port)))
        wait_for_keys(alice, bob, 3)
        assert "cannot run `wg`" not in alice.agent.log.read_text()


def test_a_write_that_lands_but_is_reported_as_failed_stops_no_refresh(network, tmp_path):
    network.start()
    alice, bob = network.pair()
    # The collector, whose receipt waits for the write.
    collector = max(alice, bob, key=lambda host: b64decode(host.public_key))
    flag, wrapper = tmp_path / "fail", tmp_path / "wg"
    wrapper.write_text(
        f'#!/bin/sh\n{shutil.which("wg")} "$@" || exit\n'
        f'if [ "$1" = set ] && [ -e {flag} ]; then /bin/rm {flag}; exit 1; fi\n'
    )
    wrapper.chmod(0o700)
    collector.agent = AgentProcess(collector.home, command=("env", f"PATH={tmp_path}", *AGENT))
    network.callback(collector.agent.stop)
    for host in network.hosts:
        host.start(max_age=600)
    wait_for_keys(alice, bob, 1)

    flag.touch()
    wait_for(lambda: not flag.exists())
    wait_for_keys(alice, bob, 3)


def test_an_unconfirmed_session_without_a_preshared_key_is_discarded(network):
    network.start()
    alice, bob = network.pair()
    # Alice's answer is held up. Bob could still use it, and she shows no handshake until he does.
    network.router.run("ip", "rule", "add", "iif", "to1", "ipproto", "udp", "blackhole")
    wait_for(lambda: not bob.reaches(alice) and alice.show("transfer").split()[1] != "0")
    bob.down()
    assert alice.handshake(bob) == 0

    wg.close(alice.interface, lambda _: True)
    # Only a peer that was removed, with its traffic keys, counts from zero again.
    assert alice.show("transfer").split()[1] == "0"


def test_key_ids_stay_outside_a_default_route_through_the_tunnel(network):
    network.start()
    alice, bob = network.pair()
    # As wg-quick does for AllowedIPs = 0.0.0.0/0, with the documented rule for the key server.
    alice.set("fwmark", "51820", "peer", bob.public_key, "allowed-ips", "0.0.0.0/0")
    alice.space.run("ip", "route", "add", "default", "dev", alice.interface, "table", "51820")
    alice.space.run("ip", "rule", "add", "not", "fwmark", "51820", "table", "51820")
    alice.space.run("ip", "rule", "add", "to", "10.99.0.1", "lookup", "main")
    for host in network.hosts:
        host.start()
    assert len(wait_for_keys(alice, bob, 2)) == 2


def test_mistakes_at_start_get_one_line(network):
    network.start()
    alice, bob = network.pair()
    alice.configure()

    def attempt(*prefix):
        with alice.space.entered():
            return refused("agent", "--home", alice.home, prefix=prefix)

    # Another user, who may read the home but not use the interface.
    stranger = "setpriv", "--reuid", "65534"
    stranger += "--inh-caps", "+dac_read_search", "--ambient-caps", "+dac_read_search"
    assert "no permission to manage the interface" in attempt(*stranger)
    assert "install wireguard-tools" in attempt("env", "PATH=/nowhere")

    alice.peers["bob"] = f'{{ public_key = "{bob.public_key}", address = "{bob.inner}" }}'
    alice.configure()
    assert "inside the tunnel" in attempt()
    assert alice.key(bob) != "(none)"

    alice.down()
    assert f"there is no WireGuard interface {alice.interface}" in attempt()


@pytest.mark.parametrize("key", [b"", bytes(32), b"short"])
def test_an_empty_key_is_never_written(key):
    with pytest.raises(ValueError, match="not a preshared key"):
        wg.install("ska-none", {bytes(32): Secret(key)})
