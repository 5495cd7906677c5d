import json
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from bench.net import Namespace, Unavailable

BENCH = [sys.executable, "-m", "bench"]


def require_emulation():
    try:
        Namespace().close()
    except Unavailable as error:
        pytest.skip(str(error))


def network_state():
    """The host's interfaces, addresses, routes and queueing rules."""
    commands = "ip -brief link", "ip -brief address", "ip route", "tc qdisc"
    return [subprocess.check_output(command.split()) for command in commands]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)


def ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def bench(*arguments, cwd, code=0, **options):
    command = [*BENCH, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, **options)
    assert done.returncode == code, done.stderr
    assert "Traceback" not in done.stderr
    return done


def cells(path):
    return json.loads(Path(path).read_text())["results"]
