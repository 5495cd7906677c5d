"""What a result file records about where it was measured."""

import os
import platform
import ssl
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

PACKAGES = ("quantum-ska", "cryptography", "argon2-cffi", "pynacl", "granian", "scipy")
CAN_CONFINE = hasattr(os, "sched_setaffinity")


def describe() -> dict[str, Any]:
    return {
        "cpu": _cpu_model(),
        "cores": len(usable_cores()),
        "memory_gib": round(psutil.virtual_memory().total / 2**30, 1),
        "system": platform.platform(),
        "scratch_filesystem": _filesystem(Path(tempfile.gettempdir()).resolve()),
        "load_average": round(os.getloadavg()[0], 2),
        "commit": _commit(),
        "versions": _versions(),
    }


def changes(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    """What differs between two descriptions, and so may make their times differ."""
    ours, theirs = ({**each, **each.get("versions", {})} for each in (before, after))
    return [
        f"{name} {ours[name]}, then {theirs[name]}"
        for name in ours
        if name not in ("load_average", "versions") and theirs.get(name, ours[name]) != ours[name]
    ]


def usable_cores() -> list[int]:
    if CAN_CONFINE:
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def cpu_seconds(process: psutil.Process) -> float:
    """The CPU time of all the threads of another process."""
    if sys.platform == "linux":
        # The id that clock_getcpuclockid(3) gives. It counts nanoseconds, and /proc only 10 ms.
        return time.clock_gettime(~process.pid << 3 | 2)
    return sum(process.cpu_times()[:2])


def idle_seconds() -> float:
    """How long the usable cores have had nothing to run and no disk to wait for, on average."""
    times, cores = psutil.cpu_times(percpu=True), usable_cores()
    return sum(times[core].idle for core in cores if core < len(times)) / len(cores)


def _filesystem(path: Path) -> str | None:
    """Durable writes are part of an agreement, and cost nothing on tmpfs."""
    mounts = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    return next((mounts[each] for each in (path, *path.parents) if each in mounts), None)


def _cpu_model() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _commit() -> str | None:
    checkout = Path(__file__).parent.parent
    if (checkout / ".git").exists():
        with suppress(OSError, subprocess.CalledProcessError):
            command = ["git", "--no-optional-locks", "rev-parse", "--short=12", "HEAD"]
            return subprocess.check_output(
                command, cwd=checkout, text=True, stderr=subprocess.DEVNULL
            ).strip()
    return None


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "ssl": ssl.OPENSSL_VERSION}
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
