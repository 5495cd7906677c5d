"""What a result file records about where it was measured."""

import os
import platform
import ssl
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

PACKAGES = ("quantum-ska", "cryptography", "argon2-cffi", "pynacl", "granian", "pyopenssl", "scipy")


def describe() -> dict[str, Any]:
    return {
        "cpu": _cpu_model(),
        "cores": len(usable_cores()),
        "memory_gib": round(psutil.virtual_memory().total / 2**30, 1),
        "system": platform.platform(),
        "load_average": round(os.getloadavg()[0], 2),
        "commit": _commit(),
        "versions": _versions(),
    }


def usable_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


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
