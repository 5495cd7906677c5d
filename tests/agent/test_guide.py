"""docs/guides/tunnel.md, as written, but for the steps that install software and units."""

import re
import socket
from contextlib import ExitStack

from tests.agent.network import join, namespace
from tests.agent.support import wait_for
from tests.harness.machines import GUIDES, machine, steps

GUIDE = GUIDES / "tunnel.md"
ADDRESSES = {"alice": "192.0.2.1", "bob": "192.0.2.2"}


def test_the_guide_ends_in_a_working_tunnel(tmp_path):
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

        for where, script in steps(GUIDE.name):
            for name in ADDRESSES if where == "both" else [where]:
                output = shells[name](script)
            if "ska serve" in script:
                wait_for(server_listens)  # A person takes longer to type the next step.

        assert "bytes from 10.8.0.2" in output
        row = r"wg0 +bob +fresh +\d+ +yes +-"
        assert re.search(row, GUIDE.read_text())
        wait_for(lambda: re.search(row, shells["alice"]("ska status")))
