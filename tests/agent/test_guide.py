"""The tunnels' guides, as written, but for the steps that install software and units."""

import re
import socket
from contextlib import ExitStack
from itertools import takewhile

from tests.agent.ipsec import CHARON, require_strongswan
from tests.agent.network import join, namespace
from tests.agent.support import wait_for
from tests.harness.machines import GUIDES, machine, steps

ADDRESSES = {"alice": "192.0.2.1", "bob": "192.0.2.2"}
# Private settings, ESP that needs nothing of the kernel, and what strongSwan's unit runs.
STRONGSWAN = f"""
for folder in swanctl strongswan.d; do cp -r /etc/$folder .; mount --bind $folder /etc/$folder; done
sed -i 's/load = no/load = yes/' /etc/strongswan.d/charon/kernel-libipsec.conf
systemctl() {{
    {CHARON} &
    until [ -e /run/charon.vici ]; do sleep 0.1; done
    swanctl --load-all --noprompt
}}
"""


def follow(tmp_path, guide, scripts, row):
    with ExitStack() as stack:
        spaces = {name: stack.enter_context(namespace()) for name in ADDRESSES}
        join(spaces["alice"], ADDRESSES["alice"], spaces["bob"], ADDRESSES["bob"], "eth1")
        shells = {
            name: stack.enter_context(machine(spaces[name], tmp_path / address))
            for name, address in ADDRESSES.items()
        }

        def server_listens():
            with spaces["alice"].entered(), socket.socket() as probe:
                return probe.connect_ex((ADDRESSES["alice"], 8443)) == 0

        for where, script in scripts:
            for name in ADDRESSES if where == "both" else [where]:
                output = shells[name](script)
            if "ska serve" in script:
                wait_for(server_listens)  # A person takes longer to type the next step.

        assert "bytes from 10.8.0.2" in output
        assert re.search(row, (GUIDES / guide).read_text())
        wait_for(lambda: re.search(row, shells["alice"]("ska status")))


def test_the_guide_ends_in_a_working_tunnel(tmp_path):
    follow(tmp_path, "tunnel.md", steps("tunnel.md"), r"wg0 +bob +fresh +\d+ +yes +-")


def test_the_strongswan_guide_ends_in_a_working_tunnel(tmp_path):
    require_strongswan()
    enrolment = takewhile(lambda step: "wg genkey" not in step[1], steps("tunnel.md"))
    scripts = [*enrolment, ("both", STRONGSWAN), *steps("strongswan.md")]
    follow(tmp_path, "strongswan.md", scripts, r"site +bob +fresh +\d+ +yes +-")
