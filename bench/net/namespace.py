"""Network namespaces that cannot outlive their users.

They have no name under /run/netns. Only a file descriptor, and the sockets and processes made
inside, keep one alive, so the kernel removes it with its interfaces even after `kill -9`.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from bench.errors import BenchError

_CURRENT = "/proc/thread-self/ns/net"


class Unavailable(BenchError):
    """This system, or this user, cannot emulate a network."""


@contextmanager
def _returning() -> Iterator[None]:
    with open(_CURRENT, "rb") as origin:
        # Learn that the way back is open before leaving.
        os.setns(origin, os.CLONE_NEWNET)
        try:
            yield
        finally:
            os.setns(origin, os.CLONE_NEWNET)


class Namespace:
    """A new network stack with its loopback interface up, or else the one at `existing`."""

    CURRENT = _CURRENT

    def __init__(self, existing: str | None = None) -> None:
        if existing:
            self._handle = open(existing, "rb")  # noqa: SIM115 - held until close()
            return
        if sys.platform != "linux":
            raise Unavailable("network emulation needs Linux, for its network namespaces")
        try:
            with _returning():
                os.unshare(os.CLONE_NEWNET)
                self._handle = open(_CURRENT, "rb")  # noqa: SIM115
        except OSError as error:
            raise Unavailable(
                f"cannot create a network namespace ({error.strerror}). Emulation needs "
                "CAP_SYS_ADMIN and CAP_NET_ADMIN: run as root, or under `unshare -Urn` where user "
                "namespaces are allowed, or in a container started with --privileged."
            ) from None
        self.run("ip", "link", "set", "lo", "up")

    @property
    def path(self) -> str:
        """Names this namespace to `ip link set DEVICE netns PATH` and `nsenter --net=PATH`."""
        return f"/proc/{os.getpid()}/fd/{self._handle.fileno()}"

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Move the calling thread inside. Sockets, threads and processes it makes stay there."""
        with _returning():
            os.setns(self._handle, os.CLONE_NEWNET)
            yield

    def run(self, program: str, *arguments: str) -> str:
        """Run a set-up command inside, and return its output."""
        found = shutil.which(program) or shutil.which(program, path="/usr/sbin:/sbin")
        if found is None:
            raise Unavailable(f"`{program}` is not installed; `ip` and `tc` come with iproute2")
        with self.entered():
            done = subprocess.run([found, *arguments], capture_output=True, text=True)
        if done.returncode:
            cause = " ".join(done.stderr.split())
            raise Unavailable(f"`{program} {' '.join(arguments)}` failed: {cause}")
        return done.stdout

    def sysctl(self, name: str, value: object) -> None:
        """Set one of this namespace's own settings, such as `ipv4.tcp_syn_retries`."""
        with self.entered():
            Path("/proc/sys/net", *name.split(".")).write_text(str(value))

    def close(self) -> None:
        self._handle.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
