"""Running one of this checkout's modules under User-Mode Linux, for what this kernel lacks."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.harness.services import ROOT


def run(folder, words, modules, *options, nice=0, seconds=240):
    """Run `python -m WORDS` as root, on this machine's files. Return all that the guest printed.

    `modules` are the kernel's, and `options` go on its command line.
    """
    kernels = sorted(Path("/usr/lib/uml/modules").glob("*/kernel"))
    if not (shutil.which("linux.uml") and kernels):
        pytest.skip("needs User-Mode Linux: apt-get install user-mode-linux kmod")
    loading = "\n".join(f"insmod {kernels[-1]}/{module}.ko" for module in modules)
    init = folder / "init"
    init.write_text(f"""#!/bin/sh
export PATH=/usr/sbin:/usr/bin:/sbin:/bin
mount -t proc proc /proc
{loading}
cd {shlex.quote(str(ROOT))}
{shlex.join([sys.executable, "-m", *map(str, words)])}
echo o > /proc/sysrq-trigger
sleep 10
""")
    init.chmod(0o755)
    boot = "mem=1G rootfstype=hostfs rootflags=/ ro quiet con=null con0=null,fd:1"
    argv = ["linux.uml", *boot.split(), *options, f"uml_dir={folder}", f"init={init}"]
    log = folder / "console"
    with log.open("w") as console:
        # It signals its whole process group when it halts.
        guest = subprocess.Popen(
            ["nice", "-n", str(nice), *argv],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=console,
            start_new_session=True,
            text=True,
        )
    try:
        return guest.communicate(timeout=seconds)[0] + log.read_text()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(guest.pid, signal.SIGKILL)
