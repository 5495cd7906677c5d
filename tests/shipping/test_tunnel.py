"""All of docs/guides/tunnel.md on two virtual machines, with systemd and the kernel's WireGuard.

Step 1 runs in a chroot of their common disk, since installing under emulation takes many minutes.
"""

import re
import shutil

import pytest

from tests.harness.machines import GUIDES
from tests.shipping.debian import DEBIAN, chroot, run
from tests.shipping.virtual import booted, make_disk

GUIDE = GUIDES / "tunnel.md"
ADDRESSES = {"alice": "192.0.2.1", "bob": "192.0.2.2"}
CLONE = "/root/ska"
PING = "ping -q -c 1 -w 10 10.8.0.2"
KEY = "wg show wg0 preshared-keys | cut -f 2"
SEEN = ".pgpass", ".postgresql/root.crt", "_oqs/lib/liboqs.so"
"""What the confined server must be able to read in its user's home."""
HIDDEN = ".local/share/ska/authorities/some.key"


def blocks():
    """Every block of commands: its machines, and its script."""
    for block in re.findall(r"```sh\n(.*?)```", GUIDE.read_text(), re.S):
        where, place = re.match(r"# on (\w+)(.*)", block).groups()
        start = f"cd {CLONE}\n" if place == ", in the clone" else ""
        yield list(ADDRESSES) if where == "both" else [where], start + block


def installed(script, clone, folder):
    tree, disk = folder / "tree", folder / "disk"
    run("cp", "-a", DEBIAN / "machine", tree)
    shutil.copytree(clone, f"{tree}{CLONE}")
    chroot(tree, script)
    make_disk(tree, disk)
    shutil.rmtree(tree)
    return disk


def unit(machine, name, field):
    return machine(f"systemctl show --value --property {field} {name}")


@pytest.mark.timeout(2400)
def test_the_guide_ends_in_a_tunnel_that_systemd_keeps_up(clone, tmp_path):
    (_, install), *steps = blocks()
    with booted(installed(install, clone, tmp_path), ADDRESSES) as machines:
        alice, bob = machines.values()
        for names, script in steps:
            if "ping" in script:
                # On a busy host, an emulated agent can take longer to start than `ping` waits.
                alice.until(PING)
            for name in names:
                machines[name](script)

        alice.until(PING)
        for machine in alice, bob:
            assert '"info_kind":"wireguard"' in machine("ip -details -json link show wg0")
            assert machine("jobs -r") == ""
            assert unit(machine, "ska-agent", "NRestarts") == "0"
        assert alice(f"stat -c %U /proc/{unit(alice, 'ska-server', 'MainPID')}") == "ska"

        bob("systemctl reload ska-agent")

        # A killed agent's key leaves the kernel before the next agent starts.
        key = bob(KEY)
        bob("systemctl kill --kill-whom main --signal KILL ska-agent")
        bob.until("[ $(systemctl show --value --property NRestarts ska-agent) = 1 ]")
        assert bob(KEY) != key
        assert "Control process exited" not in bob("journalctl --no-pager --unit ska-agent")
        alice.until(PING)

        for file in (*SEEN, HIDDEN):
            alice(f"install -D -m 600 /etc/passwd /home/ska/{file}")
        alice("chown -R ska: /home/ska")
        alice.reboot()
        alice.until(PING)
        alice("export SKA_HOME=/var/lib/ska SKA_DIR=/var/lib/ska-server")
        alice.until("ska status | grep -E 'wg0 +bob +fresh'")

        # The news passes from root's command through the confined server to the confined agent.
        alice("ska revoke bob")
        alice.until("ska peers | grep revoked")
        alice.until(f"! {PING}")
        assert alice("systemctl is-system-running --wait") == "running"

        inside = f"nsenter -t {unit(alice, 'ska-server', 'MainPID')} -m runuser -u ska -- test"
        may = {
            (check, file): alice(f"{inside} {check} /home/ska/{file} && echo yes || echo no")
            for check in ("-r", "-w")
            for file in (*SEEN, HIDDEN)
        }
        assert [each for each in may if may[each] == "yes"] == [("-r", file) for file in SEEN]
