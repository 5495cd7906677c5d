"""A hub: a program that keys each peer of one WireGuard interface."""

import os
import socket
import subprocess
from abc import ABC, abstractmethod
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple, Self

import psutil
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from bench import machine
from bench.baselines.programs import MissingError, ProgramError, locate, once_started, require, run
from bench.net import Namespace
from ska.agent.outputs import wg
from ska.protocol.crypto.secret import Secret

_FIRST_PORT, _PORTS = 20_000, 2_000


class Place(NamedTuple):
    """The hubs share a namespace, as a thread stays in one and serves the spokes of any hub."""

    stack: ExitStack
    folder: Path
    space: Namespace
    number: int


class StaticKeys(NamedTuple):
    private: Secret
    public: bytes

    @classmethod
    def generate(cls) -> Self:
        key = X25519PrivateKey.generate()
        return cls(Secret(key.private_bytes_raw()), key.public_key().public_bytes_raw())


class Hub(ABC):
    """It ends with its place's stack. The spokes agree keys with it, and have no interface."""

    process: psutil.Process
    """The program under measurement."""
    version: str

    def __init__(self, place: Place, tunnels: int) -> None:
        require(("wg", "wireguard-go"), "on Debian, install wireguard-tools and wireguard-go")
        if not os.access("/dev/net/tun", os.W_OK):
            raise MissingError("wireguard-go cannot use /dev/net/tun; run as root")
        self.stack, self.folder, self.space, number = place
        self.port = _FIRST_PORT + number * _PORTS
        """The spokes take those that follow."""
        self._inside = f"198.18.{number}"
        # Every namespace shares the folder of wireguard-go's sockets.
        self.interface = f"bench{os.urandom(5).hex()}"
        self.own = StaticKeys.generate()
        self.spokes = [StaticKeys.generate() for _ in range(tunnels)]
        self._bring_up()
        with self.space.entered():
            self._sender = self.stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))

    @abstractmethod
    def start_spoke(self, number: int) -> None: ...

    @abstractmethod
    def spoke_key(self, number: int) -> Secret | None:
        """The preshared key that the spoke would give its WireGuard."""

    def shared_keys(self) -> dict[int, Secret]:
        """By spoke, each key that is in the hub's interface and that the spoke holds too."""
        if self.process.status() == psutil.STATUS_ZOMBIE:
            raise ProgramError("the program of a hub has ended")
        peers = wg.read(self.interface).peers
        held = enumerate(peers[spoke.public].key for spoke in self.spokes)
        return {number: key for number, key in held if key and key == self.spoke_key(number)}

    def cpu_seconds(self) -> float:
        times = self.process.cpu_times()
        return machine.cpu_seconds(self.process) + times.children_user + times.children_system

    def pass_packet(self) -> None:
        self._sender.sendto(b"", (f"{self._inside}.2", self.port))

    def spawn(self, program: str, *arguments: str | Path) -> subprocess.Popen[bytes]:
        quiet = subprocess.DEVNULL
        with self.space.entered():
            words = [locate(program), *arguments]
            child = subprocess.Popen(words, stdin=quiet, stdout=quiet, stderr=quiet)
        self.stack.enter_context(child)
        self.stack.callback(child.terminate)
        return child

    def _bring_up(self) -> None:
        daemon = self.spawn("wireguard-go", "-f", self.interface)
        peers = (word for spoke in self.spokes for word in ("peer", wg.spell(spoke.public)))
        configure = ["wg", "set", self.interface, "private-key", "/dev/stdin", *peers]
        private_key = wg.spell(self.own.private.reveal()).encode()
        once_started(daemon, lambda: run(configure, stdin=private_key))
        self.space.run("ip", "address", "add", f"{self._inside}.1/24", "dev", self.interface)
        self.space.run("ip", "link", "set", self.interface, "up")
