"""Hosts in namespaces of their own, with wireguard-go, around a router with the key server."""

import os
import re
import shutil
import signal
import subprocess
import tempfile
from base64 import b64encode
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from bench.net import Namespace, Unavailable
from ska.agent.outputs import report
from ska.agent.throwaway import AGENT, AgentProcess
from ska.server.throwaway import ServerProcess
from tests.agent.support import client, home_of, wait_for
from tests.harness import Deployment
from tests.harness.commands import ska

URL = "https://10.99.0.1:8443"
# What the systemd unit leaves the agent.
CONFINED = ("setpriv", "--bounding-set", "-all,+net_admin", "--no-new-privs", *AGENT)


def namespace():
    for program in ("wg", "wireguard-go", "ping", "setpriv"):
        if not shutil.which(program):
            pytest.skip(f"{program} is absent; run .ci/setup.d/agent.sh")
    if not os.access("/dev/net/tun", os.W_OK):
        pytest.skip("wireguard-go needs /dev/net/tun; run as root")
    try:
        return Namespace()
    except Unavailable as error:
        pytest.skip(str(error))


def join(one, one_address, other, other_address, name):
    one.run("ip", "link", "add", name, "type", "veth", "peer", "name", "eth0", "netns", other.path)
    for side, device, address in ((one, name, one_address), (other, "eth0", other_address)):
        side.run("ip", "address", "add", f"{address}/24", "dev", device)
        side.run("ip", "link", "set", device, "up")


def random_key():
    return b64encode(os.urandom(32)).decode()


@contextmanager
def pinging(space, address, interval=0.02):
    """Afterwards, `sent` counts the pings up to the last that was answered, and `lost` the gaps."""
    pings = SimpleNamespace()
    with tempfile.NamedTemporaryFile("w") as file:

        def answered():
            text = Path(file.name).read_text()
            return {int(n) for n in re.findall(r"bytes from .* icmp_seq=(\d+) ", text)}

        with space.entered():
            ping = subprocess.Popen(["ping", "-n", "-i", str(interval), address], stdout=file)
        try:
            wait_for(answered)
            yield pings
            before = max(answered())
            wait_for(lambda: max(answered()) > before + 5)
        finally:
            ping.send_signal(signal.SIGINT)
            ping.wait()
        pings.sent = max(answered())
        pings.lost = pings.sent - len(answered())


def wait_for_keys(one, other, count):
    keys = set()
    wait_for(lambda: keys.add(one.shared_key(other)) or len(keys - {None}) >= count)
    return keys - {None}


class Network(ExitStack):
    def __init__(self, scratch):
        super().__init__()
        self.scratch = scratch
        self.hosts = []
        self.command = CONFINED

    def route(self):
        self.router = self.enter_context(namespace())
        self.router.sysctl("ipv4.ip_forward", 1)
        self.router.run("ip", "address", "add", "10.99.0.1/32", "dev", "lo")

    def start(self, components=dict, **settings):
        """`components` starts what the key server needs beside it, and returns its settings."""
        self.route()
        with self.router.entered():
            settings |= components()
            self.site = self.enter_context(Deployment(self.scratch, urls=[URL], **settings))
        self.site.wire = None
        self.serve(ServerProcess(self.site.path, URL, "--workers", "1"))

    def serve(self, process):
        self.process = process
        self.callback(process.kill)
        self.start_server()

    def second_node(self):
        """Return the directory of a running node that no device talks to."""
        path = shutil.copytree(self.site.path, self.scratch / "second-node")
        node = ServerProcess(path, "https://10.99.0.1:8444", "--listen", "10.99.0.1:8444")
        with self.router.entered():
            self.enter_context(node)
        return path

    def enrol(self, name):
        with self.router.entered():
            return home_of(self.site, name)

    def agent(self, host, *options, command=None):
        with host.space.entered():
            agent = AgentProcess(host.home, *options, command=command or self.command)
        self.callback(agent.stop)
        return agent

    def start_server(self):
        with self.router.entered():
            self.process.start()

    def host(self, name):
        self.hosts.append(Host(self, name, len(self.hosts) + 1))
        return self.hosts[-1]

    def pair(self):
        alice, bob = self.host("alice"), self.host("bob")
        alice.add_peer(bob)
        bob.add_peer(alice)
        return alice, bob


class Host:
    def __init__(self, network, name, number):
        self.name, self.outer, self.inner = name, f"10.99.{number}.2", f"10.77.0.{number}"
        self.space = network.enter_context(namespace())
        join(network.router, f"10.99.{number}.1", self.space, self.outer, f"to{number}")
        self.space.run("ip", "route", "add", "default", "via", f"10.99.{number}.1")
        # Every namespace shares the folder of wireguard-go's sockets.
        self.interface = f"ska{os.urandom(5).hex()}"
        self.peers = {}
        self.private_key = random_key()
        self._daemon = None
        network.callback(self.down)
        self.up()
        self.public_key = self.show("public-key").strip()
        with self.space.entered():
            self.home = network.enrol(name)
        self.agent = network.agent(self)

    def up(self):
        with self.space.entered():
            self._daemon = subprocess.Popen(
                ["wireguard-go", "-f", self.interface],
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
        wait_for(Path(f"/var/run/wireguard/{self.interface}.sock").exists)
        self.set("listen-port", "51820", "private-key", "/dev/stdin", key=self.private_key)
        self.space.run("ip", "address", "add", f"{self.inner}/24", "dev", self.interface)
        self.space.run("ip", "link", "set", self.interface, "up")

    def down(self):
        if self._daemon:
            self._daemon.terminate()
            self._daemon.wait()

    def set(self, *words, key=""):
        with self.space.entered():
            subprocess.run(["wg", "set", self.interface, *words], input=key, text=True, check=True)

    def show(self, what):
        return self.space.run("wg", "show", self.interface, what)

    def about(self, peer, what):
        return dict(line.split("\t") for line in self.show(what).splitlines())[peer.public_key]

    def add_peer(self, peer, *, endpoint=True):
        where = ("endpoint", f"{peer.outer}:51820") if endpoint else ()
        self.set("peer", peer.public_key, "allowed-ips", f"{peer.inner}/32", *where)
        self.peers[peer.name] = f'"{peer.public_key}"'

    def configure(self, period=1, max_age=60):
        lines = [f"[wireguard.{self.interface}]"]
        lines += [f"period = {period}", f"max_age = {max_age}"] if period else []
        lines += [f"peers.{name} = {value}" for name, value in self.peers.items()]
        (self.home / "agent/agent.toml").write_text("\n".join(lines))

    def start(self, **timing):
        self.configure(**timing)
        self.run_agent()

    def run_agent(self):
        with self.space.entered():
            self.agent.start()

    def get(self, path):
        with self.space.entered(), client(self.agent) as http:
            return http.get(path)

    def ska(self, *words):
        with self.space.entered():
            done = ska(*words, "--home", self.home)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def pinging(self, peer):
        return pinging(self.space, peer.inner)

    def key(self, peer):
        return self.about(peer, "preshared-keys")

    def shared_key(self, peer):
        key = self.key(peer)
        return key if key == peer.key(self) != "(none)" else None

    def handshake(self, peer):
        return int(self.about(peer, "latest-handshakes"))

    def reaches(self, peer):
        with suppress(Unavailable):
            return bool(self.space.run("ping", "-c1", "-W1", peer.inner))
        return False

    def rows(self, kind="wireguard"):
        return report.describe(str(self.home)).get(kind, [])

    def status(self, peer):
        return next(row for row in self.rows() if row["peer"] == peer.name)
