import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from ska import Device
from ska.agent.throwaway import AgentProcess
from ska.common.addresses import free_port
from tests.agent.support import client, home_of, wait_for
from tests.harness.commands import refused, ska

ENC = "/api/v1/keys/bob/enc_keys"
DEPLOY = Path(__file__).parents[2] / "deploy"


def own_site(deploy, **settings):
    """For a test that harms its key server."""
    site = deploy(nodes=1, **settings).start()
    site.alice, site.bob, _ = (home_of(site, name) for name in ("alice", "bob", "carol"))
    return site


def test_links_are_renewed_unasked_and_a_revoked_device_says_so(deploy):
    site = own_site(deploy, link_lifetime=4)
    with AgentProcess(site.alice) as agent, client(agent) as http:
        http.get(ENC).raise_for_status()
        expiries = set()
        with Device.open(site.alice) as device:
            wait_for(
                lambda: expiries.add(device.peers()[0].outgoing_expires_at) or len(expiries) > 2
            )

        site.server.revoke("alice")
        wait_for(lambda: http.get("/health").status_code == 503)
        wait_for(lambda: http.get(ENC).status_code == 401)


def test_scheduled_rekeys_interrupt_no_peer(site):
    home = home_of(site, "dave")
    with (
        AgentProcess(home, "--rekey-every", "1s") as agent,
        client(agent) as http,
        Device.open(site.homes["bob"]) as bob,
    ):
        keys = []

        def issue_until_two_rekeys():
            keys.append(http.get("/key?remoteSystemID=bob").raise_for_status().json())
            return agent.log.read_text().count('"rekeyed"') >= 2

        wait_for(issue_until_two_rekeys)
        collected = bob.collect_many("dave", [key["keyId"] for key in keys])
    assert [key.reveal().hex() for key in collected] == [key["key"] for key in keys]


def test_a_hung_key_server_holds_up_no_live_link_and_no_stop(deploy):
    site = own_site(deploy)
    with AgentProcess(site.alice) as agent, client(agent) as http:
        with Device.open(site.bob) as bob:
            first, second = bob.sessions("alice", 2)
        http.get(ENC).raise_for_status()
        http.get(f"/key/{first.id}?remoteSystemID=bob").raise_for_status()
        unknown = ("1" if first.id[0] == "0" else "0") + first.id[1:]

        os.killpg(site.nodes[0].pid, signal.SIGSTOP)
        try:
            with ThreadPoolExecutor() as pool, Device.open(site.alice) as device:
                paths = "/api/v1/keys/carol/enc_keys", f"/key/{unknown}?remoteSystemID=bob"
                stuck = [pool.submit(http.get, path) for path in paths]
                wait_for(lambda: device.status().pending_call)
                assert http.get(ENC).status_code == 200
                assert http.get(f"/key/{second.id}?remoteSystemID=bob").status_code == 200
                assert not any(future.done() for future in stuck)
                assert agent.stop() == 0
        finally:
            site.nodes[0].kill()

        with AgentProcess(site.alice) as again, client(again) as http:
            assert http.get(ENC).status_code == 200
            answer = http.get("/api/v1/keys/carol/enc_keys")
            assert answer.status_code == 503
            assert "cannot reach the key server" in answer.json()["message"]


def test_no_key_comes_twice_after_kill_9(site, bob):
    agent = AgentProcess(home_of(site, "erin"))
    with Device.open(site.homes["bob"]) as device:
        offered = device.session("erin")
    issued = []
    for expected in (200, 400):
        with agent, client(agent) as http:
            assert http.get(f"/key/{offered.id}?remoteSystemID=bob").status_code == expected
            issued += http.get(ENC).json()["keys"]
            agent.stop(kill=True)
    # Two keys from one leaf could not both be collected.
    body = {"key_IDs": issued}
    assert bob.post("/api/v1/keys/erin/dec_keys", json=body).json()["keys"] == issued


def test_the_plain_listener_serves_monitoring_and_no_key(site):
    address = f"127.0.0.1:{free_port()}"
    with (
        AgentProcess(site.homes["carol"], "--metrics", address) as agent,
        httpx.Client(base_url=f"http://{address}", trust_env=False) as http,
    ):
        assert http.get("/health").json() == {"status": "ok"}
        assert "ska_agent_keyed_timestamp_seconds" in http.get("/metrics").text
        assert http.get(ENC).status_code == http.get("/entropy").status_code == 404
        assert agent.stop() == 0
    lines = [json.loads(line) for line in agent.log.read_text().splitlines()]
    assert lines[-1]["message"] == "stopped"


def test_mistakes_at_start_get_one_line(site, tmp_path):
    taken = f"127.0.0.1:{site.alice.port}"
    carol = ("--home", site.homes["carol"])
    assert "no device is enrolled" in refused("agent", "--home", tmp_path)
    assert "already running" in refused("agent", "--home", site.homes["alice"])
    assert "Address already in use" in refused("agent", *carol, "--listen", taken)
    assert "cannot read" in refused("agent", *carol, "--config", tmp_path / "none")
    assert ska("agent", *carol, "--rekey-every", "soon").returncode == 2


@pytest.mark.parametrize("unit", ["ska-agent.service", "ska-server.service"])
def test_systemd_accepts_the_unit(unit, tmp_path):
    if not shutil.which("systemd-analyze"):
        pytest.skip("systemd-analyze is absent; install systemd")
    installed = str(Path(sys.executable).with_name("ska"))
    (tmp_path / unit).write_text(
        (DEPLOY / unit).read_text().replace("/usr/local/bin/ska", installed)
    )
    done = subprocess.run(
        ["systemd-analyze", "verify", tmp_path / unit], capture_output=True, text=True
    )
    assert done.returncode == 0
    assert unit not in done.stdout + done.stderr


def test_bench_agent_reports_verified_pairs(tmp_path):
    options = "--runs", "1", "--seconds", "0.1", "--connections", "4", "--batch", "1,8"
    argv = [sys.executable, "-m", "bench", "agent", *options, "-o", tmp_path / "out.json"]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Pairs/s" in done.stdout
    cells = json.loads((tmp_path / "out.json").read_text())["results"]
    outcomes = [(cell["api"], cell["batch"], cell["failures"]) for cell in cells]
    assert outcomes == [("etsi", 1, 0), ("etsi", 8, 0), ("skip", 1, 0)]
