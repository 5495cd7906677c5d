"""Shells that stand for the machines of a guide, so that it can be run as written."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from tests.harness.services import wait_for

GUIDES = Path(__file__).parents[2] / "docs/guides"
# Each machine gets its own system folders, and `scp` copies to the other's home.
PRELUDE = """
set -eu -o pipefail
cd
for folder in /etc/wireguard /var/lib /run; do mount -t tmpfs none $folder; done
scp() { local to=${!#}; cp "${@:1:$#-1}" "$HOME/../${to%:}/"; }
"""


def steps(guide):
    """Return where each block of commands runs, and its text."""
    return re.findall(r"```sh\n# on ([\w ]+)\n(.*?)```", (GUIDES / guide).read_text(), re.S)


@contextmanager
def machine(space, home, name="host"):
    """Yield a function that runs a script there, and returns all of the shell's output so far."""
    home.mkdir()
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin"
    # With its own process ids, all that the shell starts ends with it.
    argv = "unshare", "--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc", "bash"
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
        wait_for(lambda: done.exists() or shell.poll() is not None, "the step to end", 180)
        assert done.exists(), (home / "output").read_text()
        done.unlink()
        return (home / "output").read_text()

    with shell:
        try:
            run(f"{PRELUDE}\nhostname {name}; HOSTNAME={name}")
            yield run
        finally:
            shell.kill()
