"""docs/guides/fleet.md, as written, with real WireGuard between a hub and 50 spokes."""

import json
import os
import re
import shutil
from contextlib import ExitStack

import pytest

from tests.agent.network import namespace
from tests.harness.machines import machine, steps
from tests.harness.services import wait_for

# The guide's own number, unless a developer wants a quick look.
SPOKES = [f"gw{number + 1}" for number in range(int(os.environ.get("SKA_TEST_SPOKES", 50)))]
ADDRESSES = {"server": "192.0.2.201", "laptop": "192.0.2.202", "hub": "192.0.2.203"}
ADDRESSES |= {name: f"192.0.2.{name[2:]}" for name in SPOKES}
CHANGED = "gw2", "gw3", "gw4"


class Fleet(ExitStack):
    def __init__(self, scratch):
        super().__init__()
        self.homes = {name: scratch / address for name, address in ADDRESSES.items()}
        self.run = {}

    def start(self):
        switch = self.enter_context(namespace())
        switch.run("ip", "link", "add", "switch", "up", "type", "bridge")
        for name, address in ADDRESSES.items():
            space = self.enter_context(namespace())
            switch.run(
                "ip",
                "link",
                "add",
                name,
                "up",
                "master",
                "switch",
                "type",
                "veth",
                "peer",
                "name",
                "eth0",
                "netns",
                space.path,
            )
            space.run("ip", "address", "add", f"{address}/24", "dev", "eth0")
            space.run("ip", "link", "set", "eth0", "up")
            self.run[name] = self.enter_context(machine(space, self.homes[name], name))

    def follow(self, where, script):
        if where != "each spoke":
            self.run[where](script)
            return
        for name in SPOKES:
            for source, file in (("laptop", "gw.token"), ("hub", "hub.pub")):
                shutil.copy(self.homes[source] / file, self.homes[name])
            self.run[name](script)

    def output(self, name, command):
        self.run[name](f"{command} > answer || true")
        return (self.homes[name] / "answer").read_text()

    def healthy(self):
        tunnels = json.loads(self.output("laptop", "ska tunnels --as ops --json"))
        return {each["device"] for each in tunnels if each["healthy"]}

    def reaches_hub(self, name):
        return "1 received" in self.output(name, "ping -c1 -W1 10.8.0.254")


@pytest.mark.timeout(900)
def test_each_change_is_one_command_and_no_other_tunnel_loses_a_ping(tmp_path):
    guide = steps("fleet.md")
    first_change = next(at for at, (_, script) in enumerate(guide) if "group add" in script)
    others = [name for name in SPOKES if name not in CHANGED]
    with Fleet(tmp_path) as fleet:
        fleet.start()
        for step in guide[:first_change]:
            fleet.follow(*step)
        wait_for(lambda: fleet.healthy() == set(SPOKES), "every tunnel", 300)
        for name in SPOKES:
            wait_for(lambda name=name: fleet.reaches_hub(name), f"the tunnel of {name}")
        for name in others:
            fleet.run[name]("ping -i 0.5 10.8.0.254 > pings &\npinger=$!")

        for step in guide[first_change:]:
            fleet.follow(*step)

        for name in ("gw2", "gw4"):
            wait_for(lambda name=name: not fleet.reaches_hub(name), f"{name} to be cut")
        new = json.loads(fleet.output("gw3", "ska status --json"))["fingerprint"]
        wait_for(lambda: new in fleet.output("hub", "ska peers"), "the hub to follow")
        wait_for(lambda: fleet.healthy() == {*others, "gw3"}, "the replacement's tunnel")
        wait_for(lambda: fleet.reaches_hub("gw3"), "a ping from the replacement")
        status = fleet.output("hub", "ska status")
        assert "gw4 was revoked" in status
        assert "gw2 may no longer link" in status
        for name in others:
            fleet.run[name]("kill $pinger")
            answered = sorted(
                map(
                    int,
                    re.findall(
                        r"bytes from .* icmp_seq=(\d+)", (fleet.homes[name] / "pings").read_text()
                    ),
                )
            )
            assert len(answered) > 2
            assert answered == list(range(1, len(answered) + 1)), name
