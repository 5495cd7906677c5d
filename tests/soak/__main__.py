"""Run devices, agents and servers through seeded faults on loopback, and print a JSON report.

The seed fixes the faults and what each process is asked, but not how the processes interleave.
It needs root, for a mount namespace of its own with small disks, and Cosmian and PostgreSQL.
"""

import argparse
import json
import os
import signal
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest

from tests.harness.services import ROOT
from tests.soak.run import FOUNDERS, soak
from tests.soak.world import World

CANNOT_RUN = 77


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--devices", type=int, default=50)
    parser.add_argument("--keys", type=int, default=1_000_000, help="at least this many")
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--cores", type=int, default=1, help="keep to this many")
    parser.add_argument("--logs", type=Path, help="make this folder and keep the logs in it")
    parser.add_argument("--unshared", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.devices < 2 * FOUNDERS or min(args.faults, args.cores) < 1:
        parser.error(f"give at least {2 * FOUNDERS} devices, one fault and one core")
    if os.geteuid():
        parser.exit(
            CANNOT_RUN, "the soak mounts small disks in its own namespace: run it as root\n"
        )
    if not args.unshared:
        argv = [sys.executable, "-m", "tests.soak", *sys.argv[1:], "--unshared"]
        os.execvp("unshare", ["unshare", "--mount", *argv])
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-args.cores :])
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with ExitStack() as stack:
        if args.logs:
            args.logs.mkdir(parents=True)
        # Unlike /tmp, that folder is never in memory.
        temporary = partial(tempfile.TemporaryDirectory, prefix="ska-soak-", dir="/var/tmp")
        scratch = args.logs or stack.enter_context(temporary())
        scratch = Path(scratch).absolute()
        os.chdir(ROOT)
        try:
            world = World(stack, scratch, args.seed, args.devices)
        except pytest.skip.Exception as missing:
            parser.exit(CANNOT_RUN, f"{missing}\n")
        report = soak(world, args.keys, args.faults)
    print(json.dumps(report, indent=2))
    return 1 if report["problems"] else 0


if __name__ == "__main__":
    sys.exit(main())
