"""Real `ska serve` nodes with their devices."""

import contextlib
import itertools
import shutil
import subprocess
import sys

from ska import Device
from ska.common.addresses import free_port
from ska.protocol.invite import Invite
from ska.server import Server
from ska.server.throwaway import ServerProcess


def run_ska(*arguments, **options):
    command = [sys.executable, "-m", "ska", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


class Deployment(contextlib.ExitStack):
    """Each node after the first has its own copy of the directory, as another machine would."""

    def __init__(self, folder, nodes=1, settings="", **init_options):
        super().__init__()
        self.folder = folder
        self._names = (f"device-{number}" for number in itertools.count())
        self.urls = [f"https://127.0.0.1:{free_port()}" for _ in range(nodes)]
        self.nodes = []
        first = folder / "node-0"
        Server.init(first, self.urls, **init_options).close()
        (first / "ska.toml").write_text(settings + (first / "ska.toml").read_text())
        self.server = self.enter_context(Server.open(first))
        for number, url in enumerate(self.urls):
            path = shutil.copytree(first, folder / f"node-{number}") if number else first
            listen = url.removeprefix("https://")
            self.nodes.append(ServerProcess(path, url, "--workers", "1", "--listen", listen))

    def __enter__(self):
        try:
            for node in self.nodes:
                self.callback(node.kill)
                node.start()
        except BaseException:
            self.close()
            raise
        return self

    def invite(self, **options):
        name = next(self._names)
        self.server.invite(name, self.folder / f"{name}.invite", **options)
        return self.folder / f"{name}.invite"

    def only_at(self, invite, node):
        """Return a copy of an invite that lists one node."""
        copy = invite.with_stem(f"{invite.stem}-at-{node}")
        listed = Invite.decode(invite.read_bytes())._replace(urls=(self.urls[node],))
        copy.write_bytes(listed.encode())
        return copy

    def enrol(self, invite=None, **options):
        invite = invite or self.invite()
        return self.enter_context(Device.enroll(invite, invite.with_suffix(""), **options))

    def status(self, name):
        return {device.name: device.status for device in self.server.devices()}[name]

    def count(self, sql, *parameters):
        with self.server.store.database.reading() as cursor:
            return cursor.query(sql, *parameters)[0][0]

    def assert_agrees(self, device):
        key = device.session()
        assert self.server.collect(device.name, key.id).reveal() == key.reveal()


def assert_linked(issuer, collector):
    key = issuer.session(collector.name)
    assert collector.collect(issuer.name, key.id).reveal() == key.reveal()
