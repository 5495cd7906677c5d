"""P15 with real processes, whose wall clocks libfaketime steps."""

import json
import time
from pathlib import Path

import pytest

from ska.agent.throwaway import AGENT, AgentProcess
from ska.server import backup, restore, rotation
from ska.server.throwaway import SERVE, ServerProcess
from tests.agent.network import wait_for_keys
from tests.agent.support import client, etsi_agree, home_of, metric, wait_for
from tests.harness.commands import ska_json

YEAR = 365 * 86_400
# With the monotonic clock left alone, libfaketime makes Python's `time.sleep` fail.
SLEEP = "import select, time\ntime.sleep = lambda seconds: select.select([], [], [], seconds)\n"


class Faketime:
    def __init__(self, folder):
        if not (library := next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)):
            pytest.skip("libfaketime is absent; run .ci/setup.d/agent.sh")
        (folder / "sitecustomize.py").write_text(SLEEP)
        self._file = folder / "faketime"
        self.set(0)
        self.prefix = (
            *("env", f"LD_PRELOAD={library}", f"FAKETIME_TIMESTAMP_FILE={self._file}"),
            *("FAKETIME_NO_CACHE=1", "FAKETIME_DONT_FAKE_MONOTONIC=1", f"PYTHONPATH={folder}"),
            *("FAKETIME_FORCE_MONOTONIC_FIX=0", "NO_FAKE_STAT=1"),
        )

    def set(self, seconds):
        draft = self._file.with_suffix(".new")
        draft.write_text(f"{seconds:+.0f}\n")
        draft.replace(self._file)


@pytest.fixture
def clock(tmp_path):
    return Faketime(tmp_path)


def offset(get):
    get("/api/v1/keys/server/enc_keys")  # It syncs first if the clock has stepped.
    return metric(get("/metrics").text, "clock_offset_seconds")


def test_p15_two_hours_ahead_once_on_the_collector_and_1970_on_the_issuer(site, alice, bob, clock):
    home = home_of(site, "confused")
    with AgentProcess(home) as agent, client(agent) as http:
        assert etsi_agree(http.get, "confused", bob.get, "bob")
        clock.set(7200)
        ska_json("peers", "--home", site.homes["bob"], prefix=clock.prefix)
        assert etsi_agree(http.get, "confused", bob.get, "bob")
    clock.set(60 - time.time())
    with AgentProcess(home, command=(*clock.prefix, *AGENT)) as agent, client(agent) as http:
        assert etsi_agree(http.get, "confused", bob.get, "bob")
        assert etsi_agree(http.get, "confused", alice.get, "alice")
        assert offset(http.get) < -50 * YEAR


def test_p15_an_agent_ten_years_ahead_keeps_its_tunnel_and_rekeys_afterwards(network, clock):
    network.start()
    alice, bob = network.pair()
    alice.agent = network.agent(alice, "--rekey-every", "4s", command=(*clock.prefix, *AGENT))
    for host in network.hosts:
        host.start()
    wait_for_keys(alice, bob, 1)

    clock.set(10 * YEAR)
    until = time.monotonic() + 13
    wait_for(lambda: offset(alice.get) > 9 * YEAR)
    wait_for(lambda: wait_for_keys(alice, bob, 2) and time.monotonic() > until)
    clock.set(0)

    log = alice.agent.log.read_text
    before = log().count('"rekeyed"')
    wait_for(lambda: log().count('"rekeyed"') >= before + 2)
    wait_for_keys(alice, bob, 2)
    assert log().count('"event": "closed"') == 1
    assert etsi_agree(alice.get, "alice", bob.get, "bob")


def test_p15_a_server_a_month_ahead_erases_nothing(deploy, clock):
    site = deploy(nodes=1)

    def vault_keys():
        return set(json.loads((site.path / "vault.json").read_text())["keys"])

    with ServerProcess(site.path, site.urls[0], "--workers", "1", command=(*clock.prefix, *SERVE)):
        agents = [site.enter_context(AgentProcess(home_of(site, n))) for n in ("alice", "bob")]
        alice, bob = (site.enter_context(client(agent)) for agent in agents)
        saved = backup.write(site.server, site.file("backup")).file
        rotation.rotate(site.server)
        assert etsi_agree(alice.get, "alice", bob.get, "bob")
        [issued] = alice.get("/api/v1/keys/bob/enc_keys").json()["keys"]
        keys = vault_keys()

        for skew, seconds in ((31 * 86_400, 8), (0, 0)):
            clock.set(skew)
            for agent in agents:
                status = ska_json("sync", "--home", agent.home) and site.open(agent.home).status()
                assert status.clock_offset == pytest.approx(-skew, abs=60)
            time.sleep(seconds)

        assert vault_keys() >= keys
        restore.check(site.path, saved)
        answer = bob.get(f"/api/v1/keys/alice/dec_keys?key_ID={issued['key_ID']}")
        assert answer.json()["keys"] == [issued]
        assert etsi_agree(alice.get, "alice", bob.get, "bob")
