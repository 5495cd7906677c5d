import itertools
import json
import re
import shutil
from contextlib import ExitStack
from pathlib import Path

from ska import Admin, Device
from ska.common.addresses import free_port
from ska.device.refusals import NeverSent
from ska.server import Server, config
from ska.server.service.answers import Service
from ska.server.store import schema
from ska.server.throwaway import ServerProcess
from tests.harness.clock import Clock


def configure(directory, tables="", **settings):
    """Set top-level settings of `ska.toml`, and append `tables`. None removes a setting."""
    file = Path(directory, config.FILE)
    text = file.read_text()
    for key, value in settings.items():
        line = "" if value is None else f"{key} = {json.dumps(value)}\n"
        text = line + re.sub(rf"(?m)^{key} = .*\n", "", text)
    file.write_text(f"{text}\n{tables}\n")


def agree(issuer, collector):
    key = issuer.session(collector.name)
    assert collector.collect(issuer.name, key.id).reveal() == key.reveal()
    return key


class Wire:
    """A transport straight to the service, with a recording. Replace `carry` to interfere."""

    def __init__(self, deployment):
        self._deployment = deployment
        self.recording = []
        self.down = False

    def exchange(self, request, patience):
        return self.carry(request)

    def carry(self, request):
        if self.down:
            raise NeverSent("the server is down; try again")
        return self.deliver(request)

    def deliver(self, request):
        answer = self._deployment.service.answer(request).body
        self.recording.append((request, answer))
        return answer

    def close(self):
        pass


class Deployment(ExitStack):
    """A key server with its devices, in `scratch`.

    With `nodes=0` the real service runs in this process, behind `wire`, on clocks that a test can
    set. Otherwise devices use TLS, and `start` runs that many `ska serve`. `kms`, `database`,
    `profile` and `allow_classic` go to `Server.init`, and other options into `ska.toml`.
    """

    def __init__(self, scratch, nodes=0, *, workers=1, **options):
        super().__init__()
        self.scratch = Path(scratch)
        self.path = self.scratch / "server"
        self.time = Clock()
        """True time. The two below follow it, and each can be skewed."""
        self.server_clock, self.device_clock = Clock(self.time), Clock(self.time)
        self.wire = None if nodes else Wire(self)
        self.urls = [f"https://127.0.0.1:{free_port() if nodes else 1}" for _ in range(nodes or 1)]
        self._numbers = itertools.count()
        first = ("kms", "database", "profile", "allow_classic")
        Server.init(
            self.path, self.urls, **{k: options.pop(k) for k in first if k in options}
        ).close()
        self.server = None
        self.callback(lambda: self.server.close())
        self.configure(**options)
        self.nodes = [self._node(number, workers) for number in range(nodes)]

    def _node(self, number, workers):
        """On PostgreSQL, each further node has its own directory, as another machine would."""
        path, url = self.path, self.urls[number]
        if number and self.server.config.database and self.server.config.kms:
            path = shutil.copytree(path, self.scratch / f"node-{number}")
        listen = url.removeprefix("https://")
        node = ServerProcess(path, url, "--workers", str(workers), "--listen", listen)
        node.log = self.scratch / f"node-{number}.log"
        self.callback(node.kill)
        return node

    def start(self):
        for node in self.nodes:
            node.start()
        return self

    def configure(self, tables="", **settings):
        """Change `ska.toml` and open the server again. A running node needs a restart."""
        configure(self.path, tables, **settings)
        if self.server:
            self.server.close()
        self.server = Server.open(self.path, clock=self.server_clock)
        self.directory = self.server.directory
        self.service = Service(self.directory)

    def file(self, stem="file"):
        return self.scratch / f"{stem}-{next(self._numbers)}"

    def invite(self, name=None, **options):
        name = name or f"device-{next(self._numbers)}"
        return Path(self.server.invite(name, self.file(f"{name}-invite"), **options).file)

    def use(self, invite, home=None, **options):
        options = {"clock": self.device_clock, "transport": self.wire} | options
        return self.enter_context(Device.enroll(invite, home or self.file("home"), **options))

    def enrol(self, name=None, *, scheme=None, groups=(), **options):
        return self.use(self.invite(name, scheme=scheme, groups=groups), **options)

    def open(self, home, **options):
        options = {"clock": self.device_clock, "transport": self.wire} | options
        return self.enter_context(Device.open(home, **options))

    def admin(self, name="admin", authority=None, **options):
        """Enrol a device with a role, and open it as `--as` does."""
        home = self.use(self.invite(name, **{"role": "admin"} | options)).home
        # By default it is on another machine, which lacks the authority's key.
        authority = authority or self.file("absent")
        return self.enter_context(
            Admin.open(home, authority=authority, clock=self.device_clock, transport=self.wire)
        )

    def agree_with_server(self, device):
        key = device.session()
        assert self.server.collect(device.name, key.id).reveal() == key.reveal()
        return key

    def statuses(self):
        return sorted((device.name, device.status) for device in self.server.devices())

    def events(self):
        return [(event.event, event.device) for event in self.server.audit()]

    def query(self, sql, *parameters):
        with self.directory.store.database.reading() as cursor:
            return cursor.query(sql, *parameters)

    def execute(self, sql, *parameters):
        """Write as someone who has the store and nothing else."""
        with self.directory.store.database.writing() as cursor:
            return cursor.execute(sql, *parameters)

    def dump(self):
        return {table: sorted(self.query(f"SELECT * FROM {table}")) for table in schema.TABLES}

    def lose_store(self):
        if self.server.config.database:
            schema.drop(self.directory.store.database)
        else:
            shutil.rmtree(self.path / "store")
