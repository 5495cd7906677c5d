"""What the soak runs: two deployments, each of two nodes, a relay, an agent and its devices.

One has the embedded vault and SQLite, the other Cosmian and PostgreSQL. The first node of each,
the first agent and the first hand are never killed, so that a leak has the whole run to show.
"""

import sys
import threading
from base64 import b64decode
from contextlib import closing
from functools import partial
from random import Random

import httpx
import psutil

from ska.agent.throwaway import AgentProcess
from ska.common.addresses import free_port
from ska.errors import SkaError
from ska.server import Server
from ska.server.throwaway import ServerProcess
from tests.harness import configure
from tests.harness.services import Cosmian
from tests.soak.clock import Clock
from tests.soak.hand import Failed, Hand, describe
from tests.soak.relay import Relay
from tests.soak.storage import Cluster, Disk, sqlite_going_back

HANDS = 4
# Short, so that links are renewed and expire all through the run.
LINK_LIFETIME = 20


class Site:
    def __init__(self, world, name, count, going_back, **options):
        self.name = name
        self._world = world
        path, port = world.server_disk.path / name, free_port()
        self.path, self.going_back = path, going_back
        self.collecting, self.is_unsure = threading.Lock(), False
        authority = world.scratch / f"{name}.authority"
        Server.init(path, f"https://127.0.0.1:{port}", authority=authority, **options).close()
        configure(path, link_lifetime=LINK_LIFETIME)
        self.server = world.stack.enter_context(Server.open(path, authority=authority))
        self.nodes = [self._node(path, number) for number in range(2)]
        urls = [node.url for node in self.nodes]
        self.relay = world.stack.enter_context(Relay(port, path, urls, Random(world.seed)))
        self.names = [f"{name}-{number}" for number in range(count)]
        self.invited, self.enrolled = set(), []
        self.agent = self._consumer = None

    def invite_file(self, name):
        return self._world.scratch / f"{name}.invite"

    def invite(self, name, replace=False):
        self.invite_file(name).unlink(missing_ok=True)
        self.server.invite(name, self.invite_file(name), replace=replace)
        self.invited.add(name)

    def __repr__(self):
        return self.name

    def home(self, name):
        return str(self._world.home_disk.path / name)

    def start_agent(self):
        """On the first device."""
        world = self._world
        command = world.ska(f"{self.name}-agent", "agent")
        home = world.home_disk.path / self.names[0]
        self.agent = AgentProcess(home, "--rekey-every", "30s", command=command)
        self.agent.log = world.scratch / f"{self.name}-agent.log"
        world.stack.enter_context(self.agent)
        url = f"https://127.0.0.1:{self.agent.port}/api/v1/keys/"
        client = httpx.Client(
            base_url=url, verify=self.agent.context(), trust_env=False, timeout=60
        )
        self._consumer = world.stack.enter_context(client)

    def issue(self, hand, name, peer, count):
        if name == self.names[0]:
            return self._ask_agent(f"{peer}/enc_keys", {"number": count})
        return hand.order("sessions", self.home(name), peer, count)

    def collect(self, hand, name, peer, ids):
        if name == self.names[0]:
            return self._ask_agent(f"{peer}/dec_keys", {"key_IDs": [{"key_ID": i} for i in ids]})
        if name != "server":
            return hand.order("collect_many", self.home(name), peer, ids)
        try:
            with self.collecting:
                if self.is_unsure:
                    raise Failed("rolled back")
                keys = self.server.collect_many(peer, ids)
        except SkaError as error:
            raise Failed(describe(error)) from None
        return [(key.id, key.reveal().hex()) for key in keys]

    def _ask_agent(self, path, body):
        try:
            answer = self._consumer.post(path, json=body)
        except httpx.TransportError:
            raise Failed("agent away") from None
        assert answer.status_code in (200, 400, 503), answer.text
        if answer.status_code != 200:
            raise Failed(f"agent {answer.status_code}")
        return [(key["key_ID"], b64decode(key["key"]).hex()) for key in answer.json()["keys"]]

    def _node(self, path, number):
        name, address = f"{self.name}-node{number}", f"127.0.0.1:{free_port()}"
        options = "--listen", address, "--workers", "1"
        command = self._world.ska(name, "serve")
        node = ServerProcess(path, f"https://{address}", *options, command=command)
        node.log = self._world.scratch / f"{name}.log"
        return self._world.stack.enter_context(node)


class World:
    def __init__(self, stack, scratch, seed, devices):
        self.stack, self.scratch, self.seed = stack, scratch, seed
        self.clocks = {}
        self.kms = stack.enter_context(Cosmian(scratch / "kms"))
        self.cluster = stack.enter_context(Cluster())
        self.server_disk = Disk(scratch / "servers", stack)
        self.home_disk = Disk(scratch / "homes", stack)
        remote = {"kms": self.kms.config, "database": self.cluster.url}
        self.sites = [
            Site(
                self,
                "sqlite",
                devices // 2,
                partial(sqlite_going_back, self.server_disk.path / "sqlite"),
            ),
            Site(self, "postgres", devices - devices // 2, self.cluster.going_back, **remote),
        ]
        *self.hands, self.spare_hand = [
            stack.enter_context(closing(Hand(self._clock(name), scratch / f"{name}.err")))
            for name in (f"hand{number}" for number in range(HANDS + 1))
        ]
        # The spare hand is idle during a step, and would not feel it.
        del self.clocks[f"hand{HANDS}"]

    def ska(self, name, command):
        prefix = self._clock(name).command_prefix
        return [*prefix, sys.executable, "-m", "tests.soak.skewed", command]

    def memory(self):
        """The resident MiB of each process that lives through the whole run."""
        pids = {"agent": self.sites[0].agent.process.pid, "device": self.hands[0].process.pid}
        pids |= {f"server on {site.name}": site.nodes[0].pid for site in self.sites}
        found = {}
        for name, pid in pids.items():
            family = [psutil.Process(pid), *psutil.Process(pid).children()]
            # Pages of files come and go with what else runs on the machine.
            found[name] = sum(m.rss - m.shared for m in (p.memory_info() for p in family)) / 2**20
        return found

    def _clock(self, name):
        self.clocks[name] = Clock(self.scratch / f"{name}.clock")
        return self.clocks[name]
