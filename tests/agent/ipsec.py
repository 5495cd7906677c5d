"""A real strongSwan daemon on a host of `network`, with ESP in userspace."""

import shutil
import socket
import subprocess
from contextlib import suppress

import pytest
import vici

from bench.net import Unavailable
from tests.agent.support import wait_for

CHARON = "/usr/sbin/charon-systemd"
DAEMON = """
charon {{
    load = random nonce openssl aes sha1 sha2 hmac kdf gcm kernel-libipsec kernel-netlink \
socket-default vici
    make_before_break = {make_before_break}
    plugins {{
        vici {{
            socket = unix://{socket}
        }}
    }}
    filelog {{
        stderr {{
            time_format = %T
            time_add_ms = yes
        }}
    }}
}}
"""
CONNECTION = """
connections {{
    site {{
        version = 2
        remote_addrs = {remote}
        ppk_id = site
        ppk_required = {required}
        local {{
            auth = psk
            id = {own.name}
        }}
        remote {{
            auth = psk
            id = {peer.name}
        }}
        children {{
            net {{
                local_ts = {own.inner}/32
                remote_ts = {peer.inner}/32
                esp_proposals = aes256gcm16
            }}
        }}
    }}
}}
secrets {{
    ike {{
        secret = not-secret-at-all
    }}
}}
"""


def require_strongswan():
    if not (shutil.which(CHARON) and shutil.which("swanctl")):
        pytest.skip("strongSwan is absent; run .ci/setup.d/agent.sh")


class Gateway:
    def __init__(self, network, name, make_before_break="yes"):
        require_strongswan()
        self.name, self.host = name, network.host(name)
        self.inner = f"10.78.0.{len(network.hosts)}"
        self.host.space.run("ip", "address", "add", f"{self.inner}/32", "dev", "lo")
        self.folder = network.scratch / f"{name}.charon"
        self.folder.mkdir()
        self.socket, self.process = self.folder / "vici", None
        settings = DAEMON.format(socket=self.socket, make_before_break=make_before_break)
        (self.folder / "strongswan.conf").write_text(settings)
        network.callback(self.kill)
        self.run_daemon()

    def run_daemon(self):
        self.socket.unlink(missing_ok=True)
        env = {"STRONGSWAN_CONF": str(self.folder / "strongswan.conf")}
        with self.host.space.entered(), (self.folder / "log").open("a") as log:
            # Time that it waits for the CPU would count as lost packets.
            argv = "nice", "-n", "-10", CHARON
            self.process = subprocess.Popen(argv, env=env, stdout=log, stderr=log)
        wait_for(self.socket.exists)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def load(self, peer, *, required="yes", dials=True):
        remote = peer.host.outer if dials else "%any"
        text = CONNECTION.format(own=self, peer=peer, required=required, remote=remote)
        (file := self.folder / "swanctl.conf").write_text(text)
        self.swanctl("--load-all", "--file", file)

    def swanctl(self, *words):
        argv = ["swanctl", *words, "--uri", f"unix://{self.socket}"]
        subprocess.run(argv, check=True, capture_output=True)

    def configure(self, peer, period=600, max_age=660):
        (self.host.home / "agent/agent.toml").write_text(
            f'[strongswan.site]\npeer = "{peer.name}"\nsocket = "{self.socket}"\n'
            f"period = {period}\nmax_age = {max_age}\n"
        )

    def ask(self, question):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(str(self.socket))
            return question(vici.Session(connection))

    def sas(self):
        """The ids of the IKE SAs that carry traffic."""
        listed = self.ask(lambda daemon: [sa for each in daemon.list_sas() for sa in each.values()])
        return {int(sa["uniqueid"]) for sa in listed if sa["child-sas"]}

    def reaches(self, peer):
        with suppress(Unavailable):
            return bool(self.host.space.run("ping", "-c1", "-W1", peer.inner))
        return False

    def status(self):
        return self.host.rows("strongswan")[0]


def connected(network, *, make_before_break="yes", bob_dials=True, **timing):
    network.start()
    alice, bob = (Gateway(network, name, make_before_break) for name in ("alice", "bob"))
    for own, peer in ((alice, bob), (bob, alice)):
        own.load(peer, dials=bob_dials or own is alice)
        own.configure(peer, **timing)
        own.host.run_agent()
    wait_for(lambda: alice.reaches(bob))
    return alice, bob
