"""docs/guides/tunnel.md, as written, but for the steps that install software and units."""

import os
import re
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.agent.network import join, namespace
from tests.agent.support import wait_for

GUIDE = Path(__file__).parents[2] / "docs/guides/tunnel.md"
ADDRESSES = {"alice": "192.0.2.1", "bob": "192.0.2.2"}
# Each machine gets its own system folders, and `scp` copies to the other's home.
PRELUDE = """
set -eu -o pipefail
for folder in /etc/wireguard /var/lib /run; do mount -t tmpfs none $folder; done
scp() { cp "$1" "$HOME/../${2%:}/"; }
"""


@contextmanager
def machine(space, home):
    home.mkdir()
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin"
    # With its own process ids, all that the shell starts ends with it.
    argv = "unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc", "bash"
    with space.entered(), (home / "output").open("w") as output:
        shell = subprocess.Popen(
            argv,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            text=True,
            env={"HOME": str(home), "PATH": path},
        )

    def run(script):
        done = home / "done"
        print(f"{script}\ntouch {done}", file=shell.stdin, flush=True)
        wait_for(lambda: done.exists() or shell.poll() is not None, seconds=180)
        assert done.exists(), (home / "output").read_text()
        done.unlink()
        return (home / "output").read_text()

    with shell:
        try:
            run(PRELUDE)
            yield run
        finally:
            shell.kill()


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

        for where, script in re.findall(r"```sh\n# on (\w+)\n(.*?)```", GUIDE.read_text(), re.S):
            for name in ADDRESSES if where == "both" else [where]:
                output = shells[name](script)
            if "ska serve" in script:
                wait_for(server_listens)  # A person takes longer to type the next step.

        assert "bytes from 10.8.0.2" in output
        row = r"wg0 +bob +fresh +\d+ +yes +-"
        assert re.search(row, GUIDE.read_text())
        wait_for(lambda: re.search(row, shells["alice"]("ska status")))
